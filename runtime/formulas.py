"""Evaluates the size formulas of a launch plan: integers and symbols under + - * // min max."""

import ast
from collections.abc import Callable, Iterable, Mapping

_FUNCTIONS = {"min": min, "max": max}


def is_valid(text: str) -> bool:
    def visit(node: ast.expr) -> bool:
        match node:
            case ast.Constant(value=int()):
                return True
            case ast.Name(id=name):
                return name not in _FUNCTIONS and name.isascii()
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv(), right):
                return visit(left) and visit(right)
            case ast.Call(func=ast.Name(id="min" | "max"), args=[left, right], keywords=[]):
                return visit(left) and visit(right)
        return False

    try:
        return text == text.strip() and visit(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError):
        return False


def evaluator(sizes: Iterable[int | str]) -> Callable[[Mapping[str, int]], list[int]]:
    """A function from the symbols' values to those of all `sizes`, as fast as Python can be."""
    texts = list(map(str, sizes))
    for text in texts:
        if not is_valid(text):
            raise ValueError(f"{text!r} is not a size formula")
    code = compile("[" + "".join(f"({text}\n)," for text in texts) + "]", "<sizes>", "eval")
    scope = {"__builtins__": {}, **_FUNCTIONS}
    return lambda symbols: eval(code, scope, symbols)
