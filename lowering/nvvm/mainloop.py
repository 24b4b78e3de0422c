"""Lowers a mainloop, which only waits for an item, multiplies and releases it, as one piece of PTX.

A warp stalls while it issues wgmmas, so only the last of a group hides what the loop does besides. By the
usual rules that takes 250 cycles, as long as a small tile's MMAs. Here the slot is counted and not divided
out, and an item is released once the next one's MMAs are under way.

N is part of wgmma's opcode. So over a `tile.PackedRing` a jump table picks among copies of the loop. Within
one statement they share their registers, and cost LLVM no time.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, name_of
from tilegate.dialect.targets import WGMMA
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.alignment import constant_of
from tilegate.dialect.tile.layout import ROWS, SmemLayout
from tilegate.dialect.tile.types import is_tile
from tilegate.dialect.tile.values import Value, as_value
from tilegate.lowering.gpu.backend import Registers
from tilegate.lowering.gpu.mma import pick
from tilegate.lowering.gpu.rings import slot_bytes
from tilegate.lowering.nvvm import channels, inline_ptx, wgmma
from tilegate.lowering.nvvm.descriptors import Descriptors
from tilegate.lowering.nvvm.inline_ptx import smem_address
from tilegate.lowering.nvvm.thread import NvidiaThread

_START = """{{
.reg .b32 slot, phase, left, full, empty, own, a, b, low;
.reg .b64 lhs, rhs;
.reg .pred is_full, wraps, goes_on, releases;
mov.b32 slot, {slot};
mov.b32 phase, {phase};
mov.b32 left, {count};
mad.lo.s32 full, slot, {barrier_bytes}, {fulls};
mov.b32 empty, {empties};
setp.ne.u32 releases, 0, 0;
setp.gt.s32 goes_on, left, 0;
@!goes_on bra.uni skipped;
widths: .branchtargets {labels};
brx.idx.uni {choice}, widths;
"""
_LOOP = """{label}: .pragma "nounroll";
mad.lo.s32 a, slot, {a_stride}, {a};
mad.lo.s32 b, slot, {b_stride}, {b};
{label}_waits: mbarrier.try_wait.parity.shared::cta.b64 is_full, [full], phase;
@!is_full bra {label}_waits;
wgmma.fence.sync.aligned;
{mmas}
wgmma.commit_group.sync.aligned;
mad.lo.s32 own, slot, {barrier_bytes}, {empties};
add.s32 slot, slot, 1;
setp.eq.u32 wraps, slot, {slots};
@wraps mov.b32 slot, 0;
@wraps xor.b32 phase, phase, 1;
mad.lo.s32 full, slot, {barrier_bytes}, {fulls};
add.s32 left, left, -1;
setp.gt.s32 goes_on, left, 0;
wgmma.wait_group.sync.aligned 1;
@releases mbarrier.arrive.shared::cta.b64 _, [empty];
mov.b32 empty, own;
setp.eq.u32 releases, {lane}, 0;
@goes_on bra.uni {label};
bra.uni done;
"""
_END = """done: wgmma.wait_group.sync.aligned 0;
@releases mbarrier.arrive.shared::cta.b64 _, [empty];
skipped:
}}"""
"""Were an empty loop to jump to the wait, ptxas would serialise the wgmmas of some kernels."""
_VIEWS = tile.Slot | tile.Slice | tile.Transpose


@dataclass(frozen=True)
class Mainloop:
    loop: ir.OpView
    channel: tile.Channel
    mma: tile.Mma

    @staticmethod
    def of(loop: ir.OpView, thread: NvidiaThread) -> "Mainloop | None":
        """If the loop is one, and counts the items of its channel."""
        ops = [op for op in body_of(loop).operations if not isinstance(op, _VIEWS)]
        if list(map(name_of, ops)) != ["tile.wait", "tile.mma", "tile.release", "scf.yield"]:
            return None
        (wait, mma, release, end), (item, *carried) = ops, body_of(loop).arguments
        if mma.instruction != WGMMA or is_tile(mma.lhs) or mma.is_async:
            return None
        channel, items = tile.channel_of(wait), {SmemView.of(factor).item for factor in (mma.lhs, mma.rhs)}
        is_mainloop = (
            constant_of(loop.operands[2]) == 1
            and items | {wait.item, release.item} == {item}
            and (carried, list(end.operands)) == ([mma.acc], [mma.result])
            and tile.channel_of(release) == channel
            and channel.slots > 1
            and channel.multicast_blocks == 1
            and not (channel.is_released_by_threads or release.needs_proxy_fence)
            and all(_turns_with(SmemView.of(factor), channel) for factor in (mma.lhs, mma.rhs))
            and wgmma.Group(mma, thread).columns == [0]
        )
        return Mainloop(loop, channel, mma) if is_mainloop else None

    def lower(self, thread: NvidiaThread) -> list[Registers]:
        start, stop, _, initial = self.loop.operands
        thread.lowered[body_of(self.loop).arguments[0]] = as_value(0).ir
        group = wgmma.Group(self.mma, thread)
        lhs, rhs = group.lhs_descriptors(), Descriptors(self.mma.rhs, thread)
        places = [(row + r, c) for row in group.rows for r, c in group.accumulator]
        is_cut = rhs.view.loses_rows and rhs.view.is_transposed
        widths, choice = self._widths(rhs.view, thread) if is_cut else ([group.width], as_value(0))

        inputs = self._channel_inputs(thread.scalar(start), thread)
        inputs |= {"count": thread.scalar(stop) - thread.scalar(start), "choice": choice}
        for name, factor in (("a", lhs), ("b", rhs)):
            stride = as_value(slot_bytes(factor.view, thread)) // SmemLayout.VECTOR_BYTES
            inputs |= {name: factor.first, f"{name}_stride": stride}
        names = {name: f"${number}" for number, name in enumerate(inputs, len(places))}
        names |= {"barrier_bytes": str(self.channel.BARRIER_BYTES)}

        text = _START.format(**names, labels=", ".join(f"n{width}" for width in widths))
        for width in widths:
            text += _LOOP.format(**names, label=f"n{width}", mmas="\n".join(_mmas(group, lhs, rhs, width)))
        sums = inline_ptx.emit(
            text + _END.format(**names),
            [value.ir for value in inputs.values()],
            updates=pick(thread.registers(initial), (0, 0), places),
        )
        return [dict(zip(places, sums, strict=True))]

    def _channel_inputs(self, item: Value, thread: NvidiaThread) -> dict[str, Value]:
        slots = channels.slots_of(self.channel, thread)
        fulls, empties = (
            Value(smem_address(channels.slot_barrier(self.channel, 0, thread, is_empty=is_empty)))
            for is_empty in (False, True)
        )
        return {
            "slots": as_value(slots.count),
            "slot": slots.slot(item),
            "phase": slots.lap(item) & 1,
            "fulls": fulls,
            "empties": empties,
            "lane": thread.lane,
        }

    @staticmethod
    def _widths(rhs: SmemView, thread: NvidiaThread) -> tuple[list[int], Value]:
        """Those that N can have, and which of them it has."""
        assert rhs.packing
        choices = rhs.packing.choices
        choice = (thread.scalar(rhs.packing.rows) - choices.start) // choices.step
        return [rows - rhs.origin[ROWS] for rows in choices], choice


def _turns_with(view: SmemView, channel: tile.Channel) -> bool:
    if view.packing:
        return tile.channel_of(view.packing) == channel
    return view.allocation.slots == channel.slots and not channel.packing


def _mmas(group: wgmma.Group, lhs: Descriptors, rhs: Descriptors, width: int) -> Iterator[str]:
    for k in group.steps:
        yield f"add.s32 low, b, {rhs.distance((k, 0))}; mov.b64 rhs, {{low, {rhs.high:#x}}};"
        for number, row in enumerate(group.rows):
            yield f"add.s32 low, a, {lhs.distance((row, k))}; mov.b64 lhs, {{low, {lhs.high:#x}}};"
            yield group.instruction(width, number * len(group.accumulator), "lhs, rhs", adds=True)
