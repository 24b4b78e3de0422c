"""Functions of tg operators that compile at their first call on torch tensors."""

import inspect
import math
from collections.abc import Callable, Collection
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor

from tilegate.compiling import compile
from tilegate.frontend.eager import target_for
from tilegate.module import Module
from tilegate.runtime.spec import VECTOR_BYTES, Spec


def compiled(*, strided: Collection[str] = (), **dynamic: str) -> Callable[[Callable[..., Any]], Any]:
    """`dynamic` names the leading axes that vary between calls, as in x="T". The rows of `strided` lie apart.

    The function takes tensors, any of which may be None, and then constants by keyword. Nothing else about a
    call causes a compile, so one that warms up serves all traffic.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        names, modules = list(inspect.signature(function).parameters), dict[object, Module]()

        def type_of(name: str, tensor: Tensor) -> tuple[Any, ...]:
            symbols = dynamic.get(name, "").split()
            shape = *symbols, *tensor.shape[len(symbols) :]
            if name not in strided:
                return shape, tensor.dtype
            alignment = math.gcd(VECTOR_BYTES, tensor.data_ptr(), tensor.stride(0) * tensor.itemsize)
            return shape, tensor.dtype, (0,), alignment

        def call(*tensors: Tensor | None, **constants: Any) -> Any:
            given = {name: each for name, each in zip(names, tensors, strict=False) if each is not None}
            types, device = tuple(map(type_of, given, given.values())), given[names[0]].device
            if (key := (device, *given, types, *constants.items())) not in modules:
                bound = partial(function, **dict.fromkeys(names[: len(tensors)]), **constants)
                target = target_for(names[0], device.index)
                traced = _taking(list(given), update_wrapper(bound, function))
                modules[key] = compile(traced, *(Spec(*each) for each in types), target=target)
            return modules[key](*given.values())

        return update_wrapper(call, function)

    return decorate


def _taking(names: list[str], function: Callable[..., Any]) -> Callable[..., Any]:
    """With just these parameters, which then name the module's arguments."""

    def positional(*arrays: Any) -> Any:
        return function(**dict(zip(names, arrays, strict=True)))

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    vars(positional)["__signature__"] = inspect.Signature(parameters)
    return update_wrapper(positional, function)
