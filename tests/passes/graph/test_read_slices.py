from itertools import pairwise

import numpy as np
import pytest

import tilegate as tg
from tests.passes.graph.test_updates import launches, runner
from tests.support.checks import bf16, f32, normal
from tilegate.compiling import lower
from tilegate.simulator.tile import interpret

RNG = np.random.default_rng(0)
ROWS = tg.Spec(("T", 32), "bf16")


def heads(x, w, width, first=0):
    qkv = x @ w.T
    bounds = first + width * np.array([0, 1, 2, 4])
    return [qkv[:, int(a) : int(b)].reshape(-1, int(b - a) // width, width) for a, b in pairwise(bounds)]


def prefill(x, w):
    return tg.linear_attention(*heads(x, w, 128))[:1]


def decode(x, w, pool):
    return tg.linear_attention_step(*heads(x, w, 16, first=8), pool)[:1]


def run_on(place, function, specs):
    if place != "interpreter":
        return runner(place, function, *specs)
    return lambda *arrays: interpret(lower(function, *specs, target="sm_90a", stage="tile"), *arrays)


@pytest.mark.parametrize("place", ["cpu", "sm_90a", pytest.param("interpreter", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [decode, pytest.param(prefill, marks=pytest.mark.slow)])
def test_linear_attention_reads_slices_of_a_product(function, place):
    is_step = function is decode
    x, w = (RNG.integers(-1, 2, shape).astype(bf16) for shape in [(5, 32), (80 if is_step else 512, 32)])
    pools = [normal(RNG, (5, 2, 16, 16), f32)] * is_step
    specs = [ROWS, w, *[tg.Spec(("T", 2, 16, 16), "f32")] * is_step]
    assert "fused_view" not in str(lower(function, *specs, target="sm_90a", stage="kernels"))
    parts = heads(x.astype(f32), w.astype(f32), *((16, 8) if is_step else (128,)))
    reference = tg.reference.linear_attention_step if is_step else tg.reference.linear_attention
    expected = reference(*parts, *(pool.copy() for pool in pools))[0]
    actual = run_on(place, function, specs)(x, w, *pools)[0]
    assert np.linalg.norm(actual.astype(f32) - expected) < 5e-3 * np.linalg.norm(expected)


def test_an_unaligned_slice_is_copied():
    def shifted(x, w, pool):
        return tg.linear_attention_step(*heads(x, w, 16, first=3), pool)[:1]

    specs = ROWS, tg.Spec((80, 32), "bf16"), tg.Spec(("T", 2, 16, 16), "f32")
    assert launches(shifted, *specs) == launches(decode, *specs) + 1
