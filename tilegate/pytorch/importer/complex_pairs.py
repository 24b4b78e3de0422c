"""Complex numbers as pairs of reals, as far as rotary embeddings need them. Our kernels have no others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

aten = torch.ops.aten

_ON_EACH_PART = {
    *(aten.slice, aten.select, aten.unsqueeze, aten.squeeze, aten.view, aten.reshape, aten.expand),
    *(aten.transpose, aten.permute, aten.index, aten.alias, aten.detach, aten.clone, aten.contiguous),
}


class Pair(Tensor):
    parts: tuple[Tensor, Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, real: Tensor, imaginary: Tensor) -> Pair:
        layout = real.shape, real.stride(), 0
        self: Pair = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=real.dtype.to_complex(), device=real.device, storage_size=0
        )
        self.parts = real, imaginary
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"{op} got a tensor that was kept from compiling a model, and so has no values")

    def joined(self) -> Tensor:
        return torch.stack(self.parts, -1)


def concern(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    if op in (aten.polar.default, aten.view_as_complex.default):
        return True
    given = (*arguments, *keywords.values())
    return any(type(item) is Pair for value in given for item in (value if type(value) is list else [value]))


def apply(
    op: Any, arguments: Sequence[Any], keywords: dict[str, Any], record: Callable[[Tensor], Tensor]
) -> Any:
    """For any other op, `record` makes a complex tensor of a last axis of two, which is left to IREE."""
    first, *others = arguments
    kind = op.overloadpacket
    if op is aten.polar.default:
        return Pair(first * others[0].cos(), first * others[0].sin())
    if op is aten.view_as_complex.default:
        if first.shape[-1:] != (2,):
            raise RuntimeError(f"view_as_complex got {first}, whose last axis is not 2")
        return Pair(*first.unbind(-1))
    if op is aten.view_as_real.default:
        return first.joined()
    if op is aten.mul.Tensor and not any(map(_is_whole_complex, arguments)):
        (a, b), other = (first.parts, others[0]) if type(first) is Pair else (others[0].parts, first)
        if type(other) is not Pair:
            return Pair(a * other, b * other)
        c, d = other.parts
        return Pair(a * c - b * d, a * d + b * c)
    keeps_type = not any(isinstance(value, torch.dtype) for value in (*others, *keywords.values()))
    if type(first) is Pair and kind in _ON_EACH_PART and keeps_type:
        return Pair(*(op(part, *others, **keywords) for part in first.parts))
    if type(first) is Pair and op is aten.to.dtype_layout and keywords.get("dtype") in (None, first.dtype):
        return first  # a module has one device
    if op._schema.is_mutable:
        raise RuntimeError(f"{op} works in place on complex numbers")
    arguments, keywords = pytree.tree_map_only(
        Pair, lambda pair: record(pair.joined()), (arguments, keywords)
    )
    return op(*arguments, **keywords)


def _is_whole_complex(value: Any) -> bool:
    return isinstance(value, complex) or (
        isinstance(value, Tensor) and type(value) is not Pair and value.is_complex()
    )
