"""The `tile` dialect: kernels as programs on matrices.

A kernel is a `func.func` whose arguments are buffers, inputs first. Its values are scalars,
tiles (rank-2 builtin tensors), windows into buffers and views of shared memory. Element-wise
work is `arith` and `math`, `tensor.splat` spreads a scalar, and control flow is `scf.for` and
`scf.if` on scalars. Attributes under "derived" are filled in by the passes of the layout stage.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir

from tilegate.dialect import sizes
from tilegate.dialect.core import (
    Attribute,
    Op,
    Operand,
    body_of,
    from_attribute,
    name_of,
    parent_of,
    producer,
    require,
    symbol,
    to_attribute,
)
from tilegate.dialect.dtypes import f32, i32
from tilegate.dialect.layout import COLUMNS, ROWS, Position, Shape, SharedLayout
from tilegate.dialect.types import (
    CHANNEL,
    ArrayType,
    MemoryType,
    dtype_of,
    is_memory,
    is_tile,
    shape_of,
    space_of,
)

KERNEL_ATTRIBUTE = "tile.kernel"


def kernels(module: ir.OpView) -> list[ir.OpView]:
    """The module's kernels, before or after they are lowered."""
    return [op for op in body_of(module).operations if KERNEL_ATTRIBUTE in op.attributes]


def kernel_facts(kernel: ir.OpView) -> dict[str, Any]:
    """What is known of a kernel; it stays on the function through lowering.

    From the schedule: `warps` of a block, `buffers` (the arguments' names), `outputs` (how many
    of the last ones it writes), `schedule`, `tiling` and `why`. Derived: `shared_bytes`,
    `threads`, and `conversions` (layout changes that go through shared memory).
    """
    return dict(from_attribute(kernel.attributes[KERNEL_ATTRIBUTE]))


def record_facts(kernel: ir.OpView, **facts: Any) -> None:
    known = kernel_facts(kernel) if KERNEL_ATTRIBUTE in kernel.attributes else {}
    kernel.attributes[KERNEL_ATTRIBUTE] = to_attribute(known | facts)


def is_elementwise(op: ir.OpView) -> bool:
    return name_of(op).startswith(("arith.", "math."))


def _is_index(value: ir.Value) -> bool:
    return str(value.type) == i32.name


def _is_matrix(value: ir.Value) -> bool:
    return is_tile(value) or (space_of(value) == "shared" and len(MemoryType.of(value).extents) == 2)


class Launch(Op, name="tile.launch"):
    """Runs `blocks` blocks of a kernel on the operands followed by the uninitialised results.

    A lowered kernel takes one pointer per array, then every dynamic extent of those arrays,
    in order, as an i32.
    """

    is_pure = True
    kernel = Attribute[str]()
    blocks = Attribute[str]()

    @property
    def grid(self) -> sizes.Size:
        return sizes.parse(self.blocks)

    @property
    def arrays(self) -> list[ir.Value]:
        return [*self.operands, *self.results]

    @property
    def function(self) -> ir.OpView:
        return symbol(parent_of(parent_of(self)), self.kernel)

    def check(self) -> None:
        given = [ArrayType.of(array).buffer for array in self.arrays]
        if name_of(self.function) == "func.func":
            taken = [argument.type for argument in body_of(self.function).arguments]
            require(given == taken, f"@{self.kernel} takes {taken}, but is given {given}")


class BlockId(Op, name="tile.block_id"):
    is_pure = True


class BlockCount(Op, name="tile.block_count"):
    is_pure = True


class Extent(Op, name="tile.extent"):
    """A buffer's run-time size along `axis`."""

    is_pure = True
    buffer = Operand(0)
    axis = Attribute[int]()

    def check(self) -> None:
        require(MemoryType.of(self.buffer).extents[self.axis] is None, "the axis has a fixed size")


class Read(Op, name="tile.read"):
    """One element of a buffer as a scalar; zero if any index is out of range."""

    is_pure = True
    buffer = Operand(0)

    @property
    def indices(self) -> list[ir.Value]:
        return list(self.operands)[1:]

    def check(self) -> None:
        rank = len(MemoryType.of(self.buffer).extents)
        require(len(self.indices) == rank and all(map(_is_index, self.indices)), f"needs {rank} i32 indices")


