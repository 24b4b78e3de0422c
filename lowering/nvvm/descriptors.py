"""The descriptors by which `wgmma` and `tcgen05` find an operand in shared memory."""

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import i32, i64
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.layout import Position
from tilegate.dialect.tile.values import Operand, Value, literal
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.rings import slot_bytes, slot_number
from tilegate.lowering.gpu.thread import Thread
from tilegate.lowering.nvvm import inline_ptx

BLACKWELL_VERSION = 1 << 14
"""In the high word of a descriptor, which is otherwise Hopper's."""
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}


class Descriptors:
    """Descriptors of an operand in shared memory, `first_row` rows down."""

    def __init__(self, operand: ir.Value, thread: Thread, first_row: Operand = 0) -> None:
        self.view = SmemView.of(operand)
        self.memory = self.view.allocation.layout
        own = self.memory.unswizzled(*self.view.stored((first_row, 0)))
        start = llvm.advance(thread.smem, self.view.allocation.offset, own)
        swizzle, version = self.memory.swizzle_bytes, BLACKWELL_VERSION if thread.target.tmem_columns else 0
        eight_rows = 8 * swizzle
        self.high = _SWIZZLE_CODES[swizzle] << 30 | version | eight_rows // 16
        moved = slot_number(self.view, thread) * (slot_bytes(self.view, thread) // self.memory.VECTOR_BYTES)
        self.first = _low_word(start, self.memory.panel_bytes, moved)

    def distance(self, corner: Position) -> int:
        """From the low word `first`."""
        return self.memory.unswizzled(*self.view.part(corner, (0, 0)).origin) // self.memory.VECTOR_BYTES

    def at(self, corner: Position) -> ir.Value:
        words = self.first + self.distance(corner), literal(self.high, i32, as_bits=True)
        return llvm.bitcast(llvm.vector([word.ir for word in words]), i64.mlir)


def _low_word(pointer: ir.Value, panel_bytes: int, moved: Operand) -> Value:
    """The low word of a descriptor. Adding to it moves the start, in units of 16 bytes.

    `moved` is added last, so that little else is left to do in each iteration of a loop around a ring.
    The sum is pinned, or every descriptor of a loop would be worked out ahead and kept in registers.
    """
    start = (llvm.address(pointer, i32) & 0x3FFFF) // 16 | panel_bytes // 16 << 16
    return Value(*inline_ptx.pin([(start + moved).ir]))
