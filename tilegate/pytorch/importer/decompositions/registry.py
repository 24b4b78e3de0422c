"""A decomposition takes an op's arguments and calls other ops. NotImplemented leaves the op as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Decomposition = Callable[..., Any]

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DECOMPOSITIONS: dict[Any, Decomposition] = {}


def overloads(names: str) -> list[Any]:
    """ATen's, by names such as "exp add.Tensor"."""
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in parts]


def replaces(names: str) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(overloads(names), decomposition))
        return decomposition

    return register


def is_fixed(size: Any, most: int) -> bool:
    return isinstance(size, int) and size <= most


def widened(x: Tensor) -> Tensor:
    """As torch does, 16-bit floats compute in f32."""
    return x.float() if x.dtype in FLOATS else x
