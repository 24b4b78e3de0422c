"""Evaluates size formulas. A Spec's and a saved plan's are integers and symbols under + - * // min max."""

import ast
from collections.abc import Callable, Iterable, Mapping

_FUNCTIONS = {"min": min, "max": max}
_COMPILERS_FUNCTIONS = {"ceil_div": lambda size, step: (size + step - 1) // step}
_SCOPE = {"__builtins__": {}, **_FUNCTIONS, **_COMPILERS_FUNCTIONS}


def is_valid(text: str, *, from_compiler: bool = False) -> bool:
    """The compiler's own formulas may also use `ceil_div` and guards, as in `N if T > 16 else 0`."""

    def visit(node: ast.expr) -> bool:
        match node:
            case ast.Constant(value=int()):
                return True
            case ast.Name(id=name):
                return name not in _FUNCTIONS and name.isascii()
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv(), right):
                return visit(left) and visit(right)
            case ast.Call(func=ast.Name(id=name), args=[left, right], keywords=[]):
                is_known = name in _FUNCTIONS or (from_compiler and name in _COMPILERS_FUNCTIONS)
                return is_known and visit(left) and visit(right)
            case ast.Compare() | ast.BoolOp() | ast.IfExp() if from_compiler:
                return all(visit(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
        return False

    try:
        return text == text.strip() and visit(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError):
        return False


def evaluator(sizes: Iterable[int | str]) -> Callable[[Mapping[str, int]], list[int]]:
    """A function from the symbols' values to those of all `sizes`, as fast as Python can be."""
    texts = list(map(str, sizes))
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    code = compile("[" + "".join(f"{_checked(text)}," for text in places) + "]", "<sizes>", "eval")
    order = list(map(places.__getitem__, texts))
    return lambda symbols: list(map(eval(code, _SCOPE, symbols).__getitem__, order))


def deriver(derived: Mapping[str, str]) -> Callable[[Mapping[str, int]], dict[str, int]]:
    """A function that gives the symbols with the `derived` ones added, in their order."""
    lines = (f"{_checked(name)} = {_checked(formula)}\n" for name, formula in derived.items())
    code = compile("".join(lines), "<sizes>", "exec")

    def derive(symbols: Mapping[str, int]) -> dict[str, int]:
        exec(code, _SCOPE, known := dict(symbols))
        return known

    return derive


def _checked(text: str) -> str:
    if not is_valid(text, from_compiler=True):
        raise ValueError(f"{text!r} is not a size formula")
    return f"({text}\n)"
