"""Lowers loads. LLVM cannot give NVIDIA's a cache operator, so those that need one are inline PTX."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import DType, i32
from tilegate.lowering.gpu import llvm, load_store
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.nvvm import inline_ptx, ldmatrix
from tilegate.lowering.nvvm.thread import NvidiaThread

VECTOR_WORDS = 4


def load(op: tile.Load, thread: NvidiaThread) -> Registers:
    return load_store.load(op, thread, ldmatrix.load_smem, _streamed if op.is_last_use else llvm.load)


def _streamed(pointer: ir.Value, count: int, dtype: DType) -> ir.Value:
    """Rows too odd for whole vectors go without the hint."""
    if count * dtype.bytes != VECTOR_WORDS * i32.bytes:
        return llvm.load(pointer, count, dtype)
    instruction = f"ld.global.cs.v4.b32 {inline_ptx.group(0, VECTOR_WORDS)}, [${VECTOR_WORDS}];"
    words = inline_ptx.emit(instruction, [pointer], outputs=[i32.mlir] * VECTOR_WORDS)
    return llvm.bitcast(llvm.vector(words), llvm.vector_type(count, dtype))
