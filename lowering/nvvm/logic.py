"""Masks a word and flips some of its bits in one instruction, as decoding integers does for every pair."""

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.ops import name_of, producer
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.alignment import constant_of
from tilegate.lowering.gpu import elementwise as generic
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.thread import Thread
from tilegate.lowering.nvvm import inline_ptx

A, B, C = 0xF0, 0xCC, 0xAA
"""The truth tables of lop3's operands."""


def elementwise(op: ir.OpView, thread: Thread) -> ir.Value | Registers:
    """An instruction has room for one constant, and ptxas would rather use two than spend a register."""
    masked = producer(op.operands[0]) if name_of(op) == "arith.xori" and dtype_of(op.result) == i32 else None
    if masked is not None and name_of(masked) == "arith.andi":
        mask, flips = (_splat_constant(each.operands[1]) for each in (masked, op))
        if mask is not None and flips is not None:
            text = f"lop3.b32 $0, $1, {mask}, {flips}, {A & B ^ C};"
            words = thread.registers(masked.operands[0]).items()
            return {
                at: inline_ptx.emit(text, [word], outputs=[i32.mlir], is_pure=True)[0] for at, word in words
            }
    return generic.elementwise(op, thread)


def _splat_constant(value: ir.Value) -> int | None:
    op = producer(value)
    return constant_of(op.operands[0]) if op is not None and name_of(op) == "tensor.splat" else None
