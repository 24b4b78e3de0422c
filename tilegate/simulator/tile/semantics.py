"""What each op computes. A rule reads its op once and returns a function of a role and operands."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import singledispatch
from math import prod
from typing import Any

import numpy as np
from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.formats import NIBBLES
from tilegate.dialect.ir.ops import error_at, name_of
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.layout import Shape
from tilegate.dialect.tile.types import MemoryType, shape_of
from tilegate.simulator.tile.arithmetic import Fault, Function, converted, elementwise, numpy_dtype, scaled
from tilegate.simulator.tile.memory import UNFINISHED, Smem, Window, garbage
from tilegate.simulator.tile.ordering import Actor, Channel


@dataclass(eq=False)
class AsyncMma:
    """The result of an asynchronous mma, and the shared memory that it reads until it finishes."""

    value: np.ndarray
    operands: list[Smem]


class Role(Actor):
    def __init__(
        self, name: str, actors: list[Actor], block: int, blocks: int, roles: int, warpgroup: int = 0
    ) -> None:
        super().__init__(name, actors)
        self.block, self.blocks, self.roles, self.warpgroup = block, blocks, roles, warpgroup
        self.unfinished: list[AsyncMma] = []

    def issue(self, mma: AsyncMma) -> AsyncMma:
        self.unfinished.append(mma)
        self._mark([mma], UNFINISHED)
        return mma

    def finish(self, count: int) -> None:
        """The `count` oldest MMAs stop reading their operands."""
        self._mark(self.unfinished[:count], self.now)
        del self.unfinished[:count]
        self._mark(self.unfinished, UNFINISHED)

    def require_finished(self) -> None:
        if self.unfinished:
            raise Fault(f"{self.name} ends with no mma_wait for an asynchronous MMA")

    def _mark(self, mmas: list[AsyncMma], moment: int) -> None:
        for mma in mmas:
            for operand in mma.operands:
                operand.read_at[self.index][...] = moment


@singledispatch
def meaning_of(op: ir.OpView) -> Function:
    if name_of(op) == "tensor.splat":
        shape = shape_of(op.result)
        return lambda _, value: np.broadcast_to(value, shape)
    if not tile.is_elementwise(op):
        raise error_at(op, f"cannot interpret {name_of(op)}", help='interpret the stage "tile"')
    function = elementwise(op)
    return lambda _, *operands: function(*operands)


@meaning_of.register
def _warpgroup_id(_op: tile.WarpgroupId) -> Function:
    return lambda role: np.int32(role.warpgroup)


@meaning_of.register
def _block_id(_op: tile.BlockId) -> Function:
    return lambda role: np.int32(role.block)


@meaning_of.register
def _block_count(_op: tile.BlockCount) -> Function:
    return lambda role: np.int32(role.blocks)


@meaning_of.register
def _extent(op: tile.Extent) -> Function:
    axis = op.axis
    return lambda _, buffer: np.int32(buffer.shape[axis])


@meaning_of.register
def _read(_op: tile.Read) -> Function:
    def read(_: Role, buffer: np.ndarray, *indices: np.ndarray) -> Any:
        inside = all(0 <= index < extent for index, extent in zip(indices, buffer.shape, strict=True))
        return np.asarray(buffer[indices] if inside else 0, buffer.dtype)

    return read


@meaning_of.register
def _window(op: tile.Window) -> Function:
    shape, row_axis, has_columns = shape_of(op.result), op.row_axis, op.has_columns

    def window(_: Role, buffer: np.ndarray, *operands: np.ndarray) -> Window:
        indices = [index.astype(np.int64) for index in operands[: buffer.ndim]]
        inside = np.asarray(True)
        if row_axis is not None and indices[row_axis].ndim == 0:
            indices[row_axis] = indices[row_axis] + np.arange(shape[0])[:, None]
        if row_axis is not None and len(operands) > buffer.ndim:
            inside = indices[row_axis] < operands[-1]
        if has_columns:
            indices[-1] = indices[-1] + np.arange(shape[1])
        return Window(buffer, shape, indices, inside)

    return window


@meaning_of.register
def _allocate(op: tile.SmemAlloc | tile.TmemAlloc) -> Function:
    label, memory = op.label, MemoryType.of(op.result)
    shape = [extent or 0 for extent in memory.extents]
    return lambda role: Smem.allocate(label, shape, numpy_dtype(memory.dtype), role.roles)


@meaning_of.register
def _packed_ring(op: tile.PackedRing) -> Function:
    choices, columns = op.choices, shape_of(op.ring)[1]

    def pack(_: Role, ring: Smem, channel: Channel, rows: Any) -> Smem:
        if int(rows) not in choices:
            raise Fault(f"is given {rows} rows, which are not in {choices}")
        channel.use_slots(min(len(ring.values) * choices[-1] // int(rows), channel.slots))
        shape = channel.slots, int(rows), columns
        return ring.view(lambda whole: whole.reshape(-1)[: prod(shape)].reshape(shape))

    return pack


@meaning_of.register
def _slot(_op: tile.Slot) -> Function:
    return lambda _, ring, item: ring.view(lambda slots: slots[item_of(item) % len(slots)])


def _viewing(select: Callable[[np.ndarray], np.ndarray]) -> Function:
    return lambda _, source: source.view(select) if isinstance(source, Smem) else select(source)


@meaning_of.register
def _slice(op: tile.Slice) -> Function:
    (top, left), (rows, columns) = op.origin, shape_of(op.result)
    return _viewing(lambda whole: whole[top : top + rows, left : left + columns])


@meaning_of.register
def _transpose(_op: tile.Transpose) -> Function:
    return _viewing(np.transpose)


@meaning_of.register
def _concatenate(op: tile.Concatenate) -> Function:
    axis = op.axis
    return lambda _, *parts: np.concatenate(parts, axis)


@meaning_of.register
def _broadcast(op: tile.Broadcast) -> Function:
    down, across = op.repeats
    return lambda _, source: source.repeat(down, 0).repeat(across, 1)


@meaning_of.register
def _interleave(op: tile.Interleave) -> Function:
    axis, shape = op.axis, shape_of(op.result)
    return lambda _, *parts: np.stack(parts, axis + 1).reshape(shape)


@meaning_of.register
def _deinterleave(op: tile.Deinterleave) -> Function:
    key = (slice(None),) * op.axis + (slice(op.first, None, op.ways),)
    return lambda _, source: source[key]


@meaning_of.register
def _repack(op: tile.Repack) -> Function:
    dtype = numpy_dtype(dtype_of(op.result))
    return lambda _, source: np.ascontiguousarray(source).view(dtype)


@meaning_of.register
def _dot(_op: tile.Dot) -> Function:
    return lambda _, source, vector: source.astype(np.float32) @ vector.astype(np.float32).T


@meaning_of.register
def _scalar(_op: tile.Scalar) -> Function:
    return lambda _, source: np.asarray(source[0, 0])


@meaning_of.register
def _iota(op: tile.Iota) -> Function:
    positions = np.indices(shape_of(op.result), np.int32)[op.axis]
    return lambda _: positions


@meaning_of.register
def _reduce(op: tile.Reduce) -> Function:
    largest, least = (np.maximum, np.minimum) if op.propagate_nan else (np.fmax, np.fmin)
    function: np.ufunc = {"sum": np.add, "max": largest, "min": least}[op.kind]
    axis = op.axis
    return lambda _, source: function.reduce(source, axis, source.dtype, keepdims=True)


@meaning_of.register
def _scan(op: tile.Scan) -> Function:
    axis = op.axis
    return lambda _, source: np.cumsum(source, axis, source.dtype)


@meaning_of.register
def _dequantize(op: tile.Dequantize) -> Function:
    table, shape, dtype = NIBBLES.get(op.element), shape_of(op.result), dtype_of(op.result)

    def run(_: Role, stored: np.ndarray, *groups: np.ndarray) -> np.ndarray:
        if table:
            stored = np.take(table, np.stack([stored & 15, stored >> 4 & 15], 2)).reshape(shape)
        scales, *zero_points = (each.repeat(shape[1] // each.shape[1], 1) for each in groups)
        return converted((stored.astype(np.float32) - sum(zero_points)) * scales, dtype)

    return run


@meaning_of.register
def _load(_op: tile.Load) -> Function:
    return lambda role, source: source.read(role)


@meaning_of.register
def _hint(_op: tile.Prefetch | tile.LaunchDependents) -> Function:
    return lambda *_: None


@meaning_of.register
def _store(_op: tile.Store) -> Function:
    return lambda role, source, destination: destination.write(role, source)


@meaning_of.register
def _copy(op: tile.Copy) -> Function:
    dtype = dtype_of(op.destination)

    def copy(
        role: Role, source: Any, destination: Any, channel: Channel | None = None, item: Any = 0, *_: Any
    ) -> None:
        values = converted(source.read(role), dtype).copy()
        values = values[: len(destination.values)] if isinstance(destination, Smem) else values
        if channel is None:
            destination.write(role, values)
        else:
            destination.write(role, values, lands=channel.begin_copy(role, item_of(item)))

    return copy


@meaning_of.register
def _mma(op: tile.Mma) -> Function:
    blocks, is_async, shapes = op.blocks, op.is_async, (shape_of(op.lhs), shape_of(op.rhs))

    def mma(role: Role, lhs: Any, rhs: Any, addend: Any = 0) -> np.ndarray | AsyncMma:
        if isinstance(lhs, AsyncMma) or isinstance(rhs, AsyncMma):
            raise Fault("multiplies by the result of an asynchronous MMA before its mma_wait")
        left, right = (
            (_whole(operand.read(role), shape) if isinstance(operand, Smem) else operand).astype(np.float32)
            for operand, shape in zip((lhs, rhs), shapes, strict=True)
        )
        stack = left.reshape(blocks, -1, left.shape[1]) @ right.reshape(blocks, -1, right.shape[1])
        total = stack.reshape(len(left), -1) + (addend.value if isinstance(addend, AsyncMma) else addend)
        if is_async:
            return role.issue(
                AsyncMma(total, [operand for operand in (lhs, rhs) if isinstance(operand, Smem)])
            )
        if isinstance(addend, AsyncMma) and addend in role.unfinished:
            role.finish(role.unfinished.index(addend) + 1)
        return total

    return mma


def _whole(values: np.ndarray, shape: Shape) -> np.ndarray:
    """With garbage for the rows that a packed ring lacks."""
    if values.shape == shape:
        return values
    whole = garbage(shape, values.dtype)
    whole[: values.shape[0], : values.shape[1]] = values
    return whole


@meaning_of.register
def _tmem_mma(_op: tile.TmemMma) -> Function:
    def accumulate(role: Role, ring: Smem, item: Any, is_first: Any, *matrices: Smem) -> None:
        acc = ring.view(lambda slots: slots[item_of(item) % len(slots)])
        lhs, rhs, *scales = (matrix.read(role) for matrix in matrices)
        product = scaled(lhs, *scales[:1]) @ scaled(rhs.T, *scales[1:]).T
        acc.write(role, product if is_first else product + acc.read(role))

    return accumulate


@meaning_of.register
def _tmem_load(op: tile.TmemLoad) -> Function:
    columns = slice(op.first_column, op.first_column + shape_of(op.result)[1])
    return lambda role, ring, item: ring.view(
        lambda slots: slots[item_of(item) % len(slots), :, columns]
    ).read(role)


@meaning_of.register
def _mma_wait(op: tile.MmaWait) -> Function:
    pending = op.pending

    def finish(role: Role, *mmas: Any) -> list[np.ndarray]:
        role.finish(max(len(role.unfinished) - pending, 0))
        if any(mma is unfinished for mma in mmas for unfinished in role.unfinished):
            raise Fault(f"returns one of the last {pending} MMAs, which it leaves unfinished")
        return [mma.value if isinstance(mma, AsyncMma) else mma for mma in mmas]

    return finish


@meaning_of.register
def _commit(_op: tile.Commit) -> Function:
    return lambda role, channel, item: channel.full.arrive(role, item_of(item))


@meaning_of.register
def _release(_op: tile.Release) -> Function:
    return lambda role, channel, item: channel.empty.arrive(role, item_of(item))


def item_of(number: np.ndarray) -> int:
    if number < 0:
        raise Fault(f"names item {number}; items count from 0")
    return int(number)
