import numpy as np
import pytest

from tests.frontend.operators.test_moe import Layer, check
from tests.passes.kernels.programs import graph_of, labels
from tests.support.checks import bf16, f16, normal
from tests.support.passes import run_pass

LAYER = Layer(4, 2, 64, 64, f16)


@pytest.mark.parametrize(("dtype", "count"), [(f16, 2), (bf16, 0)])
def test_only_f16_is_done_again(dtype, count):
    module = run_pass("redo-overflows", graph_of("moe", LAYER._replace(dtype=dtype).inputs(9)))
    assert sum(label.endswith("_redo") for label in labels(module)) == count


@pytest.mark.small
@pytest.mark.parametrize("overflowing", ["activations", "results"])
def test_what_overflows_between_the_products_does_not_reach_the_result(run, overflowing):
    rng = np.random.default_rng(0)
    for tokens in (1, 9):
        inputs = LAYER.inputs(tokens) | {
            "shared_gate_up": normal(rng, (128, 64), f16, 1 / 8),
            "shared_down": normal(rng, (64, 64), f16, 1 / 8),
            "shared_weights": np.full(tokens, 1e-3, np.float32),
        }
        inputs["weights"] *= 1e-3
        inputs["x"][::4] *= 1000 if overflowing == "activations" else 30
        if overflowing == "results":
            inputs["w_down"] *= 1000
        y = check(run, inputs)
        assert np.abs(y).max() > 65
