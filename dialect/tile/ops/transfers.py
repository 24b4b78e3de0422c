"""Ops that move data."""

from __future__ import annotations

from iree.compiler import ir

from tilegate.dialect.ir.ops import Attribute, Op, Operand, require
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.ops.launches import cluster_size
from tilegate.dialect.tile.ops.memory import Window, window_of
from tilegate.dialect.tile.ops.operands import is_index, is_matrix
from tilegate.dialect.tile.types import MemoryType, is_memory, is_tile, shape_of, space_of


class Read(Op, name="tile.read"):
    """One element of a buffer as a scalar; zero if any index is out of range."""

    is_pure = True
    buffer = Operand(0)

    @property
    def indices(self) -> list[ir.Value]:
        return list(self.operands)[1:]

    def check(self) -> None:
        rank = len(MemoryType.of(self.buffer).extents)
        require(len(self.indices) == rank and all(map(is_index, self.indices)), f"needs {rank} i32 indices")


class Peek(Read, name="tile.peek"):
    """A read of an integer that need not wait for the launch before, and so may give anything.

    It may only decide what is prefetched.
    """


class Load(Op, name="tile.load"):
    """A window or a matrix in shared memory, read into a tile."""

    is_pure = True
    source = Operand(0)
    run = Attribute[int](0)
    """If given, the neighbours in a row that each thread gets. The load then anchors a layout."""
    is_last_use = Attribute[bool](False)
    """Nothing will read the window again, so it should push nothing else out of the caches."""

    def check(self) -> None:
        _check_transfer(self.source, self.result)


class Store(Op, name="tile.store"):
    source = Operand(0)
    destination = Operand(1)
    # derived
    is_prefetch = Attribute[bool](False)
    """As for a copy."""

    def check(self) -> None:
        _check_transfer(self.destination, self.source)


def _check_transfer(memory: ir.Value, tile: ir.Value) -> None:
    is_in_memory = space_of(memory) == "window" or (is_memory(memory) and is_matrix(memory))
    require(is_in_memory and is_tile(tile), "moves a tile to or from a window or shared memory")
    same = (shape_of(memory), dtype_of(memory)) == (shape_of(tile), dtype_of(tile))
    require(same, f"{tile.type} does not match {memory.type}")


class Copy(Op, name="tile.copy"):
    """Copies a window to shared memory or back, converting between float types if they differ.

    Within its role it appears complete at once. A copy that names a channel and an item is
    complete only for those who wait for that item.
    """

    source = Operand(0)
    destination = Operand(1)
    channel = Operand(2)
    item = Operand(3)
    evict_first = Operand(4)
    """If this holds, nothing will read the window again soon, and TMA tells L2 to replace it first."""
    multicast = Attribute[bool](False)
    """Every block of the cluster makes this same copy for this item, so they may share the load."""
    without_tma = Attribute[bool](False)
    """For a kernel that is over so soon that writing a tensor map would cost more than TMA saves."""
    l2_promotion = Attribute[bool](False)
    """The next copy goes on with these rows, so TMA has L2 fetch 256 B of each, which suits DRAM's pages."""
    # derived
    engine = Attribute[str]("")
    """Either "tma" or "cp.async". Any other copy becomes a load and a store."""
    tensor_map = Attribute[int](-1)
    threads = Attribute[str]("")
    """The layout by which threads share out a cp.async or a TMA gather."""
    is_prefetch = Attribute[bool](False)
    """It fills a ring's next slot, and the loop's own barrier orders it."""

    @property
    def is_inbound(self) -> bool:
        return space_of(self.source) == "window"

    @property
    def multicast_blocks(self) -> int:
        """How many blocks each load a share of the rows for all."""
        return cluster_size(self) if self.multicast and self.engine == "tma" else 1

    @property
    def window(self) -> Window:
        return window_of(self.source if self.is_inbound else self.destination)

    @property
    def shared(self) -> ir.Value:
        return self.destination if self.is_inbound else self.source

    def check(self) -> None:
        spaces = {space_of(self.source), space_of(self.destination)}
        require(spaces == {"window", "smem"}, "copies between a window and shared memory")
        old, new = shape_of(self.source), shape_of(self.destination)
        require(old == new, f"cannot copy {old} into {new}")
        require(self.channel is None or self.is_inbound, "only a copy into shared memory can fill a channel")


class Prefetch(Op, name="tile.prefetch"):
    """A hint that a window will be read soon, and should start on its way to the cache."""

    source = Operand(0)
    # derived
    threads = Attribute[str]("")

    def check(self) -> None:
        require(space_of(self.source) == "window", "takes a window")


class MakeTensorMap(Op, name="tile.make_tensor_map"):
    """Writes TMA descriptor number `index` into this block's row of `maps`, for copying boxes of `buffer`."""

    maps = Operand(0)
    buffer = Operand(1)
    rows = Operand(2)
    """If given, it replaces the height of `box`."""
    index = Attribute[int]()
    row_axis = Attribute[int]()
    box = Attribute[list[int]]()
    swizzle_bytes = Attribute[int]()
    is_ragged = Attribute[bool]()
    """Whether each copy brings its own last row."""
    l2_promotion = Attribute[bool](False)
    offset = Attribute[int](0)
    """Where in shared memory the map is put together."""

    bytes = 128
