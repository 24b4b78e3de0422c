"""What one element of a fused kernel's result is."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tilegate.dialect.ir.dtypes import DType
from tilegate.passes.schedules.fused.indices import Index, Indirect, Node, Variable


@dataclass(frozen=True, eq=False)
class Expression(Node):
    dtype: DType


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    spelling: str
    """Text, since a NaN does not equal itself and the two zeros do."""


@dataclass(frozen=True, eq=False)
class Position(Expression):
    index: Index


@dataclass(frozen=True, eq=False)
class Load(Expression):
    array: int
    """Its number among the kernel's inputs."""
    offset: Index


@dataclass(frozen=True, eq=False)
class Call(Expression):
    function: str
    operands: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Reduction(Expression):
    """Over a row's columns, or else over a variable of its own in a serial loop."""

    kind: str
    source: Expression
    over: Variable

    @cached_property
    def variables(self) -> frozenset[Variable]:
        return self.source.variables - {self.over}


@dataclass(frozen=True, eq=False)
class RunningSum(Expression):
    """Along a row, up to its `column`."""

    source: Expression
    column: Variable


@dataclass(frozen=True, eq=False)
class Segments(Expression):
    """A result's elements in the same column of each segment of its row."""

    parts: tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Write(Expression):
    """A scatter's element, which goes to `offset` of an input unless `place` is out of range."""

    array: int
    offset: Index
    place: Indirect | None
    value: Expression
    combine: str | None
    over: Variable | None
    """That of the loop, if entries must take effect in order."""


def nodes_of(roots: Iterable[Node]) -> Iterator[Node]:
    """Each once."""
    pending, seen = list(roots), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += node.children
