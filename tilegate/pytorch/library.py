"""Every graph op as a `torch.library` custom op, whose fake implementation is the op's `infer`.

A plain eager call never comes here. One does when autograd, a compiler or a tracer has to see it.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_scalar

from tilegate.dialect import graph
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.symbolic import as_line
from tilegate.dialect.ir.types import ArrayType
from tilegate.frontend import eager, tracing
from tilegate.pytorch import gradients, inductor
from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import Spec

SYMBOLIC_ARITHMETIC = {**sizes.INTEGER_ARITHMETIC, "min": torch.sym_min, "max": torch.sym_max}
_BESIDE_UPDATES = 2
"""torch.compile takes no list from an op that writes, so such an op fills up this many results."""


class Arguments(NamedTuple):
    """All of a call but its tensors. A custom op takes it as JSON."""

    names: list[str]
    dynamic: dict[str, str]
    options: dict[str, Any]


class Operator:
    """`torch.ops.tilegate.NAME(inputs, arguments)`, and `NAME_(inputs, updated, arguments)` for updates."""

    def __init__(self, op: type[ArrayOp]) -> None:
        self.op, self.name = op, op.OPERATION_NAME
        self._result_names: dict[str, list[str]] = {}
        name = self.name.replace("tg.", "tilegate::")

        schema = "(Tensor[] inputs, str arguments) -> Tensor[]"
        self._pure = torch.library.custom_op(name, self._run, mutates_args=(), schema=schema)
        self._pure.register_fake(self._fake)
        gradients.register_missing(self._pure, self.name)

        def updating(implementation: Any) -> Any:
            def run(inputs: list[Tensor], updated: list[Tensor], arguments: str) -> tuple[Tensor, ...]:
                fresh = implementation([*inputs, *updated], arguments)
                return *fresh, *(updated[0].new_empty(0) for _ in range(_BESIDE_UPDATES - len(fresh)))

            return run

        results = ", ".join(["Tensor"] * _BESIDE_UPDATES)
        schema = f"(Tensor[] inputs, Tensor(a!)[] updated, str arguments) -> ({results})"
        self._updating = torch.library.custom_op(
            f"{name}_", updating(self._run), mutates_args=["updated"], schema=schema
        )
        self._updating.register_fake(updating(self._fake))

    def __call__(self, inputs: dict[str, Tensor], dynamic: dict[str, str], options: dict[str, Any]) -> Any:
        arguments = json.dumps([list(inputs), dynamic, options])
        if arguments not in self._result_names:
            self._result_names[arguments] = list(self._infer(list(inputs.values()), arguments))
        names = self._result_names[arguments]

        if updated := {name: inputs[name] for name in names if name in inputs}:
            gradients.refuse(f"{self.name}, which works in place,", inputs)
            inductor.protect_snapshots()
            read = {name: tensor for name, tensor in inputs.items() if name not in updated}
            arguments = json.dumps([[*read, *updated], dynamic, options])
            fresh = iter(self._updating(list(read.values()), list(updated.values()), arguments))
        else:
            fresh = iter(self._pure(list(inputs.values()), arguments))
        results = tuple(updated[name] if name in updated else next(fresh) for name in names)
        return results if len(results) > 1 else results[0]

    def _run(self, inputs: list[Tensor], arguments: str) -> list[Tensor]:
        names, dynamic, options = _parse(arguments)
        op_name, given = self.op.__name__, dict(zip(names, inputs, strict=True))
        if (returned := eager.repeat(op_name, given, options)) is None:
            returned = eager.run(op_name, given, dynamic, options)
        results = returned if isinstance(returned, tuple) else [returned]
        return [result for result in results if not any(result is tensor for tensor in inputs)]

    def _fake(self, inputs: list[Tensor], arguments: str) -> list[Tensor]:
        names, dynamic, _ = _parse(arguments)
        symbols: dict[str, Any] = {}
        for name, tensor in zip(names, inputs, strict=True):
            for axis, extent in zip(dynamic.get(name, "").split(), tensor.shape, strict=False):
                if line := as_line(sizes.parse(axis)):
                    symbol, slope, offset = line
                    value = (extent - offset) // slope
                    guard_or_false(
                        symbols.setdefault(symbol, value) == value
                    )  # tells torch that they are one
        return [
            inputs[0].new_empty(
                [sizes.evaluate(size, symbols, SYMBOLIC_ARITHMETIC) for size in result.shape],
                dtype=arrays.torch_dtype(result.dtype.name),
            )
            for name, result in self._infer(inputs, arguments).items()
            if name not in names
        ]

    def _infer(self, inputs: Sequence[Tensor], arguments: str) -> dict[str, ArrayType]:
        """Over the symbols of an eager run. Reading any other size makes torch.compile fix it too."""
        names, dynamic, options = _parse(arguments)
        types = {}
        for name, tensor in zip(names, inputs, strict=True):
            symbols = dynamic.get(name, "").split()[: tensor.ndim]
            shape: list[int | str] = [*symbols, *map(int, tensor.shape[len(symbols) :])]
            try:
                types[name] = tracing.array_type(Spec(shape, tensor.dtype))
            except InputError as problem:
                raise InputError(f"{name}: {problem}") from None
        tracing.check(self.op.__name__, types, options)
        return self.op.infer(types, options)


@cache
def _parse(arguments: str) -> Arguments:
    return Arguments(*json.loads(arguments))


_OPERATORS: dict[str, Operator] = {}
_registering = threading.Lock()


def _register_operators() -> None:
    """All that have been defined by now. A script may define more after this module is loaded."""
    with _registering:
        for name, op in graph.operators().items():
            if name not in _OPERATORS:
                _OPERATORS[name] = Operator(op)


_register_operators()


def graph_op(custom_op: Any) -> type[ArrayOp]:
    """The op that `torch.ops.tilegate.NAME` or `NAME_` stands for."""
    name = custom_op.name().replace("tilegate::", "tg.").removesuffix("_")
    return next(operator.op for operator in _OPERATORS.values() if operator.name == name)


@torch.compiler.allow_in_graph
def call(
    op_name: str, given: Mapping[str, Any], dynamic: Mapping[str, str], options: Mapping[str, Any]
) -> Any:
    """`eager.run` by way of torch's dispatcher. The first of `given` is a tensor."""
    first = next(iter(given.values()))
    inputs = {
        name: array if isinstance(array, Tensor) else arrays.like(first, arrays.adopt(name, array))
        for name, array in given.items()
    }
    gradients.refuse_tangents(inputs)
    plain = {
        name: value if isinstance(value, str) else guard_scalar(value) for name, value in options.items()
    }
    if op_name not in _OPERATORS:
        _register_operators()
    return _OPERATORS[op_name](inputs, dict(dynamic), plain)
