"""The arguments of @main, to which a model may add while it is traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from tilegate.frontend import tracing
from tilegate.pytorch.importer.aliasing import Traced
from tilegate.pytorch.importer.symbols import Symbols
from tilegate.pytorch.importer.tracer import Tracer
from tilegate.runtime import arrays
from tilegate.runtime.spec import Spec


class Arguments:
    def __init__(self, tracer: Tracer, symbols: Symbols) -> None:
        self._tracer, self._symbols = tracer, symbols
        self.tensors: dict[str, Traced] = {}
        self.specs: dict[Node, tuple[str, Spec]] = {}

    def add(self, name: str, spec: Spec) -> Traced:
        if name not in self.tensors:
            shape = list(map(self._symbols.extent, tracing.array_type(spec).shape))
            dtype = torch.uint8 if spec.is_unsigned else arrays.torch_dtype(spec.dtype)
            self.tensors[name] = tensor = self._tracer.argument(shape, dtype)
            self.specs[tensor.node] = name, spec
        return self.tensors[name]

    @contextmanager
    def open(self) -> Iterator[None]:
        token = _open.set(self)
        try:
            yield
        finally:
            _open.reset(token)


_open: ContextVar[Arguments] = ContextVar("arguments")


def argument(name: str, spec: Spec) -> torch.Tensor:
    """From within a `forward` that is being traced. The same name gives the same tensor."""
    with _disable_current_modes():
        return _open.get().add(name, spec)
