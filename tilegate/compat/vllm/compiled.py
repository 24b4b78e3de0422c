"""Functions of tg operators that compile for the torch tensors that they are given."""

import inspect
import math
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, update_wrapper
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from tilegate.compiler import cache
from tilegate.compiler.driver import Pipeline
from tilegate.compiling import open_pipeline
from tilegate.dialect.ir.errors import CompileError
from tilegate.frontend.eager import target_for
from tilegate.module import Module
from tilegate.runtime.program import Program
from tilegate.runtime.saved import ptx_in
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
        """Traces such a call, and compiles it in the background."""
        named = dict(zip(self._names, arguments, strict=False))
        specs = {name: self._spec(name, tensor) for name, tensor in named.items() if tensor is not None}
        gpu = next(each for each in arguments if each is not None).device.index
        if (key := (gpu, *specs.items(), *constants.items())) not in self._modules:

            def traced(*arrays: Any) -> Any:
                given = dict.fromkeys(named) | dict(zip(specs, arrays, strict=True))
                return self._function(**given, **constants)

            parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in specs]
            vars(traced)["__signature__"] = inspect.Signature(parameters)  # errors then name the arguments
            target = target_for(self._names[0], gpu)
            pipeline = open_pipeline(update_wrapper(traced, self._function), [*specs.values()], target)
            self._modules[key] = ThreadPoolExecutor(1).submit(_load, pipeline, gpu)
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


def _load(pipeline: Pipeline, gpu: int | None) -> Module:
    program = cache.fetch(pipeline.identity, pipeline.target.name, partial(_build_apart, pipeline))
    if gpu is not None:
        program.stream_executor(gpu)  # the driver compiles too
    return Module(program, pipeline)


def _build_apart(pipeline: Pipeline) -> Program:
    """Passes hold the GIL, so they get a process. One from `multiprocessing` would import vLLM again."""
    with TemporaryDirectory(prefix="tilegate-") as folder:
        graph, built = Path(folder, f"{pipeline.name}.mlir"), Path(folder, "module.vmfb")
        graph.write_text(pipeline.text_at("graph"))
        command: list[str | Path] = [sys.executable, "-P", "-m", "tilegate", "compile", graph, "-o", built]
        if (process := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            raise CompileError(f"compiling {pipeline.name} failed", note=process.stderr)
        return Program(vmfb := built.read_bytes(), pipeline.name, ptx_in(vmfb))