class Window(Op, name="tile.window"):
    """A matrix within a buffer. What lies outside the buffer reads as zero and is never written.

    There is one index per axis. Rows advance along `row_axis` from its index, or, if that index
    is a column of integers, are gathered by it. If `has_columns`, columns advance along the
    last axis. Rows at or past the optional `stop` count as outside.
    """

    is_pure = True
    buffer = Operand(0)
    row_axis = Attribute[int | None](None)
    has_columns = Attribute[bool]()

    @property
    def extents(self) -> tuple[int | None, ...]:
        return MemoryType.of(self.buffer).extents

    @property
    def indices(self) -> list[ir.Value]:
        return list(self.operands)[1 : 1 + len(self.extents)]

    @property
    def stop(self) -> ir.Value | None:
        return self.operands[-1] if len(self.operands) > 1 + len(self.extents) else None

    @property
    def gathered_rows(self) -> ir.Value | None:
        return next(filter(is_tile, self.indices), None)

    def check(self) -> None:
        rows, columns = shape_of(self.result)
        require(space_of(self.buffer) == "buffer", "looks into a kernel's argument only")
        require(len(self.indices) == len(self.extents), f"needs {len(self.extents)} indices")
        require(self.has_columns or columns == 1, "has several columns but no axis for them")
        require(self.row_axis is not None or (rows == 1 and self.stop is None), "has no axis for its rows")
        for axis, index in enumerate(self.indices):
            gathers = axis == self.row_axis and is_tile(index) and shape_of(index) == (rows, 1)
            is_valid = _is_index(index) or (gathers and dtype_of(index) == i32)
            require(is_valid, f"index {axis} is {index.type}; it must be i32, or {rows}x1 of i32 for rows")


class Allocate(Op, name="tile.allocate"):
    """Uninitialised shared memory: one matrix, or, with a third leading extent, a ring of them."""

    is_pure = True
    label = Attribute[str]()
    # derived
    swizzle_bytes = Attribute[int](0)
    offset = Attribute[int](0)

    @property
    def slots(self) -> int:
        return (1, *MemoryType.of(self.result).extents)[-3] or 1

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout(shape_of(self.result), dtype_of(self.result).bytes, self.swizzle_bytes)

    @property
    def bytes(self) -> int:
        return self.slots * self.layout.bytes

    def check(self) -> None:
        extents = MemoryType.of(self.result).extents
        require(space_of(self.result) == "shared", "must return shared memory")
        require(len(extents) in (2, 3) and all(extents), "needs two or three fixed, positive sizes")


class Slot(Op, name="tile.slot"):
    """The matrix of a ring that holds the `item`-th thing to pass through it."""

    is_pure = True
    ring = Operand(0)
    item = Operand(1)

    def check(self) -> None:
        require(isinstance(producer(self.ring), Allocate) and _is_index(self.item), "takes a ring and an i32")
        require(shape_of(self.ring) == shape_of(self.result), "must keep the shape of the ring's matrices")


class Slice(Op, name="tile.slice"):
    """The part of a tile, or a view of the part of shared memory, that starts at `origin`."""

    is_pure = True
    source = Operand(0)
    origin = Attribute[list[int]]()

    def check(self) -> None:
        require(_is_matrix(self.source), "takes a tile or a matrix in shared memory")
        whole, part = shape_of(self.source), shape_of(self.result)
        inside = all(0 <= o <= w - p for o, w, p in zip(self.origin, whole, part, strict=True))
        require(inside, f"{part} at {self.origin} does not lie within {whole}")


class Transpose(Op, name="tile.transpose"):
    """A tile or a view of shared memory with its axes exchanged. It moves no data."""

    is_pure = True
    source = Operand(0)

    def check(self) -> None:
        require(_is_matrix(self.source), "takes a tile or a matrix in shared memory")
        require(shape_of(self.result) == shape_of(self.source)[::-1], "must exchange rows and columns")


class Concatenate(Op, name="tile.concatenate"):
    """Tiles of one shape, side by side along `axis`."""

    is_pure = True
    axis = Attribute[int]()

    def check(self) -> None:
        shape = list(shape_of(self.operands[0]))
        require(len({str(part.type) for part in self.operands}) == 1, "joins tiles of one type only")
        shape[self.axis] *= len(self.operands)
        require(tuple(shape) == shape_of(self.result), f"must return {tuple(shape)}")


class Broadcast(Op, name="tile.broadcast"):
    """Repeats a tile along its axes of size 1."""

    is_pure = True
    source = Operand(0)

    def check(self) -> None:
        old, new = shape_of(self.source), shape_of(self.result)
        require(all(o in (1, n) for o, n in zip(old, new, strict=True)), f"cannot stretch {old} to {new}")


class Iota(Op, name="tile.iota"):
    """An i32 tile that holds each element's own position along `axis`."""

    is_pure = True
    axis = Attribute[int]()

    def check(self) -> None:
        require(self.axis in (ROWS, COLUMNS) and dtype_of(self.result) == i32, "counts axis 0 or 1 in i32")


