"""Turns a Python function of (gate, linear) into the text of `dialect.expressions`."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partialmethod, reduce
from typing import Any

from tilegate.dialect.expressions import OPERANDS
from tilegate.frontend.dispatch import as_name
from tilegate.runtime.errors import InputError

_MAX_POWER = 8
_CASTS = ("float", "to", "type_as")


class Term:
    """Stands for a number. Operators, and NumPy's and torch's functions of it, add steps."""

    dtype = "float32"
    """Every step is in f32, so a cast to that or back changes nothing."""

    def __init__(self, name: str, steps: list[str]) -> None:
        self._name, self._steps = name, steps

    def _step(self, function: str, *operands: Any) -> Term:
        self._steps.append(" ".join([function, *map(_spell, operands)]))
        return Term(f"%{len(self._steps) - 1}", self._steps)

    def _call(self, name: str, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Term:
        name = _SYNONYMS.get(name, name)
        if name in _CASTS and all(map(_is_f32, [*operands, *keywords.values()])):
            return self
        if OPERANDS.get(name) == len(operands) and not keywords:
            return self._step(name, *operands)
        if name not in _COMPOSITES:
            known = ", ".join(sorted([*OPERANDS, *_COMPOSITES]))
            raise InputError(f"activation: cannot trace this call of {name}; use operators, or {known}")
        return _COMPOSITES[name](*operands, **keywords)

    def _method(self, name: str, /, *operands: Any, **keywords: Any) -> Term:
        return self._call(name, (self, *operands), keywords)

    def _reflected(self, name: str, other: Any) -> Term:
        return self._call(name, (other, self), {})

    def __getattr__(self, name: str) -> Callable[..., Term]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *operands, **keywords: self._method(name, *operands, **keywords)

    def __array_ufunc__(self, function: Any, _: str, *operands: Any, **keywords: Any) -> Term:
        return self._call(function.__name__, operands, keywords)

    def __array_function__(self, function: Any, _: Any, operands: Any, keywords: Any) -> Term:
        return self._call(function.__name__, operands, keywords)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any = (), keywords: Any = None) -> Term:
        term = next(operand for operand in operands if isinstance(operand, Term))
        return term._call(function.__name__.removeprefix("special_"), operands, keywords or {})

    __add__ = __radd__ = partialmethod(_method, "add")
    __mul__ = __rmul__ = partialmethod(_method, "multiply")
    __sub__, __rsub__ = partialmethod(_method, "subtract"), partialmethod(_reflected, "subtract")
    __truediv__, __rtruediv__ = partialmethod(_method, "divide"), partialmethod(_reflected, "divide")
    __lt__, __gt__ = partialmethod(_method, "less"), partialmethod(_reflected, "less")
    __le__, __ge__ = partialmethod(_method, "less_equal"), partialmethod(_reflected, "less_equal")
    __neg__, __abs__ = partialmethod(_method, "negative"), partialmethod(_method, "absolute")
    __pow__ = partialmethod(_method, "power")

    def __eq__(self, other: object) -> Any:
        return self._step("multiply", self._method("less_equal", other), self._reflected("less_equal", other))

    def __ne__(self, other: object) -> Any:
        return self._step("subtract", 1, self == other)

    def __bool__(self) -> bool:
        raise InputError(
            "activation: its arguments have no values yet; use np.where or np.maximum, not if or max"
        )

    def __float__(self) -> float:
        raise InputError(
            "activation: its arguments have no values yet; use NumPy's or torch's functions, not math's"
        )


def as_activation(activation: Any) -> Any:
    """A name in lower case, or a function's steps."""
    if not callable(activation):
        return as_name(activation)
    steps: list[str] = []
    gate, linear = Term("gate", steps), Term("linear", steps)
    try:
        with suppress(ValueError):  # a built-in function has no signature
            inspect.signature(activation).bind(gate, linear)
    except TypeError:
        raise InputError(f"activation: got {activation!r}; expected a function of (gate, linear)") from None
    result = activation(gate, linear)
    if not isinstance(result, Term):
        raise InputError(f"activation: it returned {result!r}; expected a value made from gate or linear")
    gate._step("positive", result)
    return "; ".join(steps)


def _is_f32(operand: Any) -> bool:
    return isinstance(operand, Term) or str(operand).removeprefix("torch.") == Term.dtype


def _spell(operand: Any) -> str:
    if isinstance(operand, Term):
        return operand._name
    if not isinstance(operand, numbers.Real):
        raise InputError(
            f"activation: it uses a {type(operand).__name__}; expected only gate, linear and numbers"
        )
    return repr(float(operand))


def _clip(x: Any, min: Any = None, max: Any = None) -> Term:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _power(x: Any, exponent: Any) -> Term:
    if not isinstance(exponent, numbers.Real) or exponent not in range(1, _MAX_POWER + 1):
        raise InputError(f"activation: it uses a power other than 1 to {_MAX_POWER}; use exp, log or sqrt")
    return reduce(lambda a, b: a * b, [x] * round(exponent))


def _gelu(x: Any, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid()
    return x * (0.5 + 0.5 * (x * math.sqrt(0.5)).erf())


_SYNONYMS = {"abs": "absolute", "clamp": "clip", "expit": "sigmoid", "mul": "multiply", "pow": "power"}
_COMPOSITES: dict[str, Callable[..., Term]] = {
    "clip": _clip,
    "gelu": _gelu,
    "greater": lambda a, b: a > b,
    "greater_equal": lambda a, b: a >= b,
    "power": _power,
    "relu": lambda x, inplace=False: x.maximum(0),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "square": lambda x: x * x,
}
