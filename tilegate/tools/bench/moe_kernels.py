"""The element-wise steps that make a peer's grouped GEMM into an MoE layer.

They are Triton kernels because torch's ops would pass over memory several times and slow the peer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 1024


@triton.jit
def _swiglu(gate_up: tl.tensor, hidden: tl.tensor, width: tl.constexpr, block: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gate = tl.load(gate_up + row * 2 * width + columns, columns < width).to(tl.float32)
    up = tl.load(gate_up + (row * 2 + 1) * width + columns, columns < width).to(tl.float32)
    tl.store(hidden + row * width + columns, gate * tl.sigmoid(gate) * up, columns < width)


@triton.jit
def _combine(
    rows: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    top_k: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    acc = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        slot = tl.load(slots + token * top_k + choice).to(tl.int64)
        row = tl.load(rows + slot * width + columns, columns < width).to(tl.float32)
        acc += tl.load(weights + token * top_k + choice) * row
    tl.store(y + token * width + columns, acc, columns < width)


@triton.jit
def _quantize(
    source: tl.tensor, index: tl.tensor, values: tl.tensor, scales: tl.tensor, width: tl.constexpr
) -> None:
    row, blocks = tl.program_id(0).to(tl.int64), tl.program_id(1) * 8 + tl.arange(0, 8)
    columns = blocks[:, None] * 128 + tl.arange(0, 128)[None, :]
    if index is None:
        gate = tl.load(source + row * 2 * width + columns, columns < width).to(tl.float32)
        up = tl.load(source + (row * 2 + 1) * width + columns, columns < width).to(tl.float32)
        numbers = gate * tl.sigmoid(gate) * up
    else:
        numbers = tl.load(source + tl.load(index + row) * width + columns, columns < width).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(numbers), 1) / 448, 1e-30)
    tl.store(values + row * width + columns, numbers * (1 / scale)[:, None], columns < width)
    tl.store(scales + blocks * tl.num_programs(0) + row, scale, blocks * 128 < width)


def quantize(source: Tensor, index: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The rows at `index`, or else the SwiGLU of all rows, in FP8. Scales lie as DeepGEMM reads them."""
    rows, width = (len(source), source.shape[1] // 2) if index is None else (len(index), source.shape[1])
    values = source.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = source.new_empty(triton.cdiv(width, 128), rows, dtype=torch.float32)
    _quantize[rows, triton.cdiv(width, _COLUMNS)](source, index, values, scales, width)
    return values, scales.T


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    hidden = gate_up.new_empty(rows, width)
    _swiglu[rows, triton.cdiv(width, _COLUMNS)](gate_up, hidden, width, _COLUMNS)
    return hidden


def combine(rows: Tensor, slot_of_pair: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), width = weights.shape, rows.shape[1]
    y = rows.new_empty(tokens, width)
    _combine[tokens, triton.cdiv(width, _COLUMNS)](rows, slot_of_pair, weights, y, top_k, width, _COLUMNS)
    return y