class Reduce(Op, name="tile.reduce"):
    """The sum, max or min along `axis`, which keeps size 1. Max and min pass over NaN."""

    is_pure = True
    source = Operand(0)
    kind = Attribute[str]()
    axis = Attribute[int]()

    def check(self) -> None:
        require(self.kind in ("sum", "max", "min"), f"kind is {self.kind!r}; it must be sum, max or min")
        require(dtype_of(self.source) in (f32, i32), "works on f32 and i32")
        shape = list(shape_of(self.source))
        shape[self.axis] = 1
        require(tuple(shape) == shape_of(self.result), f"must return {tuple(shape)}")


class Scan(Op, name="tile.scan"):
    """Inclusive running sums along `axis`."""

    is_pure = True
    source = Operand(0)
    axis = Attribute[int]()

    def check(self) -> None:
        require(dtype_of(self.source) in (f32, i32), "works on f32 and i32")
        require(shape_of(self.source) == shape_of(self.result), "must keep the shape")


class Load(Op, name="tile.load"):
    """A window or a matrix in shared memory, read into a tile."""

    is_pure = True
    source = Operand(0)

    def check(self) -> None:
        _check_transfer(self.source, self.result)


class Store(Op, name="tile.store"):
    source = Operand(0)
    destination = Operand(1)

    def check(self) -> None:
        _check_transfer(self.destination, self.source)


def _check_transfer(memory: ir.Value, tile: ir.Value) -> None:
    is_matrix = space_of(memory) == "window" or (is_memory(memory) and _is_matrix(memory))
    require(is_matrix and is_tile(tile), "moves a tile to or from a window or shared memory")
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
    # derived
    engine = Attribute[str]("")
    """"tensor" for the tensor copy engine, "async" for per-thread copies in the background."""
    tensor_map = Attribute[int](-1)
    threads = Attribute[str]("")
    """The layout by which threads share out an "async" copy."""
    is_prefetch = Attribute[bool](False)
    """It fills a ring's next slot, and the loop's own barrier orders it."""

    @property
    def is_inbound(self) -> bool:
        return space_of(self.source) == "window"

    @property
    def window(self) -> Window:
        return window_of(self.source if self.is_inbound else self.destination)

    @property
    def shared(self) -> ir.Value:
        return self.destination if self.is_inbound else self.source

    def check(self) -> None:
        spaces = {space_of(self.source), space_of(self.destination)}
        require(spaces == {"window", "shared"}, "copies between a window and shared memory")
        old, new = shape_of(self.source), shape_of(self.destination)
        require(old == new, f"cannot copy {old} into {new}")
        require(self.channel is None or self.is_inbound, "only a copy into shared memory can fill a channel")


class Mma(Op, name="tile.mma"):
    """`lhs @ rhs + addend` in f32. Either factor is a tile or a matrix in shared memory.

    With `blocks` above 1, both factors are stacks of that many matrices, multiplied pairwise.
    If `is_async`, the result may only feed another product or an `await`, and the factors in
    shared memory are in use until then.
    """

    is_pure = True
    lhs = Operand(0)
    rhs = Operand(1)
    addend = Operand(2)
    blocks = Attribute[int](1)
    is_async = Attribute[bool](False)
    # derived
    instruction = Attribute[str]("")

    def check(self) -> None:
        require(_is_matrix(self.lhs) and _is_matrix(self.rhs), "multiplies tiles or shared matrices")
        (m, k), (stacked_k, n) = shape_of(self.lhs), shape_of(self.rhs)
        require(k * self.blocks == stacked_k, f"cannot multiply {m}x{k} by {stacked_k}x{n}")
        left, right = dtype_of(self.lhs), dtype_of(self.rhs)
        require(left == right and left.is_float, f"factors are {left} and {right}; they need one float type")
        for total in filter(None, (self.addend, self.result)):
            require((shape_of(total), dtype_of(total)) == ((m, n), f32), f"sums into {m}x{n} of f32")


class Await(Op, name="tile.await"):
    """Waits until only the last `pending` asynchronous products of this role are unfinished.

    The operands are results of the finished ones, and are returned ready for use.
    """

    pending = Attribute[int](0)

    def check(self) -> None:
        require([v.type for v in self.operands] == [v.type for v in self.results], "returns its operands")


class Role(Op, name="tile.role"):
    """Work for some of the block's warps. A kernel's roles come last and run side by side."""

    label = Attribute[str]()
    warps = Attribute[int]()
    # derived, unless the schedule pins it
    registers = Attribute[int](0)

    def check(self) -> None:
        require(KERNEL_ATTRIBUTE in parent_of(self).attributes, "must stand directly in a kernel")


