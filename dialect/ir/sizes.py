"""Sizes that are known only at run time, as formulas over named symbols.

A formula is Python text over integers and symbols with `+ - * //`, `min`, `max` and `ceil_div`.
A *guard*, such as `T > 16 and N <= 4`, is a formula that is 1 where it holds and else 0. So
`1 - guard` negates it, `guard * other_guard` needs both, and `size * guard` is `size if guard else 0`.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from math import prod
from typing import Any, TypeAlias


@dataclass(frozen=True)
class Formula:
    text: str

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else Formula(f"{_term(self)} + {_term(other)}")

    def __sub__(self, other: Size) -> Size:
        return self if other == 0 else Formula(f"{_term(self)} - {_grouped(other)}")

    def __rsub__(self, other: int) -> Size:
        if other == 1 and is_guard(self):
            return _negation(self)
        return Formula(f"{other} - {_grouped(self)}")

    def __rfloordiv__(self, other: int) -> Size:
        return Formula(f"{other} // {_grouped(self)}")

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        for size, guard in (self, other), (other, self):
            if is_guard(guard):
                return 0 if size == 0 else _guarded(size, guard)
        return Formula(f"{_grouped(self)} * {_grouped(other)}")

    def __floordiv__(self, other: Size) -> Size:
        return self if other == 1 else Formula(f"{_grouped(self)} // {_grouped(other)}")

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        return self.text


Size: TypeAlias = int | Formula
Arithmetic: TypeAlias = Mapping[str, Callable[[Any, Any], Any]]

CORES = Formula("_cores")
"""How many blocks the device runs side by side: its SMs, compute units or worker threads."""

INTEGER_ARITHMETIC: Arithmetic = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "FloorDiv": operator.floordiv,
    "min": min,
    "max": max,
}

_OPPOSITES: dict[type, str] = {ast.Lt: ">=", ast.GtE: "<", ast.Gt: "<=", ast.LtE: ">"}


def parse(text: str | int) -> Size:
    return int(text) if str(text).isdigit() else Formula(str(text))


def minimum(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else Formula(f"min({a}, {b})")


def maximum(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else Formula(f"max({a}, {b})")


def at_most(size: Size, limit: Size) -> Size:
    """The guard `size <= limit`. A constant goes to the right, and `T * 8 <= 2048` becomes `T <= 256`."""
    if isinstance(limit, int):
        if isinstance(size, int):
            return int(size <= limit)
        base, scale = _scaled(size)
        return Formula(f"{_term(base)} <= {limit // scale}")
    if isinstance(size, int):
        base, scale = _scaled(limit)
        return Formula(f"{_term(base)} >= {ceil_div(size, scale)}")
    return Formula(f"{_term(size)} <= {_term(limit)}")


def any_of(*guards: Size) -> Size:
    return 1 - prod(1 - guard for guard in guards)


def is_guard(size: Size) -> bool:
    return _is_guard(_tree(size))


def ceil_div(size: Any, step: Any) -> Any:
    """Works on integers, formulas and the run-time scalars of a tile program alike."""
    if isinstance(size, Formula) or isinstance(step, Formula):
        return size if step == 1 else Formula(f"ceil_div({size}, {step})")
    return step.steps_in(size) if hasattr(step, "steps_in") else (size + (step - 1)) // step


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def evaluate(size: Size, symbols: Mapping[str, Any], arithmetic: Arithmetic = INTEGER_ARITHMETIC) -> Any:
    """The value of `size`. Another `arithmetic` can emit code in place of computing."""
    add, subtract, multiply, divide, least, most = (arithmetic[name] for name in INTEGER_ARITHMETIC)

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name) if name in symbols:
                return symbols[name]
            case ast.BinOp(left, op, right) if type(op).__name__ in arithmetic:
                return arithmetic[type(op).__name__](visit(left), visit(right))
            case ast.Call(func=ast.Name(id="min" | "max" as name), args=[left, right]):
                return arithmetic[name](visit(left), visit(right))
            case ast.Call(func=ast.Name(id="ceil_div"), args=[left, right]):
                step = visit(right)
                return divide(add(visit(left), subtract(step, 1)), step)
            case ast.Compare(left, [relation], [right]) if _is_guard(node):
                low, high = map(
                    visit, (left, right) if isinstance(relation, ast.Lt | ast.LtE) else (right, left)
                )
                beyond = high if isinstance(relation, ast.Lt | ast.Gt) else add(high, 1)
                return most(0, least(1, subtract(beyond, low)))
            case ast.BoolOp(connective, guards) if _is_guard(node):
                return reduce(multiply if isinstance(connective, ast.And) else most, map(visit, guards))
            case ast.IfExp(guard, body, ast.Constant(value=0)) if _is_guard(guard):
                return multiply(visit(body), visit(guard))
        raise ValueError(f"cannot evaluate {ast.unparse(node)!r} in the size {size}")

    return size if isinstance(size, int) else visit(_tree(size))


@lru_cache(maxsize=1024)
def _tree(size: Size) -> ast.expr:
    return ast.parse(str(size), mode="eval").body


def _parts(size: Size) -> list[Size]:
    """The operands of the outermost operation, as they are spelled."""
    nodes = [node for node in ast.iter_child_nodes(_tree(size)) if isinstance(node, ast.expr)]
    return [parse(ast.get_source_segment(str(size), node) or "") for node in nodes]


def _is_guard(tree: ast.expr) -> bool:
    if isinstance(tree, ast.BoolOp):
        return all(map(_is_guard, tree.values))
    return isinstance(tree, ast.Compare) and len(tree.ops) == 1 and type(tree.ops[0]) in _OPPOSITES


def _negation(guard: Size) -> Formula:
    tree, parts = _tree(guard), _parts(guard)
    if isinstance(tree, ast.Compare):
        return Formula(f" {_OPPOSITES[type(tree.ops[0])]} ".join(map(_term, parts)))
    return _joined("and" if _is_disjunction(guard) else "or", *map(_negation, parts))


def _guarded(size: Size, guard: Size) -> Formula:
    if is_guard(size):
        return _joined("and", size, guard)
    match _tree(size), _parts(size):
        case ast.IfExp(), [earlier, body, 0]:
            return _guarded(body, _guarded(earlier, guard))
    return Formula(f"{_term(size)} if {guard} else 0")


def _joined(connective: str, *guards: Size) -> Formula:
    texts = (
        f"({guard})" if connective == "and" and _is_disjunction(guard) else str(guard) for guard in guards
    )
    return Formula(f" {connective} ".join(texts))


def _is_disjunction(guard: Size) -> bool:
    return isinstance(getattr(_tree(guard), "op", None), ast.Or)


def _scaled(size: Size) -> tuple[Size, int]:
    """`T * 8` as T and 8."""
    match _tree(size):
        case ast.BinOp(_, ast.Mult(), ast.Constant(value=int(scale))) if scale > 0:
            base, inner = _scaled(_parts(size)[0])
            return base, inner * scale
    return size, 1


def _term(size: Size) -> str:
    """As an operand of `+` or of a comparison."""
    return f"({size})" if isinstance(_tree(size), ast.Compare | ast.BoolOp | ast.IfExp) else str(size)


def _grouped(size: Size) -> str:
    """As an operand of `*`."""
    return f"({size})" if isinstance(_tree(size), ast.BinOp) else _term(size)
