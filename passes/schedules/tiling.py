"""Tilings as rules: each entry has its legal values, given the entries before it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilegate.dialect.graph.arguments import either
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.ops import ArrayOp, error_at

Tiling: TypeAlias = dict[str, int]


class Rule(NamedTuple):
    values: Sequence[int]
    """The legal ones, the best first."""
    because: str

    def check(self, op: ArrayOp, key: str, value: object) -> None:
        if value not in self.values:
            raise self.refusal(op, key, value)

    def refusal(self, op: ArrayOp, key: str, value: object, note: str | None = None) -> CompileError:
        nearest = min(self.values, key=lambda legal: abs(legal - value) if isinstance(value, int) else 0)
        expected = f"expected {either(sorted(self.values))}, since {self.because}"
        help = f"the nearest legal value is {key} = {nearest}"
        return error_at(op, f"tiling: got {key} = {value!r}; {expected}", note, help)


class Stages(NamedTuple):
    """The rule of the entry `stages`, which comes last: from `least` to as many as fit into shared memory."""

    least: int = 2
    enough: int | None = None
    """More than these are legal, but no faster."""


Rules: TypeAlias = Mapping[str, Callable[..., Rule | Stages]]
"""Each is called with the entries before it as keywords."""


def one_of(values: Sequence[int], because: str) -> Callable[..., Rule]:
    """The rule of an entry that depends on no other."""
    return lambda **_: Rule(values, because)


def halving(best: int, least: int = 1) -> list[int]:
    """`best`, and then each smaller power of two down to `least`."""
    return [best, *(1 << bit for bit in reversed(range((best - 1).bit_length())) if 1 << bit >= least)]


def power_of_two_above(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << (max(size, 1) - 1).bit_length()
