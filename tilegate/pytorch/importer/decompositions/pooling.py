"""Windows over images. Pooling goes one axis after another, each as a lookup and a reduction."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegate.pytorch.importer.decompositions.registry import replaces, widened


class Windows(NamedTuple):
    """Along one axis. The first two are [windows, taps]."""

    places: Tensor
    is_inside: Tensor
    counts: Tensor
    """What each window's sum is divided by."""

    def of(self, x: Tensor, axis: int, outside: float) -> Tensor:
        """With the taps as the axis after `axis`, which counts from the end."""
        taken = x.index_select(axis, self.places.clamp(0, x.shape[axis] - 1).flatten())
        return torch.where(_before(self.is_inside, axis), taken.unflatten(axis, self.places.shape), outside)


def _before(x: Tensor, axis: int) -> Tensor:
    return x.reshape(*x.shape, *[1] * (-1 - axis))


def _sliding(
    rank: int, x: Tensor, *options: Sequence[int], ceil_mode: bool, counts_padding: bool = True
) -> Iterator[Windows]:
    """The options are the size, the stride, the padding and the dilation."""
    each = (list(option or options[0]) for option in options)
    for length, size, stride, padding, dilation in zip(
        x.shape[-rank:], *(option * (rank // len(option)) for option in each), strict=True
    ):
        count = (length + 2 * padding - dilation * (size - 1) - 1 + (stride - 1) * ceil_mode) // stride + 1
        if ceil_mode and (count - 1) * stride >= length + padding:
            count -= 1
        torch._check(
            count > 0 and 2 * padding <= size, lambda: "the window does not fit the array or its padding"
        )
        starts, taps = (torch.arange(n, dtype=torch.int32, device=x.device) for n in (count, size))
        places = starts[:, None] * stride - padding + taps * dilation
        is_inside = (places >= 0) & (places < length)
        yield Windows(places, is_inside, (places < length + padding if counts_padding else is_inside).sum(1))


def _adaptive(x: Tensor, counts: Sequence[int]) -> Iterator[Windows]:
    for length, count in zip(x.shape[-len(counts) :], counts, strict=True):
        widest = (length + 2 * count - 2) // max(count, 1)
        numbers, taps = (torch.arange(n, device=x.device) for n in (count, widest))
        starts, stops = numbers * length // count, ((numbers + 1) * length + count - 1) // count
        places = starts[:, None] + taps
        yield Windows(places, places < stops[:, None], stops - starts)


def _means(x: Tensor, axes: Sequence[Windows], divisor: int | None = None) -> Tensor:
    sums, counts = widened(x), torch.ones((), dtype=torch.int64, device=x.device)
    for axis, windows in zip(range(-len(axes), 0), axes, strict=True):
        sums, counts = windows.of(sums, axis, 0).sum(axis), counts * _before(windows.counts, axis)
    rounding = None if x.is_floating_point() else "trunc"
    return sums.div(divisor or counts, rounding_mode=rounding).to(x.dtype)


def _maxima(x: Tensor, axes: Sequence[Windows]) -> tuple[Tensor, Tensor]:
    """And their places in the flattened image. The last axis goes first, so the first of equals counts."""
    least = -inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    image = x.shape[-len(axes) :]
    most, places = x, torch.arange(image.numel(), device=x.device).view(image).expand(x.shape)
    for axis, windows in zip(range(-1, -1 - len(axes), -1), reversed(axes), strict=True):
        values, candidates = windows.of(most, axis, least), windows.of(places, axis, 2**62)
        most = values.amax(axis, keepdim=True)
        last_nan = torch.where(values.isnan(), candidates, -1).amax(axis)
        first = torch.where(values == most, candidates, 2**62).amin(axis)
        most, places = most.squeeze(axis), torch.where(last_nan < 0, first, last_nan)
    return most, places


def _average_pool(
    rank: int,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    axes = _sliding(
        rank, x, size, stride, padding, [1], ceil_mode=ceil_mode, counts_padding=count_include_pad
    )
    return _means(x, list(axes), divisor_override)


def _max_pool(
    rank: int,
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    return _maxima(x, list(_sliding(rank, x, size, stride, padding, dilation, ceil_mode=ceil_mode)))


for _rank in (2, 3):
    replaces(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    replaces(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    replaces(f"_adaptive_avg_pool{_rank}d")(lambda x, counts: _means(x, list(_adaptive(x, counts))))
    replaces(f"adaptive_max_pool{_rank}d")(lambda x, counts: _maxima(x, list(_adaptive(x, counts))))


@replaces("upsample_bicubic2d.vec")
def _bicubic(x: Tensor, *options: Any) -> Tensor:
    """For bytes, torch's decomposition rounds otherwise than its kernel, so ours does not until the end."""
    if x.dtype == torch.uint8:
        return _bicubic(x.float(), *options).round().clamp(0, 255).byte()
    return torch.ops.aten.upsample_bicubic2d.vec.decompose(x, *options)
