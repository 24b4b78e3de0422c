"""ATen's ordinary ops in our own kernels, against torch."""

from math import inf, log, nan

import pytest
import torch
from torch.nn import functional

import tilegate as tg
from tests.pytorch.importer.test_ops import Function, randn
from tilegate.compiling import lower
from tilegate.simulator import simulate_ir
from tilegate.simulator.tile import interpret

EDGES = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    1.5,
    2.5,
    -3.0,
    1e-6,
    1e-30,
    88.0,
    -100.0,
    1e9,
    3e38,
    inf,
    -inf,
    nan,
]
FLOATS = torch.cat([torch.tensor(EDGES), 3 * randn(46)])
INTEGERS = torch.tensor([0, 1, -1, 7, -7, 12, 2**31, -(2**40) - 5])
WAYS = [
    "cpu",
    "sm_90a",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("interpreter", "gfx942")),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def runner(way, function, specs):
    model = Function(function)
    if way in ("cpu", "cuda"):
        module = tg.compile(model, *specs, target="cpu" if way == "cpu" else None)
        assert "tg.call" not in module.ir("graph")
        return lambda *arrays: module(*(array.to(way) for array in arrays))
    target, stage = {"interpreter": ("sm_90a", "tile"), "sm_90a": (way, "nvvm"), "gfx942": (way, "rocdl")}[
        way
    ]
    module, run = (
        lower(model, *specs, target=target, stage=stage),
        interpret if stage == "tile" else simulate_ir,
    )
    return lambda *arrays: [torch.tensor(y) for y in run(module, *(array.numpy() for array in arrays))]


def check(run, function, *arrays, rtol=2e-6, atol=1e-37):
    exact = function(*(array.double() if array.is_floating_point() else array for array in arrays))
    for number, (actual, expected) in enumerate(zip(run(*arrays), exact, strict=True)):
        expected = expected.float() if expected.is_floating_point() else expected
        torch.testing.assert_close(
            actual.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True, msg=f"result {number}: {{}}".format
        )


