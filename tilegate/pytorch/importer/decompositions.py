"""What becomes of ATen's ops: torch's core set, except where IREE is slow, wrong or has no rule.

A rule that returns NotImplemented leaves the op as it is.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilegate.dialect.graph.attention import WIDEST_HEAD
from tilegate.frontend.dispatch import call
from tilegate.frontend.operators.attention import attention
from tilegate.frontend.operators.moe import route
from tilegate.frontend.operators.sparse_mla import top_k_indices
from tilegate.pytorch.importer import safeguards

aten = torch.ops.aten
Rule = Callable[..., Any]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_WIDEST_ROUTE = 1024
_MAX_TAPS = 16
"""A convolution with at most so many is unrolled."""
_RULES: dict[Any, Rule] = {}


def table() -> Any:
    rules = dict(torch._decomp._core_aten_decompositions_post_autograd())
    del rules[aten.select_scatter.default]  # which would write all of the array
    return rules | safeguards.RULES | _RULES


def _replaces(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _is_fixed(size: Any, most: int) -> bool:
    return isinstance(size, int) and size <= most


# Matmuls


@_replaces(aten.linear.default)
def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype not in _FLOATS or w.ndim != 2 or (bias is not None and bias.shape != w.shape[:1]):
        return x @ w.t() if bias is None else x @ w.t() + bias
    operands = {"x": x.reshape(prod(x.shape[:-1]), x.shape[-1]), "w": w}
    y = call("Linear", operands, {"bias": bias}, {"x": "T K", "w": "N K", "bias": "N"})
    return y.reshape(*x.shape[:-1], w.shape[0])


@_replaces(aten.bmm.default)
def _bmm(a: Tensor, b: Tensor) -> Any:
    if _is_fixed(a.shape[2], 1):
        return a * b if a.shape[2] else a.new_zeros(*a.shape[:2], b.shape[2])
    if a.dtype not in _FLOATS:
        return NotImplemented
    if statically_known_true(b.stride(1) == 1):  # a transposed view, which `views` then cancels
        return call("BatchedMatmul", {"a": a, "b": b.mT}, {}, {"a": "B M K", "b": "B N K"})
    return call("BatchedMatmul", {"a": a, "b": b}, {}, {"a": "B M K", "b": "B K N"}, transposed=True)


@_replaces(aten.mm.default)
def _mm(a: Tensor, b: Tensor) -> Any:
    if a.dtype not in _FLOATS:
        return NotImplemented
    return _linear(a, b.t()) if statically_known_true(b.stride(0) == 1) else torch.bmm(a[None], b[None])[0]


@_replaces(aten.addmm.default)
def _addmm(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = torch.mm(a, b) if alpha == 1 else alpha * torch.mm(a, b)
    return product if beta == 0 else product + (c if beta == 1 else beta * c)


@_replaces(aten.scaled_dot_product_attention.default)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """IREE's own is slow, and wrong for wide heads. What our kernel cannot take is two of our GEMMs."""
    mask = attn_mask
    is_padding = mask is None or (
        mask.dtype == torch.bool
        and all(_is_fixed(size, 1) for size in mask.shape[-3:-1])
        and statically_known_true(mask.shape[-1] == k.shape[-2])
    )
    if (
        q.ndim == k.ndim == v.ndim == 4
        and q.dtype in _FLOATS
        and is_padding
        and not dropout_p
        and all(_is_fixed(size, WIDEST_HEAD) for size in (q.shape[3], v.shape[3]))
        and all(
            isinstance(x.shape[1], int) and statically_known_true(x.shape[0] == q.shape[0]) for x in (q, k, v)
        )
        and k.shape[1] == v.shape[1] <= q.shape[1]
        # Where their lengths differ, torch aligns the queries with the first keys, and we with the last.
        and (not is_causal or statically_known_true(q.shape[2] == k.shape[2]))
    ):
        keys = None if mask is None else mask.expand(q.shape[0], 1, 1, k.shape[2])[:, 0, 0]
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return attention(q, k, v, keys, scale=scale, causal=is_causal).transpose(1, 2)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(q.dtype)
    return aten._scaled_dot_product_attention_math(
        q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


@_replaces(aten.convolution.default)
def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """A short depthwise one along the tokens is a few shifted multiplications."""
    stride, padding, dilation, is_transposed, _, groups = options
    if (
        x.ndim != 3
        or is_transposed
        or list(stride) != [1]
        or not groups == x.shape[1] == w.shape[0]
        or w.shape[2] > _MAX_TAPS
    ):
        return safeguards.in_f32(aten.convolution.default, x, w, bias, *options)
    weights, taps, tokens = w[:, 0].t(), range(w.shape[2]), x.shape[2]
    length = tokens + 2 * padding[0] - taps[-1] * dilation[0]

    def shifted(by: int) -> Tensor:
        places = torch.arange(length, device=x.device) + by
        is_inside = (places >= 0) & (places < tokens)
        return torch.where(is_inside[:, None], x.mT.index_select(1, places.clamp(0, tokens - 1)).float(), 0.0)

    terms = [shifted(tap * dilation[0] - padding[0]) * weights[tap].float() for tap in taps]
    return reduce(torch.add, terms + ([] if bias is None else [bias.float()])).to(x.dtype).mT


# Choosing and searching


@_replaces(aten.topk.default)
def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """IREE would sort whole rows, one thread each."""
    if x.dtype not in _FLOATS or not _is_fixed(k, _WIDEST_ROUTE) or not k or not x.ndim:
        return tuple(part.narrow(dim, 0, k) for part in torch.sort(x, dim=dim, descending=largest))
    moved = x.movedim(dim, -1)
    scores = moved.reshape(prod(moved.shape[:-1]), moved.shape[-1])
    scores = scores if largest else -scores
    if _is_fixed(scores.shape[1], _WIDEST_ROUTE):
        ids = route(scores, k)[0].long()
    else:
        torch._check(scores.shape[1] >= k)
        chosen = top_k_indices(scores, k).long()
        ids = chosen.gather(1, route(scores.gather(1, chosen), k)[0].long())
    ids = ids.reshape(*moved.shape[:-1], k).movedim(-1, dim)
    return x.gather(dim, ids), ids


@_replaces(aten.sort.default, aten.sort.stable)
def _sort(x: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """IREE would take bytes for signed."""
    if x.dtype != torch.uint8:
        return NotImplemented
    values, places = x.short().sort(*arguments, **keywords)
    return values.byte(), places


@_replaces(aten.cummax.default)
def _cummax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    rows, places = x.movedim(dim, -1), torch.arange(x.shape[dim], device=x.device)
    is_seen = places <= places[:, None]
    most = torch.where(is_seen, rows[..., None, :], rows[..., :, None]).amax(-1)
    where = torch.where(is_seen & (rows[..., None, :] == most[..., None]), places, 0).amax(-1)
    return most.movedim(-1, dim), where.movedim(-1, dim)


@_replaces(aten.searchsorted.Tensor)
def _searchsorted(
    ordered: Tensor,
    x: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Tensor:
    """A binary search, over as many bits as the length can have."""
    ordered, length = ordered if sorter is None else ordered.gather(-1, sorter), ordered.shape[-1]
    found = torch.zeros_like(x, dtype=torch.int64)
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else 31)):
        further = found + (1 << bit)
        place = further.clamp(max=length) - 1
        last = ordered[place] if ordered.ndim == 1 else ordered.gather(-1, place)
        is_before = last <= x if right or side == "right" else last < x
        found = torch.where(is_before & (further <= length), further, found)
    return found.int() if out_int32 else found


# Views


@_replaces(aten.squeeze.dims)
def _squeeze(x: Tensor, dims: Sequence[int]) -> Tensor:
    gone = {dim % max(x.ndim, 1) for dim in dims}
    return x.reshape(
        [size for axis, size in enumerate(x.shape) if not (axis in gone and statically_known_true(size == 1))]
    )


@_replaces(aten.split_with_sizes.default)
def _split(x: Tensor, lengths: Sequence[int], dim: int = 0) -> list[Tensor]:
    starts = accumulate(lengths, initial=0)
    return [x.narrow(dim, start, length) for start, length in zip(starts, lengths, strict=False)]
