"""Generated kernels: on large arrays beside a plain copy, and on one row, where only latency counts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import tilegate as tg
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peers, spread

Function = Callable[..., Sequence[Tensor]]
ROWS = "T"
REPEATS = 100
"""Of a call on one row, which is too short to time alone."""


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_and_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Sequence[Tensor]:
    return (total := x + residual), _norm(total, weight)


def swiglu(gate: Tensor, up: Tensor) -> Sequence[Tensor]:
    return [functional.silu(gate) * up]


def norm_and_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, weight: Tensor) -> Sequence[Tensor]:
    normed = (_norm(heads, weight) for heads in (q, k))
    return [x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in normed]


def softmax(x: Tensor) -> Sequence[Tensor]:
    return [x.softmax(-1)]


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Sequence[Tensor]:
    return [functional.layer_norm(x, weight.shape, weight, bias)]


def gelu(x: Tensor, bias: Tensor) -> Sequence[Tensor]:
    return [functional.gelu(x + bias)]


def largest_logit(logits: Tensor) -> Sequence[Tensor]:
    return [logits.argmax(-1)]


class _Model(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arrays: Tensor) -> Sequence[Tensor]:
        return self.function(*arrays)


@dataclass(frozen=True)
class Fused(Case):
    """tilegate compiles for any number of rows, and Inductor for the one that it gets."""

    operator = "fused"
    narrow_limit = 6e-3
    function: Function
    shapes: Sequence[tuple[int | str, ...]]
    rows: int

    @property
    def peer_group(self) -> str:
        return "fused row" if self.rows == 1 else "fused"

    def _draw(self) -> Arguments:
        shapes = ([self.rows if size == ROWS else int(size) for size in shape] for shape in self.shapes)
        return {"function": self.function, "arrays": [self._normal(*shape) for shape in shapes]}

    def ours(self, arguments: Arguments) -> Call:
        specs, arrays = [tg.Spec(shape, self.dtype) for shape in self.shapes], arguments["arrays"]
        module = tg.compile(_Model(self.function), *specs, target=None if arrays[0].is_cuda else "cpu")
        return _repeated(module, arrays)

    def expected(self, arguments: Arguments) -> list[Expected]:
        rows, pairs = spread(self.rows), zip(arguments["arrays"], self.shapes, strict=True)
        results = self.function(*((x[rows] if ROWS in shape else x).double() for x, shape in pairs))
        return [Expected(rows, y.cpu().double().numpy()) for y in results]

    def work(self, arguments: Arguments) -> tuple[float, str]:
        return (1e-6 * REPEATS, "calls/us") if self.rows == 1 else (1e-9 * _bytes(**arguments), "GB/s")


def _bytes(function: Function, arrays: Sequence[Tensor]) -> int:
    return sum(x.nbytes for x in (*arrays, *function(*(x.to("meta") for x in arrays))))


def _repeated(function: Callable[..., Any], arrays: Sequence[Tensor]) -> Call:
    return lambda: [function(*arrays) for _ in range(REPEATS if len(arrays[0]) == 1 else 1)][-1]


def inductor(function: Function, arrays: Sequence[Tensor]) -> Call:
    return _repeated(torch.compile(function, dynamic=False, fullgraph=True), arrays)


def plain_copy(function: Function, arrays: Sequence[Tensor]) -> Call:
    """It moves as many bytes, by a kernel: the driver's own copy is far slower at some sizes."""
    source, target = arrays[0].new_zeros((2, _bytes(function, arrays) // 512, 64), dtype=torch.int32)

    def copy() -> None:
        torch.bitwise_not(source, out=target)

    return copy


_HEADS = [(ROWS, 32, 128), (ROWS, 4, 128), (ROWS, 1, 128), (ROWS, 1, 128), (128,)]
_LARGE: dict[str, tuple[Function, Sequence[tuple[int | str, ...]], int]] = {
    "F1": (add_and_norm, [(ROWS, 4096), (ROWS, 4096), (4096,)], 16384),
    "F2": (swiglu, [(ROWS, 14336)] * 2, 8192),
    "F3": (norm_and_rotate, _HEADS, 32768),
    "F4": (softmax, [(ROWS, 4096)], 32768),
    "F5": (layer_norm, [(ROWS, 768), (768,), (768,)], 131072),
    "F6": (gelu, [(ROWS, 3072), (3072,)], 32768),
    "F7": (largest_logit, [(ROWS, 151936)], 1024),
}
GPU_CASES: dict[str, Case] = {
    f"{name}-{rows}": Fused(function, shapes, rows)
    for name, (function, shapes, most) in _LARGE.items()
    for rows in (most, 1)
}
GPU_PEERS: Peers = {
    "fused": {"Inductor": inductor, "plain copy": plain_copy},
    "fused row": {"Inductor": inductor},
}
