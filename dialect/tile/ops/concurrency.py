"""Roles and their channels, and the barriers that passes add."""

from __future__ import annotations

from tilegate.dialect.ir.ops import Attribute, Op, Operand, parent_of, producer, require, users
from tilegate.dialect.tile.ops.launches import KERNEL_ATTRIBUTE
from tilegate.dialect.tile.ops.memory import PackedRing
from tilegate.dialect.tile.ops.operands import is_index
from tilegate.dialect.tile.types import CHANNEL


class Role(Op, name="tile.role"):
    """Warp specialization: work for some of the block's warps.

    A kernel's roles come last and run side by side. Each of a role's `warpgroups` has `warps` warps,
    and runs the body with shared memory of its own.
    """

    label = Attribute[str]()
    warps = Attribute[int]()
    warpgroups = Attribute[int](1)
    # derived, unless the schedule pins it
    registers = Attribute[int](0)

    @property
    def all_warps(self) -> int:
        return self.warps * self.warpgroups

    def check(self) -> None:
        require(KERNEL_ATTRIBUTE in parent_of(self).attributes, "must stand directly in a kernel")
        require(self.warps > 0 and self.warpgroups > 0, "needs at least one warpgroup of one warp")


class WarpgroupId(Op, name="tile.warpgroup_id"):
    """Which of its role's warpgroups this is."""

    is_pure = True


class Channel(Op, name="tile.channel"):
    """Orders roles around a ring of `slots` buffers through which items 0, 1, 2, ... pass.

    It is a producer-consumer pipeline. Producers acquire an item, fill it and commit it; consumers
    wait for it and release it. A slot is full once every warpgroup that commits to the channel has,
    and empty likewise. A channel that nobody releases is a plain signal, as in a ping-pong schedule.
    """

    is_pure = True
    label = Attribute[str]()
    slots = Attribute[int]()
    round_robin = Attribute[bool](False)
    """Each item is committed by just one warpgroup of a role, which releases it too if that role does."""
    # derived
    full_arrivals = Attribute[int](0)
    empty_arrivals = Attribute[int](0)
    carries_stores = Attribute[bool](False)
    multicast_blocks = Attribute[int](1)
    """Blocks that write into each other's slots, and so must all release an item."""
    offset = Attribute[int](0)

    BARRIER_BYTES = 8

    @property
    def is_released_by_threads(self) -> bool:
        """One lane could speak for its warp here too, but compute-sanitizer would see a race."""
        return self.carries_stores and self.multicast_blocks == 1

    @property
    def packing(self) -> PackedRing | None:
        return next((op for op in users(self.result) if isinstance(op, PackedRing)), None)

    @property
    def bytes(self) -> int:
        return 2 * self.slots * self.BARRIER_BYTES

    def check(self) -> None:
        require(self.slots > 0, "needs at least one slot")
        require(KERNEL_ATTRIBUTE in parent_of(self).attributes, "must stand directly in a kernel")


class ChannelOp(Op):
    channel = Operand(0)
    item = Operand(1)
    # derived
    follows_mma = Attribute[bool](False)
    """A commit or release that takes effect when the role's MMAs into tensor memory are done."""

    def check(self) -> None:
        require(str(self.channel.type) == CHANNEL and is_index(self.item), "takes a channel and an i32")


class Acquire(ChannelOp, name="tile.acquire"):
    """Waits until the item that last used this item's slot has been released."""

    # derived
    first_warp_only = Attribute[bool](False)


class Commit(ChannelOp, name="tile.commit"):
    """Publishes the role's stores, and its copies into this item once they land."""

    # derived
    tx_bytes = Attribute[int](0)
    """With all rows of a packed ring."""
    has_cp_async = Attribute[bool](False)
    has_stores = Attribute[bool](False)
    needs_proxy_fence = Attribute[bool](False)


class Wait(ChannelOp, name="tile.wait"):
    """Waits until the item's slot is full."""


class Release(ChannelOp, name="tile.release"):
    """The role is done with the item, and its slot may be refilled."""

    # derived
    needs_proxy_fence = Attribute[bool](False)
    """Loads may still be under way, and TMA would not wait for them."""


class Barrier(Op, name="tile.barrier"):
    """All threads of the role meet, after finishing whatever the attributes name."""

    waits_cp_async = Attribute[bool](False)
    needs_proxy_fence = Attribute[bool](False)
    """Stores must become visible to the async proxy: to wgmma and TMA."""


class TmaStoreWait(Op, name="tile.tma_store_wait"):
    """Waits until the role's TMA stores have read their shared memory."""

    until_written = Attribute[bool](False)
    """And until they have written their windows."""


def channel_of(op: Op) -> Channel:
    channel = producer(op.channel)
    if not isinstance(channel, Channel):
        raise ValueError("its channel does not come straight from a tile.channel")
    return channel
