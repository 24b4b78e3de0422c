import numpy as np
import pytest

import tilegate as tg
from tests.passes.graph.test_updates import TARGETS, launches, runner
from tests.support.checks import f32, normal
from tilegate.dialect.graph import builders

RNG = np.random.default_rng(0)


def rotated_norm(x, weight, cos, sin):
    x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
    turned = x[..., :16] * cos[:, None] + np.concatenate([-x[..., 8:16], x[..., :8]], -1) * sin[:, None]
    return np.concatenate([turned, x[..., 16:]], -1)


def write(cache, slots, rows):
    if isinstance(cache, np.ndarray):
        cache[slots] = rows
        return cache
    return cache.build(builders.write_rows, cache, slots, rows)


def before_attention(qkv, weight, cos, sin, slots, keys, values):
    q, k = (rotated_norm(heads, weight, cos, sin) for heads in (qkv[:, :4], qkv[:, 4:6]))
    return q, write(keys, slots, k), write(values, slots, qkv[:, 6:])


@pytest.mark.parametrize("target", TARGETS)
def test_norms_rotations_and_cache_writes_are_one_launch(target):
    shapes = [("T", 8, 32), (32,), ("T", 16), ("T", 16), ("T",), ("P", 2, 32), ("P", 2, 32)]
    specs = [tg.Spec(shape, "i32" if shape == ("T",) else "f32") for shape in shapes]
    assert launches(before_attention, *specs) == 1
    run = runner(target, before_attention, *specs)
    for tokens in (1, 19):
        arrays = [normal(RNG, [{"T": tokens, "P": 20}.get(n, n) for n in shape], f32) for shape in shapes]
        arrays[4] = RNG.permutation(20)[:tokens].astype(np.int32)
        expected = before_attention(*(array.copy() for array in arrays))
        for actual, wanted in zip(run(*arrays), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def reads_then_overwrites(x, y):
    total = x.sum(0)
    x[:, :8] = y[:, 8:16]
    return total


def two_chains(x, y):
    return x - x.sum(0), y - y.max(0)


@pytest.mark.parametrize("function", [reads_then_overwrites, two_chains])
def test_a_kernel_shares_no_launch_with_one_that_must_wait_for_it(function):
    assert launches(function, *[tg.Spec(("T", 64), "f32")] * 2) == 2
