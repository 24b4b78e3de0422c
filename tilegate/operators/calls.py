"""Hands an operator's arguments to the tracer, or to an eager run."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilegate import eager
from tilegate.runtime.errors import InputError

Array = Any
"""A NumPy array, a torch tensor, another DLPack array, or an array that is being traced."""


def call(
    op_name: str,
    required: Mapping[str, Any],
    optional: Mapping[str, Any],
    dynamic: Mapping[str, str],
    **options: Any,
) -> Any:
    """`dynamic` names the first axis of each input that may change from one eager call to the next."""
    inputs = {**required, **{name: array for name, array in optional.items() if array is not None}}
    options = {name: value for name, value in options.items() if value is not None}
    for name, value in options.items():
        if not isinstance(value, str | int | float):
            raise InputError(f"{name}: got a {type(value).__name__}; expected one plain Python value")
    tracing = sys.modules.get("tilegate.tracing")
    if tracing and tracing.Traced in map(type, inputs.values()):
        results = tracing.apply(op_name, inputs, options)
        return tuple(results) if len(results) > 1 else results[0]
    return eager.run(op_name, inputs, dynamic, options)


def not_yet(**arguments: tuple[Any, Any]) -> None:
    for name, (value, default) in arguments.items():
        if value is not default and not (isinstance(value, numbers.Real) and value == default):
            got = repr(value) if isinstance(value, str | numbers.Real) else f"a {type(value).__name__}"
            raise InputError(f"{name}: got {got}, which is not supported yet; leave it at {default!r}")


# Each gives an option its plain Python type, and leaves a wrong one for the op to describe.


def as_name(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def as_integer(value: Any) -> Any:
    return int(value) if isinstance(value, np.integer) else value


def as_real(value: Any) -> Any:
    return float(value) if isinstance(value, int | np.integer | np.floating) else value


def as_flag(value: Any) -> Any:
    return bool(value) if isinstance(value, np.bool_ | int) and value in (0, 1) else value
