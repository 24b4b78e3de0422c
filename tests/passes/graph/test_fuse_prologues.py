import numpy as np
import pytest

import tilegate as tg
from tests.passes.graph.layers import PLACES, THREADS, Layer, rms_norm
from tests.support.checks import f32


def layer_norm(x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * scale + shift


def sparse_block(x, scale, router, gate_up, down, operators=tg):
    h = rms_norm(x, scale)
    return x + operators.moe(h, gate_up, down, *operators.route(h @ router.T, 2, "renormalize"))


RMS = Layer(
    lambda x, scale, q, k: ((h := rms_norm(x, scale)) @ q.T, h @ k.T), "T 2088, 2088, 24 2088, 8 2088"
)
CENTRED = Layer(lambda x, scale, shift, w: layer_norm(x, scale, shift) @ w.T, "T 100, 100, 100, 50 100", f32)
SPARSE = Layer(sparse_block, "T 128, 128, 32 128, 32 80 128, 32 128 40", f32)


def test_a_norm_is_launched_only_where_no_gemv_does_its_work():
    assert RMS.launches(16) == ["merged_linear_gemv"]
    assert len(RMS.launches(17)) == 2


def test_a_norm_that_is_returned_is_always_launched():
    layer = Layer(lambda x, scale, w: ((h := rms_norm(x, scale)), h @ w.T), "T 64, 64, 64 64")
    assert len(layer.launches(1)) == 2
    assert "as another kernel needs its result" in str(layer.after("fuse-prologues"))


def test_a_router_and_its_experts_each_do_the_norm():
    assert SPARSE.launches(1) == ["linear_gemv", "experts_up_gemv", "experts_down_gemv"]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("layer", [RMS, CENTRED], ids=["rms", "layer norm"])
def test_a_norm_is_right_on_either_side_of_its_guard(layer, where):
    for tokens in (0, 1, 3, 33):
        layer.check(where, tokens)


@pytest.mark.parametrize("where", [*PLACES, *THREADS])
def test_a_sparse_block_is_right_on_either_side_of_its_guards(where):
    for tokens in (2,) if "simulated" in where else (0, 1, 3, 16, 17):
        SPARSE.check(where, tokens, lambda *arrays: sparse_block(*arrays, operators=tg.reference))
