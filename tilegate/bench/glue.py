"""The two element-wise steps that make a peer's grouped GEMM into an MoE layer.

They are Triton kernels because torch's ops would pass over memory several times and slow the peer.
"""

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
    total = tl.zeros([block], tl.float32)
    for choice in tl.static_range(top_k):
        slot = tl.load(slots + token * top_k + choice).to(tl.int64)
        row = tl.load(rows + slot * width + columns, columns < width).to(tl.float32)
        total += tl.load(weights + token * top_k + choice) * row
    tl.store(y + token * width + columns, total, columns < width)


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
