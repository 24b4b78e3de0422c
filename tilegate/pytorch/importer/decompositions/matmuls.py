"""Products and attention as our operators, and short convolutions as shifted multiplications."""

from functools import reduce
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilegate.dialect.graph.attention import WIDEST_HEAD
from tilegate.frontend.dispatch import call
from tilegate.frontend.operators.attention import attention
from tilegate.pytorch.importer.decompositions.registry import FLOATS, is_fixed, replaces

aten = torch.ops.aten

_MAX_TAPS = 16
"""A convolution with at most so many is unrolled."""


@replaces("linear")
def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dtype not in FLOATS or w.ndim != 2 or (bias is not None and bias.shape != w.shape[:1]):
        return x @ w.t() if bias is None else x @ w.t() + bias
    operands = {"x": x.reshape(prod(x.shape[:-1]), x.shape[-1]), "w": w}
    y = call("Linear", operands, {"bias": bias}, {"x": "T K", "w": "N K", "bias": "N"})
    return y.reshape(*x.shape[:-1], w.shape[0])


@replaces("bmm")
def _bmm(a: Tensor, b: Tensor) -> Any:
    if is_fixed(a.shape[2], 1):
        return a * b if a.shape[2] else a.new_zeros(*a.shape[:2], b.shape[2])
    if a.dtype == torch.float64:
        return NotImplemented
    if a.dtype not in FLOATS:
        return (a[..., None] * b[:, None]).sum(2, dtype=a.dtype)
    if statically_known_true(b.stride(1) == 1):  # a transposed view, which `views` then cancels
        return call("BatchedMatmul", {"a": a, "b": b.mT}, {}, {"a": "B M K", "b": "B N K"})
    return call("BatchedMatmul", {"a": a, "b": b}, {}, {"a": "B M K", "b": "B K N"}, transposed=True)


@replaces("mm")
def _mm(a: Tensor, b: Tensor) -> Any:
    is_linear = a.dtype in FLOATS and statically_known_true(b.stride(0) == 1)
    return _linear(a, b.t()) if is_linear else torch.bmm(a[None], b[None])[0]


@replaces("addmm")
def _addmm(c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = torch.mm(a, b) if alpha == 1 else alpha * torch.mm(a, b)
    return product if beta == 0 else product + (c if beta == 1 else beta * c)


@replaces("addbmm")
def _addbmm(c: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _addmm(c, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha)


@replaces("bilinear")
def _bilinear(a: Tensor, b: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear((a[..., :, None] * b[..., None, :]).flatten(-2), w.flatten(1), bias)


@replaces("scaled_dot_product_attention")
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
    """What our kernel cannot take is two of our GEMMs."""
    mask = attn_mask
    is_padding = mask is None or (
        mask.dtype == torch.bool
        and all(is_fixed(size, 1) for size in mask.shape[-3:-1])
        and statically_known_true(mask.shape[-1] == k.shape[-2])
    )
    if (
        q.ndim == k.ndim == v.ndim == 4
        and q.dtype in FLOATS
        and is_padding
        and not dropout_p
        and all(is_fixed(size, WIDEST_HEAD) for size in (q.shape[3], v.shape[3]))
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


@replaces("convolution")
def _convolution(x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Any:
    """A short depthwise one along the tokens is a few shifted multiplications."""
    stride, padding, dilation, is_transposed, _, groups = options
    if (
        x.ndim != 3
        or x.dtype not in FLOATS
        or is_transposed
        or list(stride) != [1]
        or not groups == x.shape[1] == w.shape[0]
        or w.shape[2] > _MAX_TAPS
    ):
        if x.dtype not in (torch.bfloat16, torch.float16):
            return NotImplemented
        # IREE would round each partial sum to 16 bits.
        return aten.convolution(x.float(), w.float(), None if bias is None else bias.float(), *options).to(
            x.dtype
        )
    weights, taps, tokens = w[:, 0].t(), range(w.shape[2]), x.shape[2]
    length = tokens + 2 * padding[0] - taps[-1] * dilation[0]

    def shifted(by: int) -> Tensor:
        places = torch.arange(length, dtype=torch.int32, device=x.device) + by
        is_inside = (places >= 0) & (places < tokens)
        return torch.where(is_inside[:, None], x.mT.index_select(1, places.clamp(0, tokens - 1)).float(), 0.0)

    terms = [shifted(tap * dilation[0] - padding[0]) * weights[tap].float() for tap in taps]
    return reduce(torch.add, terms + ([] if bias is None else [bias.float()])).to(x.dtype).mT
