"""Rarer gathers, scatters and views, in terms of the common ones."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilegate.pytorch.importer.decompositions.registry import replaces, widened

replaces("take")(lambda x, indices: x.flatten()[indices.flatten()].view(indices.shape))
replaces("view_copy")(lambda x, shape: x.reshape(shape).clone())


@replaces("put")
def _put(x: Tensor, indices: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put([indices.flatten()], source.flatten(), accumulate).view(x.shape)


@replaces("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.flatten()[places].view(x.shape), x) if source.numel() else x.clone()


@replaces("nonzero_static")
def _nonzero(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    counts = (x != 0).flatten().cumsum(0)
    places = torch.searchsorted(counts, torch.arange(size, device=x.device), right=True)
    steps = [prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
    axes = [places // step % extent for step, extent in zip(steps, x.shape, strict=True)]
    found = torch.stack(axes, 1) if axes else places.new_zeros(size, 0)
    return torch.where(places[:, None] < x.numel(), found, fill_value)


def _triangle(is_lower: bool, rows: int, columns: int, offset: int = 0, **options: Any) -> Tensor:
    before = sum(min(max(row + offset + is_lower, 0), columns) for row in range(rows))
    whole = torch.ones(rows, columns, dtype=torch.bool, device=options.get("device"))
    part, size = (whole.tril(offset), before) if is_lower else (whole.triu(offset), rows * columns - before)
    return _nonzero(part, size=size).T.contiguous().to(options.get("dtype") or torch.int64)


replaces("tril_indices")(partial(_triangle, True))
replaces("triu_indices")(partial(_triangle, False))


@replaces("histc")
def _histogram(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = widened(x).flatten()
    low, high = (
        values.aminmax() if min == max and x.numel() else (values.new_full((), end) for end in (min, max))
    )
    low, high = low - (low == high).int(), high + (low == high).int()
    places = ((values - low) * bins / (high - low)).long().clamp(max=bins - 1)
    is_counted = (places == torch.arange(bins, device=x.device)[:, None]) & (values >= low) & (values <= high)
    return is_counted.sum(1).to(x.dtype)


@replaces("index_reduce")
def _index_reduce(
    x: Tensor, dim: int, indices: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    along = indices.long().view([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])
    return x.scatter_reduce(dim, along.expand(source.shape), source, reduce, include_self=include_self)


@replaces("embedding_renorm")
def _renormalised(table: Tensor, ids: Tensor, max_norm: float, norm_type: float) -> Tensor:
    norms = torch.linalg.vector_norm(widened(table), norm_type, 1, keepdim=True)
    is_used = torch.zeros_like(norms, dtype=torch.bool).index_fill(0, ids.flatten().long(), True)
    return torch.where(is_used & (norms > max_norm), table * (max_norm / (norms + 1e-7)), table).to(
        table.dtype
    )


@replaces("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    """What belongs to no bag goes to a spare one. The other results serve only gradients."""
    count, places = offsets.shape[0] - include_last_offset, torch.arange(ids.shape[0], device=ids.device)
    bags = torch.where(ids == padding_idx, count, torch.searchsorted(offsets.long(), places, right=True) - 1)
    rows = widened(table[ids]) if weights is None else widened(table[ids]) * weights[:, None]
    empty = rows.new_zeros(count + 1, table.shape[1])
    reduced = _index_reduce(empty, 0, bags, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return reduced[:count].to(table.dtype), bags, torch.zeros_like(offsets), torch.zeros_like(offsets)


@replaces("squeeze.dims")
def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    gone = {dim % max(x.ndim, 1) for dim in dims}
    return x.reshape(
        [size for axis, size in enumerate(x.shape) if not (axis in gone and statically_known_true(size == 1))]
    )


@replaces("split_with_sizes")
def _split(x: Tensor, lengths: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = accumulate(lengths, initial=0)
    return [x.narrow(dim, start, length) for start, length in zip(starts, lengths, strict=False)]
