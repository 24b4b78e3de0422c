"""Decides which ordinary ops are stored, and so which share a kernel.

From the last op to the first, each joins the kernels of its readers unless there is a reason to store it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph.arrays import is_plain_reshape, memory_of, storage_of
from tilegate.dialect.graph.ordinary import (
    COSTLY,
    Assign,
    Constant,
    Elementwise,
    Gather,
    Iota,
    OrdinaryOp,
    Reduce,
    Scan,
    Scatter,
    Update,
    View,
)
from tilegate.dialect.ir.ops import ArrayOp, producer, users
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import are_equal, as_line, element_count
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.passes.schedules.fused.indices import Extent
from tilegate.passes.schedules.fused.nest import Nest

MOST_OPS = 64
MOST_ARRAYS, MOST_RESULTS = 11, 4
"""With the workspace, they make the 16 that IREE binds to a GPU kernel without a table of pointers."""
MOST_EVALUATIONS = 4
"""Of one op within a kernel, each at other offsets."""
NARROW_ROW = 128
NORM_STEPS, INDEX_STEPS = 10, 32


@dataclass(eq=False)
class Group:
    root: OrdinaryOp
    why: str
    ops: list[OrdinaryOp] = field(default_factory=list)
    stored: list[OrdinaryOp] = field(default_factory=list)
    reads: set[ir.Value] = field(default_factory=set)
    size: int = 0
    """Its ops, but for views and constants."""
    row_length: Size | None = None
    """That of the rows which it reduces."""


class Use(NamedTuple):
    """One way in which a kernel comes to need an array's elements."""

    group: Group
    elements: Size
    """How many it asks for. It exceeds the array's own under a broadcast."""
    moves: tuple[object, ...] = ()
    """The steps on the way that take elements out of their rows or their order."""


