"""Masks a word and flips some of its bits, or takes them from another word, in one instruction."""

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.ops import name_of, producer
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.alignment import constant_of
from tilegate.dialect.tile.types import is_tile
from tilegate.lowering.gpu import elementwise as generic
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.thread import Thread
from tilegate.lowering.nvvm import inline_ptx

A, B, C = 0xF0, 0xCC, 0xAA
"""The truth tables of lop3's operands."""


def elementwise(op: ir.OpView, thread: Thread) -> ir.Value | Registers:
    """An instruction has room for one constant, and ptxas would rather use two than spend a register."""
    is_flip = name_of(op) == "arith.xori" and is_tile(op.result) and dtype_of(op.result) == i32
    masked = _made_by("arith.andi", op.operands[0]) if is_flip else None
    if masked is None or (mask := _splat_constant(masked.operands[1])) is None:
        return generic.elementwise(op, thread)
    first, flips, table = masked.operands[0], op.operands[1], A & B ^ C
    if (differences := _made_by("arith.xori", first)) is not None and differences.operands[1] == flips:
        first, table = differences.operands[0], (A ^ C) & B ^ C
    text, last = f"lop3.b32 $0, $1, {mask}, $2, {table};", thread.registers(flips)
    return {
        at: inline_ptx.emit(text, [word, last[at]], outputs=[i32.mlir], is_pure=True)[0]
        for at, word in thread.registers(first).items()
    }


def _made_by(name: str, value: ir.Value) -> ir.OpView | None:
    op = producer(value)
    return op if op is not None and name_of(op) == name else None


def _splat_constant(value: ir.Value) -> int | None:
    splat = _made_by("tensor.splat", value)
    return None if splat is None else constant_of(splat.operands[0])
