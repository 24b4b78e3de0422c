"""Sorts, searches and running results. As in torch, a NaN is larger than any number."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from tilegate.frontend.dispatch import call
from tilegate.frontend.operators.sparse_mla import top_k_indices
from tilegate.pytorch.importer.decompositions.registry import FLOATS, is_fixed, replaces, widened

_WIDEST_ROUTE = 1024
Pair = tuple[Tensor, Tensor]


def _rows(x: Tensor, dim: int) -> Tensor:
    return torch.atleast_1d(x).movedim(dim, -1)


def _like(x: Tensor, dim: int, rows: Tensor) -> Tensor:
    """The inverse of `_rows`."""
    return rows.movedim(-1, dim).contiguous() if x.ndim else rows.reshape(())


def _bits(length: Any) -> range:
    return range(length.bit_length() if isinstance(length, int) else 31)


def _is_below(a: Tensor, b: Tensor) -> Tensor:
    return (a < b) | (b.isnan() & ~a.isnan()) if a.is_floating_point() else a < b


@replaces("sort sort.stable")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    """Each element counts those that precede it, and so finds its place."""
    if x.dtype == torch.float64:
        return NotImplemented
    rows = _rows(x, dim)
    places = torch.arange(rows.shape[-1], dtype=torch.int32, device=x.device)
    own, other = rows[..., :, None], rows[..., None, :]
    own, other = (other, own) if descending else (own, other)
    precedes = torch.where(places < places[:, None], ~_is_below(own, other), _is_below(other, own))
    ranks = precedes.sum(-1).clamp(0, last := rows.shape[-1] - 1)
    order = torch.zeros_like(ranks).scatter(-1, ranks, places.long().expand_as(ranks))
    return _like(x, dim, rows.gather(-1, order.clamp(0, last))), _like(x, dim, order)


def _best(scores: Tensor, k: int, nan_first: bool = False) -> Tensor:
    options = {"method": "renormalize", "groups": 1, "top_groups": 1, "scale": 1.0, "nan_first": nan_first}
    return call("Route", {"logits": scores}, {}, {"logits": "T"}, top_k=k, **options)[0].long()


@replaces("topk")
def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if x.dtype not in FLOATS or not is_fixed(k, _WIDEST_ROUTE) or not k or not x.ndim:
        return tuple(part.narrow(dim, 0, k) if x.ndim else part for part in x.sort(dim, largest))
    moved = x.movedim(dim, -1)
    scores = moved.reshape(prod(moved.shape[:-1]), moved.shape[-1])
    is_narrow = is_fixed(scores.shape[1], _WIDEST_ROUTE)
    if not (largest and is_narrow):
        scores = torch.where(scores.isnan(), inf, scores.float().clamp(max=torch.finfo(torch.float32).max))
        scores = scores if largest else -scores
    if is_narrow:
        ids = _best(scores, k, nan_first=largest)
    else:
        torch._check(scores.shape[1] >= k)
        chosen = top_k_indices(scores, k).long().clamp(0, scores.shape[1] - 1)
        ids = chosen.gather(1, _best(scores.gather(1, chosen), k))
    ids = ids.reshape(*moved.shape[:-1], k).movedim(-1, dim)
    return x.gather(dim, ids), ids


def _ranked(x: Tensor, dim: int, keepdim: bool, rank_in: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """The value and the place of one element of each row."""
    rows = _rows(x, dim)
    chosen = (_like(x, dim, part.gather(-1, rank_in(rows)[..., None])) for part in rows.sort())
    return tuple(part if keepdim else part.squeeze(dim) for part in chosen)


@replaces("kthvalue")
def _kth_value(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    torch._check(1 <= k <= _rows(x, dim).shape[-1], lambda: f"k is {k}, and so out of range")
    return _ranked(x, dim, keepdim, lambda rows: rows.new_full(rows.shape[:-1], k - 1, dtype=torch.int64))


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    def middle(rows: Tensor) -> Tensor:
        numbers = (~rows.isnan()).sum(-1)
        lower = ((numbers - 1) // 2).clamp(min=0)
        return lower if skips_nan else torch.where(numbers < rows.shape[-1], numbers, lower)

    return _ranked(x.flatten(), 0, False, middle)[0] if dim is None else _ranked(x, dim, keepdim, middle)


replaces("median median.dim")(partial(_median, False))
replaces("nanmedian nanmedian.dim")(partial(_median, True))


@replaces("mode")
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    def last_of_commonest(rows: Tensor) -> Tensor:
        ordered = rows.sort().values
        counts = (ordered[..., :, None] == ordered[..., None, :]).sum(-1).clamp(min=1)
        return counts.argmax(-1) + counts.amax(-1) - 1

    return _ranked(x, dim, keepdim, last_of_commonest)


@replaces("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    ordered: Tensor,
    x: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    """A binary search, over as many bits as the length can have."""
    ordered, length = ordered if sorter is None else ordered.gather(-1, sorter), ordered.shape[-1]
    found = ordered.new_zeros(getattr(x, "shape", ()), dtype=torch.int64)
    for bit in reversed(_bits(length)):
        further = found + (1 << bit)
        place = (further - 1).clamp(0, length - 1)
        last = ordered.take(place) if ordered.ndim == 1 else ordered.gather(-1, place)
        is_before = ~(last > x if right or side == "right" else last >= x)
        found = torch.where(is_before & (further <= length), further, found)
    return found.int() if out_int32 else found


replaces("bucketize.Tensor bucketize.Scalar")(
    lambda x, ordered, **options: _searchsorted(ordered, x, **options)
)


def _running(combine: Callable[..., Sequence[Tensor]], *rows: Tensor) -> Sequence[Tensor]:
    """Hillis and Steele's scan. `combine` takes the earlier elements of `rows`, and then the later."""
    length, parts = rows[0].shape[-1], list(rows)
    places = torch.arange(length, device=rows[0].device)
    for bit in _bits(max(length - 1, 0) if isinstance(length, int) else length):
        earlier = [part.index_select(-1, (places - (1 << bit)).clamp(0, length - 1)) for part in parts]
        pairs = zip(combine(*earlier, *parts), parts, strict=True)
        parts = [torch.where(places >= 1 << bit, new, old) for new, old in pairs]
    return parts


@replaces("cumprod")
def _cumprod(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    return _like(x, dim, *_running(lambda a, b: [a * b], _rows(widened(x.to(dtype)), dim))).to(dtype)


@replaces("logcumsumexp")
def _logcumsumexp(x: Tensor, dim: int) -> Tensor:
    return _like(x, dim, *_running(lambda a, b: [a.logaddexp(b)], _rows(widened(x), dim))).to(x.dtype)


def _running_extreme(wins: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> tuple[Tensor, ...]:
    def combine(early: Tensor, early_place: Tensor, late: Tensor, late_place: Tensor) -> Pair:
        is_late = late.isnan() | wins(late, early)
        return torch.where(is_late, late, early), torch.where(is_late, late_place, early_place)

    rows = _rows(x, dim)
    places = torch.arange(rows.shape[-1], device=x.device).expand(rows.shape)
    return tuple(_like(x, dim, part) for part in _running(combine, rows, places))


replaces("cummax")(partial(_running_extreme, torch.ge))
replaces("cummin")(partial(_running_extreme, torch.le))
