import numpy as np
import pytest

from tests.passes.graph.layers import PLACES, THREADS, Layer, rms_norm
from tests.support.checks import f32
from tests.support.passes import filecheck

BROADCASTS = Layer(
    lambda x, w, bias, scale, residual: np.tanh(x @ w.T + bias) * np.abs(scale) + residual,
    "T 72, 88 72, 88, T 1, T 88",
)


def test_an_epilogue_ends_at_the_last_array_that_is_all_that_others_read():
    def layer(x, w, scale):
        h = x + x @ w.T
        return h, rms_norm(h, scale)

    filecheck(
        Layer(layer, "T 64, 64 64, 64").after("fuse-epilogues"),
        """
        CHECK: "kernel.grouped_gemm"
        CHECK-NEXT: ^bb0
        CHECK-NEXT: kind = "add"
        CHECK-NEXT: "kernel.yield"
        CHECK-NEXT: epilogue = ["product", "after"]
        """,
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ((y := x @ w.T), y + 1),
        lambda x, w: (x @ w.T).astype(f32),
        lambda x, w: x @ w.T + x[::-1],
    ],
    ids=["sums are read", "another type", "a view"],
)
def test_what_stays_a_kernel_of_its_own(function):
    assert "epilogue = " not in str(Layer(function, "T 64, 64 64").after("fuse-epilogues"))


def test_a_gemm_does_not_move_past_an_update_of_its_input():
    def layer(x, w):
        y = x @ w.T
        x[:, :8] = 0
        return y + 1

    assert "epilogue = " not in str(Layer(layer, "T 64, 64 64").after("fuse-epilogues"))


@pytest.mark.parametrize("where", PLACES)
def test_rows_columns_and_whole_arrays_reach_the_epilogue(where):
    assert BROADCASTS.launches(130) == ["linear"]
    for tokens in (0, 1, 33, 130):
        BROADCASTS.check(where, tokens)


@pytest.mark.parametrize("where", PLACES[1:])
def test_a_split_of_k_leaves_the_epilogue_to_the_reduction(where):
    layer = Layer(lambda x, w, residual: x @ w.T + residual, "T 16384, 136 16384, T 136")
    assert layer.launches(9)[-1].endswith("_reduce")
    layer.check(where, 9)


@pytest.mark.parametrize("where", THREADS)
def test_every_thread_of_an_epilogue(where):
    for tokens in (1, 33):
        BROADCASTS.check(where, tokens)
