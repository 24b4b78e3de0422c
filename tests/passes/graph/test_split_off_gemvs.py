import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators import test_moe
from tests.frontend.operators.test_formats import quantize
from tests.passes.graph.layers import PLACES, Layer
from tests.support.checks import bf16, f32, normal
from tests.support.places import GPUS, Cpu, Interpreter
from tilegate.dialect import tile
from tilegate.dialect.targets import TARGETS
from tilegate.passes.graph import split_off_gemvs

SHAPES = "T 64, T 64, 64, 64 128 64, 64 64 64"


def routed_by(method, **options):
    def layer(x, logits, bias, gate_up, down, operators=tg):
        bias = bias if method == "deepseek_v3" else None
        return operators.moe(x, gate_up, down, *operators.route(logits, 2, method, bias, **options))

    return Layer(layer, SHAPES, f32)


def test_a_few_tokens_are_neither_ranked_nor_sorted_by_launches_of_their_own():
    layer = routed_by("softmax")
    assert layer.launches(1) == ["experts_up_gemv", "experts_down_gemv"]
    assert layer.launches(64)[0] == "route"


def test_a_router_whose_choices_others_read_keeps_its_launch():
    def layer(x, logits, _, gate_up, down):
        ids, weights = tg.route(logits, 2)
        return tg.moe(x, gate_up, down, ids, weights), ids

    assert Layer(layer, SHAPES).launches(1) == ["route", "experts_up_gemv", "experts_down_gemv"]


@pytest.mark.parametrize("where", PLACES[1:])
@pytest.mark.parametrize(
    "layer", [routed_by("softmax"), routed_by("deepseek_v3", groups=4, top_groups=2, scale=2.5)]
)
def test_a_gemv_chooses_as_the_router_does(layer, where):
    for tokens in (1, 3):
        layer.check(where, tokens, lambda *arrays: layer.function(*arrays, operators=tg.reference))


def test_a_cpu_multiplies_one_token_by_large_matrices_as_a_vector():
    experts = Layer(routed_by("softmax").function, "T 256, T 8, 8, 8 512 256, 8 256 256")
    assert experts.launches(1, "cpu") == ["route", "experts_up_gemv", "experts_down_gemv"]
    assert "experts_up" in experts.launches(2, "cpu")
    assert "experts_up" in routed_by("softmax").launches(1, "cpu")


@pytest.mark.parametrize("dtype", [bf16, pytest.param(f32, marks=pytest.mark.slow)])
def test_a_cpus_gemvs_take_merged_products_and_epilogues(dtype):
    def layer(x, y, a, b, gate, up, down):
        return y @ a.T, y @ b.T, x + ((x @ gate.T) * (x @ up.T)) @ down.T

    layer = Layer(layer, "1 400, 1 400, 330 400, 50 400, 350 400, 350 400, 400 350", dtype)
    assert [name.endswith("_gemv") for name in layer.launches(1, "cpu")] == [True] * 3
    layer.check("cpu", 1)


@pytest.mark.parametrize("run", [Interpreter(), Cpu(), *GPUS])
@pytest.mark.parametrize("format", [None, "mxfp4", pytest.param("fp8_block", marks=pytest.mark.slow)])
def test_gemvs_take_every_option_of_the_layer(run, format, monkeypatch):
    monkeypatch.setattr(split_off_gemvs, "LEAST_CPU_BYTES", 0)
    rng, inputs = np.random.default_rng(0), test_moe.Layer(32, 2, 128, 128, bf16).inputs(2)
    inputs["ids"] = np.array([[4, -1], [35, 36]], np.int64)
    inputs |= {"gate_up_bias": normal(rng, (32, 256), bf16), "down_bias": normal(rng, (32, 128), bf16)}
    inputs |= {"shared_gate_up": inputs["w_gate_up"][0], "shared_down": inputs["w_down"][1]}
    if format:
        inputs |= {name: tg.quantize(inputs[name], format) for name in ("w_gate_up", "w_down")}
    test_moe.check(run, inputs, expert_offset=4, interleaved=True, weights_on_input=True, limit=3.0)


@pytest.mark.parametrize("run", [Interpreter(), pytest.param(Cpu(), marks=pytest.mark.slow), *GPUS])
@pytest.mark.parametrize("format", ["fp8_block", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_gemvs_round_activations_to_their_format_and_nothing_else(run, format, monkeypatch):
    """The tolerance is that of bf16, and not that of sums in FP8's tensor cores."""
    monkeypatch.setattr(split_off_gemvs, "LEAST_CPU_BYTES", 0)
    inputs = test_moe.Layer(8, 2, 256, 192, bf16).inputs(1)
    inputs |= {"shared_gate_up": inputs["w_gate_up"][0], "shared_down": inputs["w_down"][1]}
    inputs |= {name: quantize(w, format) for name, w in inputs.items() if name.endswith(("_up", "_down"))}
    test_moe.check(run, inputs, activation_format=format)


def test_a_gemv_has_its_sm_to_itself_where_launches_overlap():
    def shared_bytes(target):
        module = Layer(lambda x, w: x @ w.T, "1 128, 128 128").after("plan-shared-memory", target)
        with module.context:
            return tile.kernel_facts(*tile.kernels(module))["smem_bytes"]

    assert shared_bytes("sm_80") == 0 < TARGETS["sm_90a"].smem_bytes / 2 < shared_bytes("sm_90a")
