"""Which slot of a ring an item uses, and where in shared memory that lies."""

from dataclasses import dataclass

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i32, i64
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.values import Operand, Value
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.thread import Thread


@dataclass(frozen=True, eq=False)
class Slots:
    count: Operand
    reciprocal: Value | None = None
    """2^31 over a count that is known only at run time, which no compiler would hoist out of a loop."""

    @staticmethod
    def of(count: int, packing: tile.PackedRing | None, thread: Thread) -> "Slots":
        return thread.lowered[packing.result] if packing else Slots(count)

    def lap(self, item: Value) -> Value:
        return (
            item // self.count if self.reciprocal is None else (item.to(i64) * self.reciprocal >> 31).to(i32)
        )

    def slot(self, item: Value) -> Value:
        return item % self.count if self.reciprocal is None else item - self.lap(item) * self.count


def slot_number(view: SmemView, thread: Thread) -> Operand:
    """Which of its allocation's matrices a view looks into."""
    allocation = view.allocation
    slots = Slots.of(allocation.slots, view.packing, thread)
    slot = 0 if view.item is None else slots.slot(thread.scalar(view.item))
    return thread.warpgroup * allocation.slots + slot if allocation.warpgroups > 1 else slot


def slot_bytes(view: SmemView, thread: Thread) -> Operand:
    layout = view.allocation.layout
    return thread.scalar(view.packing.rows) * layout.pitch if view.packing else layout.bytes


def slot_pointer(view: SmemView, thread: Thread) -> ir.Value:
    return llvm.advance(
        thread.smem, slot_number(view, thread) * slot_bytes(view, thread), view.allocation.offset
    )
