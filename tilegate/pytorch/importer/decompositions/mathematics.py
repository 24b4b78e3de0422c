"""Elementwise functions, from the few functions that our kernels have."""

from collections.abc import Callable
from math import inf, log, pi
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from tilegate.pytorch.importer.decompositions.registry import FLOATS, Decomposition, replaces, widened

_LARGE = 1e9
"""Its square is finite, and not changed by adding 1."""


def _in_f32(names: str) -> Callable[[Decomposition], Decomposition]:
    """For a function whose result is a float, whatever its operands are."""

    def register(function: Decomposition) -> Decomposition:
        @replaces(names)
        def promoted(*arrays: Tensor) -> Any:
            kind = ELEMENTWISE_TYPE_PROMOTION_KIND.INT_TO_FLOAT
            if (dtype := elementwise_dtypes(*arrays, type_promotion_kind=kind)[1]) not in FLOATS:
                return NotImplemented
            return function(*(x.to(dtype).float() for x in arrays)).to(dtype)

        return function

    return register


def _other_leg(x: Tensor) -> Tensor:
    return ((1 - x) * (1 + x)).sqrt()


def _half_exp(x: Tensor) -> Tensor:
    """It is finite for longer than `exp`."""
    root = (x.abs() / 2).exp()
    return root / 2 * root


_in_f32("tan")(lambda x: x.sin() / x.cos())
_in_f32("atan")(lambda x: x.atan2(x.new_ones(())))
_in_f32("asin")(lambda x: x.atan2(_other_leg(x)))
_in_f32("acos")(lambda x: _other_leg(x).atan2(x))
_in_f32("cosh")(lambda x: _half_exp(x) + 0.25 / _half_exp(x))
_in_f32("atanh")(lambda x: ((2 * x.abs() / (1 - x.abs())).log1p() / 2).copysign(x))
_in_f32("angle")(lambda x: torch.where(x.isnan(), x, (x < 0) * pi))


@_in_f32("sinh")
def _sinh(x: Tensor) -> Tensor:
    grown = x.abs().expm1()
    return torch.where(x.abs() < 20, (grown + grown / (grown + 1)) / 2, _half_exp(x)).copysign(x)


@_in_f32("asinh")
def _asinh(x: Tensor) -> Tensor:
    size, square = x.abs(), x * x
    near = (size + square / (1 + (1 + square).sqrt())).log1p()
    return torch.where(size < _LARGE, near, size.log() + log(2)).copysign(x)


@_in_f32("acosh")
def _acosh(x: Tensor) -> Tensor:
    return torch.where(x < _LARGE, (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p(), x.log() + log(2))


@_in_f32("log10")
def _log10(x: Tensor) -> Tensor:
    """That of a power of ten is whole, which a rounding error must not spoil."""
    nearly = x.log() / log(10)
    return torch.where((nearly - nearly.round()).abs() <= nearly.abs() * 2**-22, nearly.round(), nearly)


@_in_f32("hypot")
def _hypot(a: Tensor, b: Tensor) -> Tensor:
    short, long = torch.minimum(a.abs(), b.abs()), torch.maximum(a.abs(), b.abs())
    length = torch.where(long == 0, long, long * (1 + (short / long) ** 2).sqrt())
    return torch.where(a.isinf() | b.isinf(), inf, length)


_in_f32("ldexp.Tensor")(lambda x, exponent: x * exponent.exp2())
replaces("fmax")(lambda a, b: torch.where(b.isnan() | (a > b), a, b))
replaces("fmin")(lambda a, b: torch.where(b.isnan() | (a < b), a, b))
replaces("sign")(lambda x: x.clone() if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
replaces("signbit")(lambda x: (torch.ones_like(x).copysign(x) if x.is_floating_point() else x) < 0)


@replaces("round.decimals")
def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale, wide = 10.0 ** abs(decimals), widened(x)
    return ((wide * scale).round() / scale if decimals >= 0 else (wide / scale).round() * scale).to(x.dtype)


@replaces("nextafter")
def _next_after(x: Tensor, towards: Tensor) -> Any:
    """Floats of one sign are ordered as their bits are."""
    if (dtype := torch.result_type(x, towards)) not in FLOATS:
        return NotImplemented
    x, towards, whole = x.to(dtype), towards.to(dtype), torch.int32 if dtype.itemsize == 4 else torch.int16
    start = torch.where(x == 0, torch.zeros_like(x).copysign(towards), x)
    steps = torch.where((x == 0) | ((x < towards) == (x > 0)), 1, -1).to(whole)
    moved = torch.where(x == towards, towards, (start.view(whole) + steps).view(dtype))
    return torch.where(x.isnan() | towards.isnan(), torch.nan, moved)


@replaces("frexp.Tensor")
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of a number just below a power of two may be rounded up."""
    wide = widened(x)
    power = wide.abs().log2().floor()
    exponent = torch.where(wide.isfinite() & (wide != 0), power + (power.exp2() <= wide.abs()), 0)
    half = (exponent / 2).floor()
    return (wide * (-half).exp2() * (half - exponent).exp2()).to(x.dtype), exponent.int()


@replaces("gcd")
def _gcd(a: Tensor, b: Tensor) -> Tensor:
    """Euclid's algorithm takes fewer than 1.5 steps for each bit. Our kernels leave 0 of a division by 0."""
    for _ in range(12 * torch.result_type(a, b).itemsize):
        a, b = torch.where(b == 0, a, b), a.fmod(b)
    return a.abs()


replaces("lcm")(lambda a, b: (a // _gcd(a, b).clamp(min=1) * b).abs())