class Grouping:
    def __init__(self, ops: Sequence[ir.OpView]) -> None:
        self.place = {op: number for number, op in enumerate(ops)}
        self.overwritten_at = {
            memory_of(array): self.place[op]
            for op in reversed(ops)
            if isinstance(op, ArrayOp) and not op.is_pure
            for array in op.updated.values()
        }
        self.uses: dict[ir.Value, dict[Use, None]] = {}
        self.groups: list[Group] = []
        for op in reversed(ops):
            if isinstance(op, OrdinaryOp):
                self._assign(op)
        self.groups.reverse()

    def _assign(self, op: OrdinaryOp) -> None:
        uses = list(self.uses.get(op.result, ()))
        is_read_outside = any(True for _ in _outside_readers(op.result))
        if why := self._why_stored(op, uses) or (is_read_outside and "another op needs it in memory"):
            if not (uses := self._uses_by_first_reader(op, uses) or self._uses_by_sibling(op, uses)):
                self.groups.append(Group(op, f"its result is stored, as {why}"))
                uses = [Use(self.groups[-1], _work_of(op))]
            uses[0].group.stored.insert(0, op)
        for group in dict.fromkeys(use.group for use in uses):
            group.ops.insert(0, op)
            group.size += not isinstance(op, View | Constant)
            group.reads = _reads_with(group, op)
            if _reduces_rows(op):
                group.row_length = _row_length(op)
        for use in uses:
            for array in _read_by(op):
                self.uses.setdefault(storage_of(array), {})[_through(op, array, use)] = None

    def _why_stored(self, op: OrdinaryOp, uses: list[Use]) -> str | None:
        groups = {use.group for use in uses}
        if isinstance(op, Constant | Iota):
            return None
        if isinstance(op, Update):
            return "it is an update in place"
        if len(groups) > 1 and not _is_free(op):
            return "several kernels read it"
        if len(uses) > MOST_EVALUATIONS * len(groups) and not _is_free(op):
            return "its readers would compute it at too many offsets"
        if any(group.size >= MOST_OPS or len(_reads_with(group, op)) > MOST_ARRAYS for group in groups):
            return "its reader's kernel is full"
        if any(self._is_overwritten(array, op, use) for array in op.operands for use in uses):
            return "what it reads may be updated in place before its readers run"
        if isinstance(op, Reduce) and not all(_suits_reduction(use, op) for use in uses):
            return "its readers do not go along the rows that it reduces"
        if isinstance(op, Scan) and not all(_suits_scan(use, op) for use in uses):
            return "its readers do not go along the rows that it scans"
        if any(_is_gathered_repeatedly(op, use) for use in uses):
            return "its readers would gather it element by element, and more than once"
        is_costly = isinstance(op, Elementwise) and op.kind in COSTLY
        if is_costly and any(use.moves and not (_is_once(use, op) or _is_narrow(use)) for use in uses):
            return "a broadcast would repeat its work"
        return None

    def _is_overwritten(self, array: ir.Value, op: OrdinaryOp, use: Use) -> bool:
        """Whether the kernel of `use` would read it too late. It may overwrite the very element it reads."""
        root, moment = use.group.root, self.overwritten_at.get(memory_of(array))
        if moment == self.place[root] and isinstance(root, Assign) and isinstance(op, Elementwise):
            is_in_step = not use.moves and are_equal(_count(array), _work_of(root)) and _is_once(use, op)
            return (
                not is_in_step or bool(use.group.row_length) or storage_of(array) != storage_of(root.target)
            )
        return moment is not None and moment <= self.place[root]

    def _uses_by_first_reader(self, op: OrdinaryOp, uses: list[Use]) -> list[Use]:
        """Those of a kernel that can store it as well, as a norm does with the residual sum before it."""
        if not uses or isinstance(op, Scan | Reduce | Update):
            return []
        group = min((use.group for use in uses), key=lambda group: self.place[group.root])
        own = [use for use in uses if use.group is group]
        is_first = all(self.place[reader] > self.place[group.root] for reader in _outside_readers(op.result))
        widest = group.root.source if _reduces_rows(group.root) and group.row_length != 1 else None
        is_aligned = are_equal(_count(op.result), _work_of(group.root) if widest is None else _count(widest))
        is_aligned &= all(_is_once(use, op) and not use.moves for use in own)
        has_room = len(group.stored) < MOST_RESULTS and not self._why_stored(op, own)
        return own if is_first and is_aligned and has_room else []

    def _uses_by_sibling(self, op: OrdinaryOp, uses: list[Use]) -> list[Use]:
        """Those of a kernel that reduces the same array, as the one that finds where a maximum is."""
        readers = [*(use.group.root for use in uses), *_outside_readers(op.result)]
        for other in users(op.source) if isinstance(op, Reduce) else ():
            group = next((group for group in reversed(self.groups) if group.root == other), None)
            if group and isinstance(other, Reduce) and other.axis == op.axis:
                own = [Use(group, _count(op.result))]
                is_first = all(self.place[reader] > self.place[other] for reader in readers)
                if is_first and len(group.stored) < MOST_RESULTS and not self._why_stored(op, own):
                    return own
        return []


def _outside_readers(array: ir.Value) -> Iterator[ir.OpView]:
    for use in array.uses:
        if is_plain_reshape(reader := use.owner.opview):
            yield from _outside_readers(reader.result)
        elif not isinstance(reader, OrdinaryOp) or (isinstance(reader, Update) and use.operand_number == 0):
            yield reader


def _read_by(op: OrdinaryOp) -> list[ir.Value]:
    return list(op.operands)[isinstance(op, Update) :]


def _work_of(root: OrdinaryOp) -> Size:
    """The elements that its kernel goes through."""
    return _count(root.source if isinstance(root, Update) else root.result)


def _count(array: ir.Value) -> Size:
    return element_count(ArrayType.of(array).shape)


def _is_once(use: Use, op: OrdinaryOp) -> bool:
    return are_equal(use.elements, _count(op.result))


def _is_narrow(use: Use) -> bool:
    """Whether it is a few numbers for each token, such as a gate for each head. A launch would cost more."""
    line = as_line(use.elements)
    return line is not None and line[1] <= NARROW_ROW


def _is_free(op: OrdinaryOp) -> bool:
    """Whether to repeat it costs less than to read its result."""
    is_cast = isinstance(op, Elementwise) and op.kind == "cast"
    is_widening = is_cast and dtype_of(op.operands[0]).bits <= op.type.dtype.bits
    return is_widening or isinstance(op, View) or _is_index_arithmetic(op.result)


def _is_index_arithmetic(array: ir.Value) -> bool:
    """A few integer steps on places and numbers alone, as for a mask or a shifted row."""
    arrays = [array]
    for each in arrays:
        op = producer(storage_of(each))
        is_plain = (isinstance(op, Elementwise) and op.kind not in COSTLY) or isinstance(
            op, View | Constant | Iota
        )
        if not is_plain or dtype_of(each).is_float or len(arrays) > INDEX_STEPS:
            return False
        arrays += storage_of(each).owner.operands
    return True


