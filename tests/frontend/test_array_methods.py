"""The same Python function, run by NumPy and compiled."""

import ml_dtypes
import numpy as np
import pytest

import tilegate as tg
from tilegate.compiling import lower
from tilegate.dialect.graph import builders
from tilegate.simulator.tile import interpret

RNG = np.random.default_rng(0)


def check(run, function, *arrays):
    for actual, expected in zip(run(*arrays), function(*arrays), strict=True):
        assert actual.shape == expected.shape
        assert actual.dtype.kind == expected.dtype.kind
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def block(x, table, ids):
    h = table[ids] - 2 * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)
    weights = np.exp(h - np.max(h, axis=1, keepdims=True))
    rotated = np.concatenate([-h[:, 20:], h[:, :20]], axis=-1)
    return weights / weights.sum(1)[:, None], np.where((h > 0) | (x < -1), rotated, 0.5)[::-1], ids % 3 == 0


def test_one_module_takes_any_number_of_rows():
    specs = tg.Spec(("T", 40), "f32"), tg.Spec((9, 40), "f32"), tg.Spec(("T",), "i64")
    module = tg.compile(block, *specs, target="cpu")
    for rows in (0, 1, 300):
        x, table = (RNG.standard_normal((count, 40), np.float32) for count in (rows, 9))
        check(module, block, x, table, RNG.integers(-9, 9, rows))


def test_each_token_finds_its_sequence_in_one_launch_and_a_check():
    def places(ids, cu_seqlens):
        tokens = np.arange(ids.shape[0], like=ids)
        sequences = (tokens[:, None] >= cu_seqlens[1:]).sum(1)
        return (tokens - cu_seqlens[sequences],)

    module = tg.compile(places, tg.Spec(("T",), "i64"), tg.Spec(("N + 1",), "i32"), target="cpu")
    assert module.ir("tile").count("tile.launch") == 2
    check(module, places, np.zeros(9, np.int64), np.int32([0, 4, 4, 5, 9]))


def random_step(rng, x):
    """A function that changes an array shaped as `x`."""
    axis, order = int(rng.integers(x.ndim)), tuple(map(int, rng.permutation(x.ndim)))
    before, step = (slice(None),) * axis, int(rng.choice([1, 2, -1, -3]))
    part = slice(int(rng.integers(x.shape[axis])), None, step)
    factor = int(rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0]))
    steps = [
        lambda x: x.transpose(order),
        lambda x: x[(*before, part)],
        lambda x: x.reshape(factor, -1),
        lambda x: x.reshape(*x.shape[:axis], 1, -1),
        lambda x: np.concatenate([x, x[(*before, part)] * 2], axis),
        lambda x: x - x.max(axis, keepdims=True),
        lambda x: x + x[(*before, slice(-1, None))],
        lambda x: x.sum(axis, keepdims=True) if x.size > 40 else x.cumsum(axis),
    ]
    return steps[rng.integers(len(steps))]


@pytest.mark.parametrize("seed", [*range(25), 58, 98])  # the last two divide negative offsets
def test_any_chain_of_views_reshapes_and_reductions(seed):
    rng = np.random.default_rng(seed)
    x = y = rng.integers(-9, 9, rng.choice([2, 3, 4, 6, 8], 3)).astype(np.float32)
    steps = []
    for _ in range(6):
        steps.append(random_step(rng, y))
        y = steps[-1](y)

    def chain(x):
        for step in steps:
            x = step(x)
        return x + 1

    (actual,) = interpret(lower(chain, x, target="sm_90a", stage="tile"), x)
    np.testing.assert_array_equal(actual, y + 1)


def test_sixteen_bits_are_summed_in_f32_and_keep_their_type():
    x = np.ones((2, 3000), ml_dtypes.bfloat16)
    y = tg.compile(lambda x: x.sum(1) * 0.5, x, target="cpu")(x)
    np.testing.assert_array_equal(y, np.full(2, 1500, x.dtype), strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[1], "index: the axis has the dynamic size T"),
        (lambda x: x[:, 4], "index: got 4 for an axis of 4"),
        (lambda x: x[:, :, 0], "index: got 3 entries"),
        (lambda x: x[x > 0], "index: got i1.*expected integers"),
        (lambda x: x[:, [0, 1]], "index: got a list"),
        (lambda x: x.sum(2), "axis: got 2"),
        (lambda x: x + x[:, :3], "arrays: .* expected shapes that broadcast"),
        (lambda x: x & x, "a: .* and takes"),
        (lambda x: x[:, :0].max(1), ".* is empty, and so has no max"),
    ],
)
def test_what_makes_no_sense_is_named(function, message):
    with pytest.raises(tg.InputError, match=f"^{message}"):
        tg.compile(function, tg.Spec(("T", 4), "f32"), target="cpu")


@pytest.mark.parametrize("function", [np.sort, np.arctan, list, lambda x: 1 if x > 0 else 0])
def test_what_cannot_be_compiled_points_at_the_line(function):
    with pytest.raises(tg.CompileError, match=r"test_array_methods\.py:\d+: "):
        tg.compile(lambda x: function(x), tg.Spec(("T", 4), "f32"), target="cpu")


def test_rounding_to_e4m3_saturates():
    def rounded(x):
        return x.build(lambda value: builders.elementwise("to_e4m3", value), x)

    x = np.float32([0, 0.3, -17, 448, 500, -1e9, 2**-9, 2**-11])
    expected = x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(tg.compile(rounded, x, target="cpu")(x), expected)
