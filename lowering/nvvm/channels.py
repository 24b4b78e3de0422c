"""Lowers channels. Each is two rings of mbarriers: the producer signals "full", the consumer "empty"."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i64
from tilegate.dialect.tile.control import when
from tilegate.dialect.tile.values import Operand, Value, minimum
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.rings import Slots, slot_bytes
from tilegate.lowering.gpu.thread import provided
from tilegate.lowering.nvvm import mbarrier, sync, tcgen05
from tilegate.lowering.nvvm.thread import NvidiaThread


def initialize(op: tile.Channel, thread: NvidiaThread) -> None:
    with when(thread.number == 0):  # the last warps are busy with tensor maps
        for is_empty, arrivals in ((False, op.full_arrivals), (True, op.empty_arrivals)):
            for slot in range(op.slots if arrivals else 0):
                mbarrier.init(slot_barrier(op, slot, thread, is_empty=is_empty), arrivals)


def pack(op: tile.PackedRing, thread: NvidiaThread) -> Slots:
    room = tile.SmemView.of(op.ring).allocation.slots * op.choices[-1]
    count = minimum(thread.host.divide(room, thread.scalar(op.rows))[0], tile.channel_of(op).slots)
    return Slots(count, (thread.host.divide(2**31 - 1, count)[0] + 1).to(i64))


def slots_of(channel: tile.Channel, thread: NvidiaThread) -> Slots:
    return Slots.of(channel.slots, channel.packing, thread)


def acquire(op: tile.Acquire, thread: NvidiaThread) -> None:
    """A new barrier counts as having just finished the phase before the first."""
    with provided(thread.warp == 0 if op.first_warp_only else None):
        mbarrier.wait_for_phase(barrier_of(op, thread), _phase(op, thread) ^ 1)
    _fence_tmem(thread)


def commit(op: tile.Commit, thread: NvidiaThread) -> None:
    if _arrives_after_mmas(op, thread):
        return
    barrier = barrier_of(op, thread)
    if op.tx_bytes:
        with thread.elected():
            mbarrier.arrive_expect_tx(barrier, op.tx_bytes - _missing_bytes(tile.channel_of(op), thread))
    if op.has_cp_async:
        mbarrier.arrive_after_cp_async(barrier)
    if op.needs_proxy_fence:
        sync.fence_async_proxy()
    if op.has_stores:
        mbarrier.arrive(barrier)


def wait(op: tile.Wait, thread: NvidiaThread) -> None:
    mbarrier.wait_for_phase(barrier_of(op, thread), _phase(op, thread))
    _fence_tmem(thread)


def release(op: tile.Release, thread: NvidiaThread) -> None:
    if _arrives_after_mmas(op, thread):
        return
    channel, barrier = tile.channel_of(op), barrier_of(op, thread)
    if op.needs_proxy_fence:
        sync.fence_async_proxy()
    if channel.is_released_by_threads:
        mbarrier.arrive(barrier)
        return
    sync.sync_warp()
    with when(thread.lane < channel.multicast_blocks):
        if channel.multicast_blocks == 1:
            mbarrier.arrive(barrier)
        else:
            mbarrier.arrive_remote(barrier, thread.lane)


def barrier_of(op: tile.ChannelOp | tile.Copy, thread: NvidiaThread) -> ir.Value:
    is_empty = isinstance(op, tile.Acquire | tile.Release)
    channel = tile.channel_of(op)
    slot = slots_of(channel, thread).slot(thread.scalar(op.item))
    return slot_barrier(channel, slot, thread, is_empty=is_empty)


def slot_barrier(channel: tile.Channel, slot: Operand, thread: NvidiaThread, *, is_empty: bool) -> ir.Value:
    ring = channel.offset + is_empty * channel.slots * channel.BARRIER_BYTES
    return llvm.advance(thread.smem, slot * channel.BARRIER_BYTES, ring)


def _phase(op: tile.ChannelOp, thread: NvidiaThread) -> Value:
    return slots_of(tile.channel_of(op), thread).lap(thread.scalar(op.item)) & 1


def _missing_bytes(channel: tile.Channel, thread: NvidiaThread) -> Operand:
    if not channel.packing:
        return 0
    view = tile.SmemView.of(channel.packing.result)
    return view.allocation.layout.bytes - slot_bytes(view, thread)


def _fence_tmem(thread: NvidiaThread) -> None:
    if thread.tmem is not None:
        tcgen05.fence_after_thread_sync()


def _arrives_after_mmas(op: tile.ChannelOp, thread: NvidiaThread) -> bool:
    """Leaves the arrival to the tensor cores if it is theirs to make, and else orders it after them."""
    if op.follows_mma:
        with thread.elected():
            tcgen05.commit(barrier_of(op, thread))
    elif thread.tmem is not None:
        tcgen05.fence_before_thread_sync()
    return op.follows_mma
