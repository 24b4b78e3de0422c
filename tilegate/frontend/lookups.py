"""Checks of the indices that a program looks up. Kernels clamp them, and return one that is out of range."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph import builders
from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.builders import elementwise, shape_of
from tilegate.dialect.graph.ordinary import Elementwise, Iota, Reduce
from tilegate.dialect.ir.dtypes import i64
from tilegate.dialect.ir.locations import source_line
from tilegate.dialect.ir.ops import producer
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import are_equal
from tilegate.runtime.plan import ALL_IN_RANGE


class Check(NamedTuple):
    noted: ir.Value
    fields: dict[str, str]
    """Those of a `plan.IndexCheck`."""

    @staticmethod
    def of(indices: ir.Value, least: Size, length: Size, place: str) -> "Check":
        """It notes i64[1]: an index that is out of range, or else `ALL_IN_RANGE`."""
        wide = builders.cast(indices, i64)
        is_inside = elementwise(
            "and", elementwise("less_equal", least, wide), elementwise("less", wide, length)
        )
        each = elementwise("where", is_inside, ALL_IN_RANGE, elementwise("maximum", wide, ALL_IN_RANGE + 1))
        noted = builders.reshape(builders.reduce("max", each, range(len(shape_of(each)))), [1])
        return Check(noted, {"place": place, "expected": f"one within an axis of length {length}"})


_checks: ContextVar[dict[object, Check]] = ContextVar("checks")


@contextmanager
def collecting() -> Iterator[dict[object, Check]]:
    token = _checks.set({})
    try:
        yield _checks.get()
    finally:
        _checks.reset(token)


def note(indices: ir.Value, length: Size) -> None:
    """Of a traced function, where an index may count from the end."""
    if 0 in shape_of(indices) or _counts_within(indices, length):
        return
    if (key := (indices, length)) not in (checks := _checks.get()):
        checks[key] = Check.of(indices, 0 - length, length, source_line(ir.Location.current) or "index")


def _counts_within(indices: ir.Value, length: Size) -> bool:
    match op := producer(storage_of(indices)):
        case Elementwise() if op.kind == "cast" and op.type.dtype == i64:
            return _counts_within(op.operands[0], length)
        case Iota():
            return are_equal(shape_of(op.result)[0], length)
        case Reduce() if op.kind.startswith("arg"):
            return are_equal(shape_of(op.source)[op.axis], length)
    return False