class Channel(Op, name="tile.channel"):
    """Orders roles around a ring of `slots` buffers through which items 0, 1, 2, ... pass.

    Producers acquire an item, fill it and commit it; consumers wait for it and release it. An
    item is ready once every role that commits to the channel has, and is free likewise. A
    channel that nobody releases is a plain signal, for handing over a turn.
    """

    is_pure = True
    label = Attribute[str]()
    slots = Attribute[int]()
    # derived
    ready_arrivals = Attribute[int](0)
    free_arrivals = Attribute[int](0)
    offset = Attribute[int](0)

    BARRIER_BYTES = 8

    @property
    def bytes(self) -> int:
        return 2 * self.slots * self.BARRIER_BYTES

    def check(self) -> None:
        require(self.slots > 0, "needs at least one slot")
        require(KERNEL_ATTRIBUTE in parent_of(self).attributes, "must stand directly in a kernel")


class ChannelOp(Op):
    channel = Operand(0)
    item = Operand(1)

    def check(self) -> None:
        require(str(self.channel.type) == CHANNEL and _is_index(self.item), "takes a channel and an i32")


class Acquire(ChannelOp, name="tile.acquire"):
    """Waits until the item that last used this item's slot has been released."""

    # derived
    first_warp_only = Attribute[bool](False)


class Commit(ChannelOp, name="tile.commit"):
    """Publishes the role's stores, and its copies into this item once they land."""

    # derived
    tensor_bytes = Attribute[int](0)
    has_async_copies = Attribute[bool](False)
    has_stores = Attribute[bool](False)
    needs_fence = Attribute[bool](False)


class Wait(ChannelOp, name="tile.wait"):
    pass


class Release(ChannelOp, name="tile.release"):
    pass


# The remaining ops are made by passes; a schedule has no use for them.


class Convert(Op, name="tile.convert"):
    """The same tile in another layout."""

    is_pure = True
    source = Operand(0)


class Barrier(Op, name="tile.barrier"):
    """All threads of the role meet, after finishing whatever the attributes name."""

    async_copies = Attribute[bool](False)
    needs_fence = Attribute[bool](False)
    """Stores must become visible to wgmma and the tensor copy engine."""


class Drain(Op, name="tile.drain"):
    """Waits until the role's outbound tensor copies have read their shared memory."""


class DescribeTensor(Op, name="tile.describe_tensor"):
    """Writes map number `index` into this block's row of `maps`, for copying boxes of `buffer`."""

    maps = Operand(0)
    buffer = Operand(1)
    index = Attribute[int]()
    row_axis = Attribute[int]()
    box = Attribute[list[int]]()
    swizzle_bytes = Attribute[int]()
    is_ragged = Attribute[bool]()
    """Whether each copy brings its own last row."""
    offset = Attribute[int](0)
    """Where in shared memory the map is put together."""

    bytes = 128


def window_of(value: ir.Value) -> Window:
    window = producer(value)
    if not isinstance(window, Window):
        raise ValueError(f"{value.type} does not come straight from a tile.window")
    return window


@dataclass(frozen=True)
class SharedView:
    """A view of shared memory traced to its allocation, in the allocation's own coordinates."""

    allocation: Allocate
    item: ir.Value | None
    origin: Position
    extents: Shape
    is_transposed: bool = False

    @staticmethod
    def of(value: ir.Value) -> SharedView:
        op = producer(value)
        if isinstance(op, Allocate):
            return SharedView(op, None, (0, 0), shape_of(value))
        if isinstance(op, Slot):
            return replace(SharedView.of(op.ring), item=op.item)
        if isinstance(op, Transpose):
            view = SharedView.of(op.source)
            return replace(view, is_transposed=not view.is_transposed)
        if isinstance(op, Slice):
            return SharedView.of(op.source).part((op.origin[0], op.origin[1]), shape_of(value))
        raise ValueError(f"{value.type} is not a view of a tile.allocate")

    @property
    def shape(self) -> Shape:
        return self.stored(self.extents)

    def stored(self, pair: tuple[Any, Any]) -> tuple[Any, Any]:
        """A (row, column) pair of the view in the allocation's order, or the reverse."""
        return (pair[1], pair[0]) if self.is_transposed else pair

    def part(self, origin: Position, shape: Shape) -> SharedView:
        row, column = self.stored(origin)
        moved = (self.origin[ROWS] + row, self.origin[COLUMNS] + column)
        return replace(self, origin=moved, extents=self.stored(shape))