def _is_gathered_repeatedly(op: OrdinaryOp, use: Use) -> bool:
    """A transpose under a reduction or a broadcast, or a column that is added to each row."""
    if not isinstance(op, View):
        return False
    strides = [stride for extent, stride in zip(op.type.shape, op.strides, strict=True) if extent != 1]
    if not strides or strides[-1] in (0, 1):
        return False
    if 1 in strides:
        return bool(use.group.row_length) or not _is_once(use, op)
    return len(strides) == 1 and bool(use.moves) and not _is_once(use, op)


def _reads_with(group: Group, op: OrdinaryOp) -> set[ir.Value]:
    arrays = {
        array for array in map(storage_of, op.operands) if not isinstance(producer(array), Constant | Iota)
    }
    return group.reads - {op.result} | arrays


def _reduces_rows(op: OrdinaryOp) -> bool:
    is_last = isinstance(op, Reduce) and op.kind != "prod" and set(op.type.shape[op.axis :]) == {1}
    return is_last or isinstance(op, Scan)


def _row_length(op: OrdinaryOp) -> Size:
    return ArrayType.of(op.operands[0]).shape[op.axis if isinstance(op, Reduce) else -1]


def _suits_reduction(use: Use, op: Reduce) -> bool:
    """Otherwise every element of the reader would take a loop of its own."""
    if use.moves or not _reduces_rows(op):
        return not use.moves and _is_once(use, op)
    is_alike = use.group.row_length is None or are_equal(use.group.row_length, _row_length(op))
    return is_alike and (_is_once(use, op) or are_equal(use.elements, _count(op.source)))


def _suits_scan(use: Use, op: Scan) -> bool:
    is_alike = use.group.row_length is None or are_equal(use.group.row_length, _row_length(op))
    return is_alike and not use.moves and _is_once(use, op) and 0 not in op.type.shape


def _follows_reduction(array: ir.Value) -> bool:
    """Within a few elementwise steps, as a norm's scale does."""
    arrays = {array}
    for _ in range(NORM_STEPS):
        ops = {producer(storage_of(each)) for each in arrays}
        if any(isinstance(op, Reduce) for op in ops):
            return True
        arrays = {each for op in ops if isinstance(op, Elementwise) for each in op.operands}
    return False


def _moves_within_rows(group: Group, op: Elementwise) -> bool:
    """Whether each row of the kernel reads just one row of the op, as a rotary embedding does of a norm."""
    columns, count = Extent.of(op.type.shape[-1]), Extent.of(*op.type.shape)
    if (rows := count.over(columns)) is None or not are_equal(count.size, _work_of(group.root)):
        return False
    nest = Nest(
        rows, columns, [*group.reads, *map(storage_of, group.root.updated.values())], [group.root.result]
    )
    starts = {divmod(offset, columns)[0] for offset in nest.evaluated[op.result]}
    return len(starts) == 1 and starts.pop().variables <= {nest.row}


def _through(op: OrdinaryOp, array: ir.Value, use: Use) -> Use:
    """The use of `array` that one of `op` leads to."""
    if isinstance(op, Reduce):
        return Use(use.group, _count(array), use.moves if _reduces_rows(op) else (*use.moves, op))
    if isinstance(op, Scan | Assign) or (isinstance(op, Scatter) and op.is_unique):
        return use
    if isinstance(op, Gather) and array != op.source:
        return use
    if not isinstance(op, Elementwise):
        return use._replace(moves=(*use.moves, op))
    shape, own = op.type.shape, ArrayType.of(array).shape
    own = (1,) * (len(shape) - len(own)) + own
    last = max((axis for axis, extent in enumerate(own) if extent != 1), default=0)
    keeps_rows = all(extent != 1 or whole == 1 for extent, whole in zip(own[:last], shape, strict=False))
    is_of_row = keeps_rows and own[-1:] == (1,) != shape[-1:]
    if is_of_row and use.moves and _follows_reduction(array) and _moves_within_rows(use.group, op):
        return Use(use.group, _count(op.result))
    return use if keeps_rows else use._replace(moves=(*use.moves, (own, shape)))
