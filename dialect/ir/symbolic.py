"""Reasoning about size formulas. What cannot be proved for all values of the symbols is not claimed."""

import ast
import math
from collections.abc import Iterable
from functools import lru_cache

from tilegate.dialect.ir import polynomials, sizes
from tilegate.dialect.ir.sizes import Formula, Size

_PROBE = 2**20
"""Where a size is evaluated to guess its simpler form. A divisor such as `N - 1` is not zero there."""


def _subtract(a: Size, b: Size) -> Size:
    """A negative number has no spelling of its own."""
    return Formula(f"{a} - {b}") if isinstance(a, int) and isinstance(b, int) and a < b else a - b


_SPELLING = {**sizes.INTEGER_ARITHMETIC, "Sub": _subtract, "min": sizes.minimum, "max": sizes.maximum}


def symbols_in(size: Size) -> list[str]:
    return list(_symbols_in(size))


@lru_cache(maxsize=1024)
def _symbols_in(size: Size) -> list[str]:
    nodes = list(ast.walk(ast.parse(str(size))))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    return sorted({node.id for node in nodes if isinstance(node, ast.Name) and node not in functions})


@lru_cache(maxsize=1024)
def as_arithmetic(size: Size) -> Size:
    """The same size in `+ - * //`, `min` and `max` alone, as a saved plan spells it."""
    if not any(mark in str(size) for mark in ("<", ">", "ceil_div(")):
        return size
    spelled: Size = sizes.evaluate(size, {name: Formula(name) for name in symbols_in(size)}, _SPELLING)
    return spelled


@lru_cache(maxsize=1024)
def are_equal(a: Size, b: Size) -> bool:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    difference = Formula(f"({_without_sign(a)}) - ({_without_sign(b)})")
    return polynomials.is_zero(difference, symbols_in(difference))


@lru_cache(maxsize=1024)
def as_line(size: Size) -> tuple[str, int, int] | None:
    """The symbol, slope and offset of a size such as `N * 2 + 1`; None for any other."""
    names = symbols_in(size)
    if len(names) != 1:
        return None
    here, next_on = (sizes.evaluate(size, {names[0]: value}) for value in (_PROBE, _PROBE + 1))
    line = names[0], next_on - here, here - (next_on - here) * _PROBE
    return line if line[1] > 0 and are_equal(size, _spell(*line)) else None


@lru_cache(maxsize=1024)
def simplify(size: Size) -> Size:
    """`N + 1 - 1` as `N`, and `T * 64 // T` as 64."""
    guess = sizes.evaluate(size, dict.fromkeys(symbols_in(size), _PROBE))
    if are_equal(size, guess):
        return int(guess)
    line = as_line(size)
    return _spell(*line) if line else size


def element_count(shape: Iterable[Size]) -> Size:
    extents = list(shape)
    count: Size = math.prod(extent for extent in extents if isinstance(extent, int))
    for extent in extents:
        if isinstance(extent, Formula):
            count = count * extent if sizes.is_guard(extent) else extent * count
    return count


def _without_sign(size: Size) -> Size:
    return _subtract(0, -size) if isinstance(size, int) and size < 0 else size


def _spell(name: str, slope: int, offset: int) -> Size:
    scaled = Formula(name) * slope
    return scaled + offset if offset > 0 else scaled - -offset
