"""Functions of tg operators that compile at their first call on torch tensors."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor

from tilegate.compiling import compile
from tilegate.frontend.eager import target_for
from tilegate.module import Module
from tilegate.runtime.spec import VECTOR_BYTES, Spec

_MOST_REPEATS = 4096


def compiled(*, strided: Collection[str] = (), **dynamic: str) -> Callable[[Callable[..., Any]], "Compiled"]:
    """`dynamic` names the leading axes that vary between calls, as in x="T". The rows of `strided` lie apart.

    The function takes tensors, any of which may be None, and then constants by keyword. Nothing else about a
    call causes a compile, so one that warms up serves all traffic.
    """
    return partial(Compiled, strided=strided, dynamic=dynamic)


class Compiled:
    def __init__(
        self, function: Callable[..., Any], strided: Collection[str], dynamic: Mapping[str, str]
    ) -> None:
        self._function, self._strided, self._dynamic = function, strided, dynamic
        self._names = list(inspect.signature(function).parameters)
        self._modules: dict[object, Module] = {}
        self._repeats: dict[object, Callable[..., Any] | None] = {}

    def __call__(self, *arguments: Tensor | None, **constants: Any) -> Any:
        """Of the layers of one step, only the first has its arguments checked."""
        tensors = [each for each in arguments if each is not None]
        layouts = (None if each is None else (each.shape, each.stride(), each.dtype) for each in arguments)
        key = tensors[0].device, *layouts, *constants.items()
        if (repeat := self._repeats.get(key)) and (returned := repeat(tensors)) is not None:
            return returned
        named, gpu = dict(zip(self._names, arguments, strict=False)), tensors[0].device.index
        module = self._module(named, constants, target_for(self._names[0], gpu))
        returned = module(*tensors)
        if len(self._repeats) >= _MOST_REPEATS:
            self._repeats.clear()
        self._repeats[key] = module._program.repeat_of(tensors, gpu, returned)
        return returned

    def _module(
        self, arguments: Mapping[str, Tensor | None], constants: Mapping[str, Any], target: str
    ) -> Module:
        specs = {name: self._spec(name, tensor) for name, tensor in arguments.items() if tensor is not None}
        if (key := (target, *specs.items(), *constants.items())) not in self._modules:

            def traced(*arrays: Any) -> Any:
                return self._function(
                    **dict.fromkeys(arguments) | dict(zip(specs, arrays, strict=True)), **constants
                )

            parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in specs]
            vars(traced)["__signature__"] = inspect.Signature(parameters)  # errors then name the arguments
            self._modules[key] = compile(
                update_wrapper(traced, self._function), *specs.values(), target=target
            )
        return self._modules[key]

    def _spec(self, name: str, tensor: Tensor) -> Spec:
        symbols = self._dynamic.get(name, "").split()
        shape = *symbols, *tensor.shape[len(symbols) :]
        if name not in self._strided:
            return Spec(shape, tensor.dtype)
        return Spec(
            shape,
            tensor.dtype,
            [0],
            math.gcd(VECTOR_BYTES, tensor.data_ptr(), tensor.stride(0) * tensor.itemsize),
        )
