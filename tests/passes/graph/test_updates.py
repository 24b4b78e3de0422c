"""Writes in traced functions, against NumPy, and the launches that they take."""

import numpy as np
import pytest

import tilegate as tg
from tests.support.checks import bf16, normal
from tests.support.strided import Apart
from tilegate.compiling import lower
from tilegate.dialect.graph import builders
from tilegate.simulator import simulate_ir

RNG = np.random.default_rng(0)
TARGETS = ["cpu", "sm_90a", pytest.param("gfx942", marks=pytest.mark.slow)]


def runner(target, function, *specs):
    if target == "cpu":
        return tg.compile(function, *specs, target=target)
    module = lower(function, *specs, target=target, stage="nvvm" if target == "sm_90a" else "rocdl")
    return lambda *arrays: simulate_ir(module, *arrays)


def launches(function, *specs):
    return str(lower(function, *specs, target="sm_90a", stage="tile")).count('"tile.launch"')


def normed(x):
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True))).astype(x.dtype)


def write_cache(pool, slots, rows):
    return (pool.build(builders.write_rows, pool, slots, normed(rows)),)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_go_into_a_strided_pool_and_bad_slots_are_skipped(target):
    specs = [
        tg.Spec(("P", 4, 2, 24), "bf16", strided=[0], alignment=16),
        tg.Spec(("T",), "i64"),
        tg.Spec(("T", 2, 24), "bf16"),
    ]
    assert launches(write_cache, *specs) == 1
    before, rows = normal(RNG, (3, 4, 2, 24), bf16), RNG.choice([-2, 2], (6, 2, 24)).astype(bf16)
    pool = Apart(before)
    runner(target, write_cache, *specs)(pool.array, np.array([11, -1, 12, 0, 2**32 + 1, 6]), rows)
    before.reshape(12, 2, 24)[[11, 0, 6]] = normed(rows[[0, 3, 5]])
    pool.assert_holds(before)


def slices(x, ids, v):
    x[:, 1:4] = v[:, :3] * 2
    x[-2:, ::2] = 7
    x.transpose()[0] = x[:, 5]
    return (x + 1,)


def repeated_indices(x, ids, v):
    x[ids] = v
    x[..., ids % 3] += 1
    x[ids, 2:] = v[:, :4]
    return (v * 1,)


def shift(x, ids, v):
    x[1:] = x[:-1]
    x[:] = x * 2 + v
    x[:] = x - x.max(1, keepdims=True)
    return (v * 1,)


def aliases(x, ids, v):
    copy, view, same, temporary = x.copy(), x[:, :2], x.astype(x.dtype), v * 2
    x.reshape(-1, 2, 3)[:, 0] = v[:, 3:]
    before = temporary.sum(0)
    temporary[ids] = 0
    zeros = np.zeros_like(v)
    zeros[ids] = v
    return copy, view + 0, same, before + temporary, zeros


@pytest.mark.parametrize("function", [slices, repeated_indices, shift, aliases])
@pytest.mark.parametrize("target", TARGETS)
def test_writes_follow_numpy(target, function):
    x, v = RNG.integers(-9, 9, (2, 5, 6)).astype(np.float32)
    ours, ids, rows = x.copy(), np.array([3, -1, 3, 0, 4]), tg.Spec(("T", 6), "f32")
    results = runner(target, function, rows, tg.Spec(("T",), "i64"), rows)(ours, ids, v)
    for actual, expected in zip([*results, ours], [*function(x, ids, v), x], strict=True):
        np.testing.assert_array_equal(actual, expected)


def scaled_in_place(x, v):
    x[:] = x * 2 + v
    return x


def part_of_a_temporary(x, v):
    y = x * 2
    y[:, :32] = v[:, 32:]
    return y


def old_value_kept(x, v):
    old = x.astype("f32")
    x[:, :32] = v[:, 32:]
    return old


@pytest.mark.parametrize(
    ("function", "count"), [(scaled_in_place, 1), (part_of_a_temporary, 2), (old_value_kept, 2)]
)
def test_only_an_old_value_that_is_needed_is_copied(function, count):
    assert launches(function, *[tg.Spec(("T", 64), "f32")] * 2) == count


def test_a_write_through_a_reshaped_slice_is_refused():
    def write(x):
        x[:, :4].reshape(-1)[0] = 1
        return x

    with pytest.raises(tg.CompileError, match="may or may not have copied"):
        tg.compile(write, tg.Spec((3, 6), "f32"), target="cpu")