@pytest.mark.parametrize("way", WAYS)
def test_functions_are_right_over_their_whole_range(way):
    names = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh
    asinh acosh atanh erf floor ceil trunc round neg abs reciprocal relu"""

    def apply(x):
        return *(getattr(torch, name)(x) for name in names.split()), x.isnan(), x.isinf()

    finite = torch.where(FLOATS == 3e38, 1e37, FLOATS)  # its reciprocal is subnormal
    check(runner(way, apply, [finite]), apply, finite)


@pytest.mark.parametrize("way", WAYS)
def test_pairs_of_special_values_follow_torch(way):
    def apply(a, b):
        return (
            a - b,
            a / b,
            a.maximum(b),
            a.clamp(max=b),
            a >= b,
            a != b,
            a.logical_xor(b),
            a**b,
            a.atan2(b),
            a.hypot(b),
            a.copysign(b.nan_to_num()),
        )

    values = torch.tensor([0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -3.0, inf, -inf, nan])
    check(runner(way, apply, [values[:, None], values]), apply, values[:, None], values)


@pytest.mark.parametrize("way", WAYS)
def test_integers_are_exact(way):
    def apply(a, b):
        whole = (
            a // b,
            a % b,
            a.div(b, rounding_mode="trunc"),
            a * 3 - b,
            a.int(),
            a.char() + 100,
            ~a & b,
            a.floor(),
            b ** (a % 70),
            a << b,
            a >> b,
            1 << b,
            -99 >> b,
            torch.bitwise_xor(5, b),
            torch.remainder(-9, b),
        )
        return *whole, (a ^ b).sum(0), (a + b).cumsum(1), (a - b).amax(1), (a > b).any(0)

    arrays = INTEGERS[:, None], INTEGERS[1:]
    check(runner(way, apply, arrays), apply, *arrays)


@pytest.mark.parametrize("way", WAYS)
def test_remainders_of_floats_are_exact(way):
    def apply(a, b):
        return a.fmod(b), a % b, a // b

    a = torch.tensor([0.0, 1.0, -1.0, 5.5, 1e9, -3e38, 1e-30, inf, nan])[:, None]
    b = torch.tensor([0.0, 0.1, -0.1, 7.0, 3e-20, inf, nan])
    quotients = a.fmod(b.double()).float(), a.double().remainder(b).float(), a // b
    for actual, expected in zip(runner(way, apply, [a, b])(a, b), quotients, strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_exp_of_one_f16():
    x = torch.tensor(0.7).half()
    torch.testing.assert_close(tg.compile(Function(torch.exp), x, target="cpu")(x), x.exp())


def test_a_range_of_integers_truncates_its_start_and_step():
    def apply(x):
        return x + torch.arange(-0.9, 2.1, 2.0, dtype=torch.int32)

    x = torch.zeros(2, dtype=torch.int32)
    assert torch.equal(tg.compile(Function(apply), x, target="cpu")(x), apply(x))


@pytest.mark.slow
def test_bytes_are_resampled_in_f32():
    def apply(x):
        return functional.interpolate(x, (7, 7), mode="bicubic")

    x = (60 * randn(1, 3, 16, 16) + 128).byte()
    expected = apply(x.double()).round().clamp(0, 255).byte()
    assert torch.equal(tg.compile(Function(apply), x, target="cpu")(x), expected)


def test_unsigned_bytes_stay_unsigned():
    def apply(x):
        pixels = x.byte()
        parts = (
            pixels // 16,
            pixels % 16,
            pixels + 100,
            pixels.sort().values,
            pixels.max(),
            ~pixels,
            pixels > 150,
        )
        return [part.float() for part in parts]

    x = torch.tensor([200.0, 100.0, 255.0, 3.0])
    check(tg.compile(Function(apply), x, target="cpu"), apply, x)


def rows(x, w):
    residual = x + w
    norms = functional.layer_norm(residual, w.shape, w, w), functional.rms_norm(x, w.shape, w, 1e-6)
    along = (
        x.softmax(-1),
        x.log_softmax(0),
        x.argmax(-1),
        *x.min(0),
        x.var(1, correction=0),
        x.cumsum(0),
        x.mean(),
    )
    return (
        residual,
        *norms,
        *along,
        functional.gelu(x),
        functional.gelu(x, approximate="tanh"),
        functional.silu(x),
    )


@pytest.mark.parametrize("width", [5, 2500])
@pytest.mark.parametrize("way", WAYS)
def test_norms_and_reductions_for_any_number_of_rows(way, width):
    if width > 5 and way in ("sm_90a", "gfx942"):
        width = 300
    run = runner(way, rows, [tg.Spec(("T", width), "f32"), tg.Spec((width,), "f32")])
    for count in (1, 6):
        check(run, rows, randn(count, width), randn(width), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("way", WAYS)
def test_a_nan_is_the_extreme_and_the_first_of_equals_counts(way):
    def apply(x):
        return *x.max(1), x.argmin(1), x.amin(0), x.argmax(0), x.softmax(1), x[2:].prod(1)

    x = torch.tensor([[1, nan, 3, nan], [-inf] * 4, [2, 5, 5, 2], [-inf, 0.5, -inf, 0.5]])
    check(runner(way, apply, [x]), apply, x)


def rotated(x, cos):
    half = cos.shape[-1] // 2
    normed = x / x.abs().amax(-1, keepdim=True) * x.pow(2).mean(-1, keepdim=True).rsqrt()
    first, second, rest = normed[..., :half], normed[..., half : 2 * half], normed[..., 2 * half :]
    return [torch.cat([torch.cat([-second, first], -1) * cos, rest], -1)]


@pytest.mark.parametrize(("width", "turned", "segment"), [(96, 96, 64), (256, 64, 32)])
@pytest.mark.parametrize("way", WAYS)
def test_a_row_of_joined_parts_goes_by_segments(way, width, turned, segment):
    specs = [tg.Spec(("T", 3, width), "f32"), tg.Spec(("T", 1, turned), "f32")]
    kernels = str(lower(Function(rotated), *specs, target="sm_90a", stage="kernels"))
    assert kernels.count('"kernel.fused"') == kernels.count(f"columns = {segment} ") == 1
    assert "ceil_div(T * 3, " in str(lower(Function(rotated), *specs, target="sm_90a", stage="tile"))
    check(runner(way, rotated, specs), rotated, randn(7, 3, width), randn(7, 1, turned), rtol=1e-5)


def moves(x, ids):
    tokens = x.shape[0]
    rotated = torch.cat([-x[..., 4:], x[..., :4]], -1)
    parts = x.transpose(0, 1) + 1, x[-1], x[:, 1, ::3], x.flip(0), x.repeat(2, 1, 1), torch.cat([x, rotated])
    padded = functional.pad(x, (1, 2, 0, 0, 3, 0), value=7.0)
    lookups = x[ids], x[ids, ids % 3], x.gather(2, x.argmax(2, keepdim=True))
    return *parts, padded, *lookups, torch.arange(tokens) + (3 - tokens), x[:, :1].expand(tokens, 2, 8) * 2


@pytest.mark.parametrize("way", WAYS)
def test_views_and_lookups_along_a_dynamic_axis(way):
    run = runner(way, moves, [tg.Spec(("T", 3, 8), "f32"), tg.Spec((4,), "i64")])
    for count in (1, 5):
        check(run, moves, randn(count, 3, 8), torch.tensor([0, -1, count - 1, count // 2]))


def writes(x, ids):
    v, per_element = x[ids] * 2, (x.abs() * 9).long()[:, :2, :5] % 3
    parts = x * 3
    parts[:, 1] = x[:, 2]
    parts[..., 1::3].fill_(5)
    parts[x > 1] = x[0, 0, 0]
    parts[ids, :, ids % 2] += v[..., 0]
    whole_rows = x.index_copy(0, ids[:1], v[:1]), x.index_add(0, ids, v), x.index_put((ids - 1,), v)
    reduced = [
        x.scatter_reduce(1, per_element, x, kind, include_self=kind == "prod")
        for kind in ("amax", "mean", "prod")
    ]
    elements = x.scatter(2, per_element, x), x.scatter(1, per_element, 9), x.scatter_add(1, per_element, x)
    return parts, *whole_rows, *elements, *reduced, x + 0


@pytest.mark.parametrize("way", WAYS)
def test_scatters_take_repeated_indices_in_order(way):
    run = runner(way, writes, [tg.Spec(("T", 3, 8), "f32"), tg.Spec(("N",), "i64")])
    check(run, writes, randn(5, 3, 8), torch.tensor([0, 4, 2, 4]), atol=1e-6)


def test_large_parts_of_a_temporary_are_selected_and_not_scattered():
    def interleave(x):
        y = x * 2
        y[0, :, 1:8:3] = x[1, :, 1:8:3]
        y[-1, :, -3:] = 7
        return (y,)

    module = tg.compile(Function(interleave), tg.Spec((3, "T", 8), "f32"), target="cpu")
    assert module.ir("tile").count('"tile.launch"') == 1
    check(module, interleave, randn(3, 5, 8))


def test_relative_position_buckets_fall_where_torchs_do(device):
    def buckets(distance):
        return (torch.log(distance.float() / 8) / log(128 / 8) * 8).long()

    distances = torch.arange(1, 300)
    module = tg.compile(Function(buckets), distances, target="cpu" if device == "cpu" else None)
    assert torch.equal(module(distances.to(device)).cpu(), buckets(distances))
