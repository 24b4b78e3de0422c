"""Every value that a schedule's rules allow gives the right result."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators import test_attention as dense
from tests.frontend.operators import test_formats as formats
from tests.frontend.operators import test_indexer as indexer
from tests.frontend.operators import test_linear_attention as linear
from tests.frontend.operators import test_linear_attention_step as step
from tests.frontend.operators import test_moe as moe
from tests.frontend.operators import test_route as route
from tests.frontend.operators import test_sampling as sampling
from tests.frontend.operators import test_sparse_mla as mla
from tests.frontend.operators import test_sparse_mla_decode as decode
from tests.support.checks import f32, normal
from tests.support.passes import run_pass
from tests.support.places import as_tuple
from tilegate import reference
from tilegate.compiling import lower
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.targets import TARGETS
from tilegate.frontend.operators.sampling import sample
from tilegate.passes.kernels.tiling_space import TilingSpace
from tilegate.simulator.tile import interpret
from tilegate.tools.bench.calls import split_call


def other_tilings(space):
    """For each entry and each of its other values, the best tiling with it. Of stages, just the fewest."""
    best, found = space.best({}), []
    for place, key in enumerate(space.rules):
        earlier = {name: best[name] for name in list(space.rules)[:place]}
        values = space.rule(key, earlier).values
        for value in [min(values)] if key == "stages" else values:
            found += [
                tiling for tiling in [next(space.legal(earlier | {key: value}), best)] if tiling != best
            ]
    return found


@dataclass
class Retiled:
    """Runs an operator with the `number`-th other tiling of each of its kernels."""

    target: str
    is_compiled: bool
    number: int
    changes: int = 0

    def __call__(self, operator, **arguments):
        program, arrays = split_call(operator, arguments)
        return self.run(program, program.specs, arrays)

    def run(self, function, specs, arrays):
        module = run_pass("choose-tilings", lower(function, *specs, target=self.target, stage="graph"))
        with module.context:
            for op in find(module, KernelOp):
                for tiling in other_tilings(TilingSpace(op, TARGETS[self.target]))[self.number :][:1]:
                    op.tiling, self.changes = tiling, self.changes + 1
        if self.is_compiled:
            return as_tuple(tg.compile(module)(*arrays))
        tiled = lower(module, stage="tile")
        lower(tiled, stage="layout")
        return as_tuple(interpret(tiled, *arrays))


def check_indexer(run):
    inputs = indexer.indexer_inputs(7, 300) | {"k": 50}
    np.testing.assert_array_equal(*run("lightning_indexer", **inputs), reference.lightning_indexer(**inputs))


def check_sampling(run):
    def given():
        logits = np.random.default_rng(0).standard_normal((2, 5000)) * 3
        return sampling.arguments(logits, temperature=0.9, top_k=30, top_p=0.8)

    for result, expected in zip(run.run(sample, given(), given()), sample(*given()), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


CHECKS = {
    "moe": lambda run: moe.check(run, moe.HOPPER.inputs(70)),
    "moe of few tokens": lambda run: moe.check(run, moe.ODD.inputs(5)),
    "moe in FP8": lambda run: formats.check_layer(
        run,
        formats.quantized(moe.Layer(3, 2, 256, 128, moe.bf16).inputs(70), "fp8_block"),
        formats.WITH_FP8_ACTIVATIONS,
        activation_format="fp8_block",
    ),
    "moe in MXFP4": lambda run: formats.check_layer(
        run, formats.quantized(moe.Layer(3, 2, 288, 160, moe.bf16).inputs(70), "mxfp4")
    ),
    "route": lambda run: route.check(run, normal(np.random.default_rng(0), (50, 24), f32), 3),
    "attention": lambda run: dense.check(run, dense.NARROW.inputs(1, 100, 200)),
    "odd attention": lambda run: dense.check(run, dense.ODD.inputs(1, 30, 100)),
    "delta rule": lambda run: linear.check(run, linear.HOPPER.inputs([150, 3])),
    "split delta rule": lambda run: linear.check(run, linear.LONE.inputs([2100])),
    "KDA": lambda run: linear.check(run, linear.ODD.inputs([70], member="KDA")),
    "aligned KDA": lambda run: linear.check(run, linear.LONE.inputs([200], member="KDA")),
    "step": lambda run: linear.check(run, step.step_inputs(linear.HOPPER, [2, 0]), operator=step.STEP),
    "MLA": lambda run: mla.check(run, mla.HOPPER.inputs(2)),
    "few heads": lambda run: mla.check(run, mla.FEW_HEADS.inputs(3)),
    "odd MLA": lambda run: mla.check(run, mla.Attention(20, 100, 70, 90, f32).inputs(2)),
    "decode": lambda run: decode.check(run, decode.V3.inputs(2)),
    "indexer": check_indexer,
    "sampling": check_sampling,
}
SLOW = ("moe in MXFP4", "aligned KDA")
WAYS = [
    pytest.param("sm_90a", False, id="interpreter"),
    *(
        pytest.param(target, False, id=f"interpreter-{target}", marks=pytest.mark.slow)
        for target in ("sm_100a", "gfx942")
    ),
    pytest.param("cpu", True, id="cpu", marks=pytest.mark.slow),
    *(
        pytest.param(target, True, id=target, marks=pytest.mark.gpu(target=target))
        for target in ("sm_80", "sm_90a")
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "is_compiled"), WAYS)
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW)) for case in CHECKS]
)
def test_every_legal_value_of_every_entry_gives_the_right_result(case, target, is_compiled):
    for number in count():
        CHECKS[case](run := Retiled(target, is_compiled, number))
        if not run.changes:
            break
    assert number > 0
