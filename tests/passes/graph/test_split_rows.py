"""Rows that take a whole block, and rows that take many."""

import numpy as np
import pytest

import tilegate as tg
from tests.passes.graph.test_updates import launches, runner
from tilegate.compiling import lower
from tilegate.simulator.tile import interpret


def summaries(x):
    counts = (x > 0).cumsum(1)
    return x.argmax(1), x.min(1), (x * x).sum(1), (counts < 200).sum(1), x.cumsum(1), x - x.max(1)[:, None]


def check(run, shape):
    x = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    x[0, [shape[1] // 2, -1]], x[1] = np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        for actual, expected in zip(run(x), summaries(x), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("width", [128 * 131, 17001])
def test_the_chunks_of_a_long_row_give_its_results(width):
    module = lower(summaries, tg.Spec(("T", width), "f32"), target="sm_90a", stage="tile")
    check(lambda x: interpret(module, x), (3, width))


@pytest.mark.parametrize("width", [1160, "S"])
@pytest.mark.parametrize("target", ["sm_90a", pytest.param("gfx942", marks=pytest.mark.slow)])
def test_a_block_reduces_a_row(target, width):
    check(runner(target, summaries, tg.Spec((3, width), "f32")), (3, 4200 if width == "S" else width))


def test_the_likeliest_token_takes_two_launches():
    assert launches(lambda x: (x / 0.7).argmax(1), tg.Spec(("T", 151936), "bf16")) == 2
