"""Functions of tg operators that compile for the torch tensors that they are given."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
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
        self._modules: dict[object, Future[Module]] = {}
        self._repeats: dict[object, Callable[..., Any] | None] = {}

    def __call__(self, *arguments: Tensor | None, **constants: Any) -> Any:
        """Of the layers of one step, only the first has its arguments checked."""
        tensors = [each for each in arguments if each is not None]
        layouts = (None if each is None else (each.shape, each.stride(), each.dtype) for each in arguments)
        key = tensors[0].device, *layouts, *constants.items()
        if (repeat := self._repeats.get(key)) and (returned := repeat(tensors)) is not None:
            return returned
        module = self.prepare(*arguments, **constants).result()
        returned = module(*tensors)
        if len(self._repeats) >= _MOST_REPEATS:
            self._repeats.clear()
        self._repeats[key] = module._program.repeat_of(tensors, tensors[0].device.index, returned)
        return returned

    def prepare(self, *arguments: Tensor | None, **constants: Any) -> Future[Module]:
        """Compiles such a call in a thread. Half the work is IREE's and the driver's, without the GIL."""
        named = {name: each for name, each in zip(self._names, arguments, strict=False) if each is not None}
        specs = {name: self._spec(name, tensor) for name, tensor in named.items()}
        gpu = named[self._names[0]].device.index
        if (key := (gpu, *specs.items(), *constants.items())) not in self._modules:
            function = partial(self._function, **dict.fromkeys(self._names[: len(arguments)]), **constants)
            self._modules[key] = ThreadPoolExecutor(1).submit(self._load, function, specs, gpu)
        return self._modules[key]

    def _load(self, function: Callable[..., Any], specs: Mapping[str, Spec], gpu: int | None) -> Module:
        def traced(*arrays: Any) -> Any:
            return function(**dict(zip(specs, arrays, strict=True)))

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in specs]
        vars(traced)["__signature__"] = inspect.Signature(parameters)  # errors then name the arguments
        target = target_for(self._names[0], gpu)
        module = compile(update_wrapper(traced, self._function), *specs.values(), target=target)
        if gpu is not None:
            module._program.stream_executor(gpu)
        return module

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
