"""Makes every scatter work in place, and copies an array only where its old value is still needed."""

from collections.abc import Iterator
from functools import reduce

from iree.compiler import ir

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.arrays import Reshape, memory_of, storage_of
from tilegate.dialect.graph.builders import elementwise
from tilegate.dialect.graph.ordinary import Assign, Scatter, Update, View
from tilegate.dialect.ir.ops import ArrayOp, find, is_before, producer, replace
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.manager import compiler_pass

FEW_ENTRIES = 8


@compiler_pass("place-updates")
def place_updates(module: ir.OpView, target: Target) -> None:
    """Give each scatter memory that it may overwrite: its target's own, or else a copy."""
    for scatter in find(module, Scatter):
        _write_through(scatter)
    erase_unused(module)
    for assign in find(module, Assign):
        if (scatters := _scatters_between(assign.target, assign.source)) is not None:
            for scatter in scatters:
                scatter.in_place = True
            replace(assign, [assign.source])
    for scatter in find(module, Scatter) if target.is_gpu else ():
        if (
            not isinstance(entries := builders.shape_of(scatter.indices)[scatter.axis], int)
            or entries > FEW_ENTRIES
        ):
            _keep_last_of_equals(scatter)
    for op in find(module, Update):
        with ir.InsertionPoint(op), op.location:
            later = list(_reads_from(op, memory_of(op.target)))
            if op.is_pure and (later or _is_argument(op.target)):
                op.operands[0] = builders.copy(op.target)
            elif later:
                _read_a_copy(later, op)
        if isinstance(op, Scatter):
            op.in_place = True
    erase_unused(module)


def _write_through(outer: Scatter) -> None:
    """A scatter into a view, which `outer` then puts back whole, goes straight to the view's source."""
    inner = producer(storage_of(outer.source))
    if not (outer.puts_back and isinstance(inner, Scatter)):
        return
    _keep_last_of_equals(inner)
    if inner.is_unique and inner.is_pure and not inner.combine:
        with ir.InsertionPoint(outer), outer.location:
            shape, indices = builders.shape_of(inner.target), inner.indices
            places = builders.gather(builders.reshape(outer.indices, shape), inner.axis, indices)
            bounds = elementwise("less_equal", 0, indices), elementwise("less", indices, shape[inner.axis])
            places = elementwise("where", elementwise("and", *bounds), places, -1)
            replace(outer, [builders.put(outer.target, 0, places, inner.source, is_unique=True)])


def _keep_last_of_equals(op: Scatter) -> None:
    """A GPU compares all pairs of indices sooner than it writes a row at a time."""
    shape, indices = builders.shape_of(op.indices), producer(op.indices)
    strides = indices.strides if isinstance(indices, View) else builders.row_major_strides(shape)
    others = [axis for axis in range(len(shape)) if axis != op.axis and shape[axis] != 1]
    if op.is_unique or op.combine or any(strides[axis] != 0 for axis in others):
        return
    entries = shape[op.axis]
    with ir.InsertionPoint(op), op.location:
        line = reduce(lambda x, axis: builders.narrow(x, axis, 0, 1), others, op.indices)
        pairs = [
            (builders.reshape(x, [entries, 1]), builders.reshape(x, [1, entries]))
            for x in (line, builders.iota(entries))
        ]
        is_later_equal = elementwise("and", elementwise("equal", *pairs[0]), elementwise("less", *pairs[1]))
        is_hidden = builders.reshape(builders.reduce("max", is_later_equal, [1]), builders.shape_of(line))
        op.operands[2] = builders.expand(elementwise("where", is_hidden, -1, line), shape)
    op.is_unique = True


def _scatters_between(old: ir.Value, new: ir.Value) -> list[Scatter] | None:
    """Those that make `new` of `old`; None if it takes more than updates."""
    if storage_of(new) == storage_of(old):
        return []
    op, before = producer(storage_of(new)), _before_update(new)
    if before is None or (earlier := _scatters_between(old, before)) is None:
        return None
    return [*earlier, op] if isinstance(op, Scatter) else earlier


def _before_update(array: ir.Value) -> ir.Value | None:
    array = storage_of(array)
    if isinstance(op := producer(array), Update):
        return op.target
    return op.updated.get(array) if isinstance(op, ArrayOp) else None


def _is_argument(array: ir.Value) -> bool:
    """Under any shape or type, and after any updates."""
    array = memory_of(array)
    before = _before_update(array)
    return producer(array) is None or (before is not None and _is_argument(before))


def _reads_from(update: Update, array: ir.Value) -> Iterator[tuple[ir.OpView, int]]:
    """The operands that would see the update's writes, its own indices and source among them."""
    for use in array.uses:
        reader = use.owner.opview
        if isinstance(reader, Reshape):
            yield from _reads_from(update, reader.result)
        elif is_before(update, reader) or (reader == update and use.operand_number):
            yield reader, use.operand_number


def _read_a_copy(reads: list[tuple[ir.OpView, int]], update: Update) -> None:
    """A later assignment is to the memory itself, whatever that then holds."""
    old = builders.copy(update.target)
    for reader, place in reads:
        array = update.result if isinstance(reader, Assign) and place == 0 else old
        with ir.InsertionPoint(reader):
            seen = ArrayType.of(reader.operands[place])
            reader.operands[place] = builders.reshape(array, seen.shape, seen.dtype)
