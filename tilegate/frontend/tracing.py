"""Turns a Python function of tg operators into the "graph" stage, by calling it on tracers."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
from iree.compiler import ir

from tilegate.dialect import graph
from tilegate.dialect.graph import builders
from tilegate.dialect.graph.builders import Operand
from tilegate.dialect.graph.ordinary import View
from tilegate.dialect.ir import dtypes, sizes
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.ops import MAIN, ArrayOp, create, new_context, producer, to_attribute
from tilegate.dialect.ir.sizes import Formula, Size
from tilegate.dialect.ir.symbolic import element_count, simplify, symbols_in
from tilegate.dialect.ir.types import ArrayType
from tilegate.frontend import lookups
from tilegate.frontend.array_methods import ArrayMethods, Builder
from tilegate.frontend.hooks import Tracer, Transposed
from tilegate.lowering.host.signature import INDEX_CHECKS, NAME, RETURNS_TUPLE, allow_strides
from tilegate.runtime import formulas
from tilegate.runtime.arrays import spec_of
from tilegate.runtime.errors import InputError
from tilegate.runtime.quantized import arrays_in, formats_of, gather, spread
from tilegate.runtime.spec import Spec


class Traced(Tracer, ArrayMethods):
    """An array inside `compile`: it has a shape and a type, but no values."""

    def __init__(self, value: ir.Value, *, may_be_argument: bool = True) -> None:
        self._own, self._type, self._may_be_argument = value, ArrayType.of(value), may_be_argument
        self.shape = self._type.shape

    @property
    def _value(self) -> ir.Value:
        return self._own

    @property
    def dtype(self) -> str:
        return self._type.dtype.name

    @property
    def T(self) -> Transposed:
        return Transposed(self)

    def record(self, op_name: str, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        results = apply(op_name, inputs, options)
        return tuple(results) if len(results) > 1 else results[0]

    def reshape(self, *shape: Any) -> Traced:
        """Sizes are integers, sizes from a `.shape`, names of dynamic sizes, and at most one -1."""
        wanted = list(map(_as_size, shape[0] if shape and isinstance(shape[0], tuple | list) else shape))
        if wanted.count(-1) == 1 and 0 not in wanted:
            rest = element_count(size for size in wanted if size != -1)
            wanted[wanted.index(-1)] = simplify(Formula(f"({element_count(self.shape)}) // ({rest})"))
        first = self._value

        def reshaped(x: ir.Value) -> ir.Value:
            if x != first and isinstance(producer(first), View):
                raise self.unsupported(
                    "a write meets a reshaped slice, which NumPy may or may not have copied"
                )
            return builders.reshape(x, wanted)

        return self.view(reshaped)

    def build(self, builder: Builder, *operands: Any) -> Traced:
        values = [_number_or_value(operand) for operand in operands]
        with _as_input_error(), _location(*_users_line()):
            return Traced(builder(*values), may_be_argument=False)

    def view(self, builder: Builder) -> Traced:
        return TracedView(self, builder)

    def overwrite(self, elements: Traced) -> None:
        self._own = (
            self.build(builders.assign, self, elements) if self._may_be_argument else elements
        )._value

    def unsupported(self, message: str) -> CompileError:
        supported = "use the tg operators, x @ w.T, and the array functions that docs/api.md lists"
        return CompileError(message, at="{}:{}".format(*_users_line()), help=supported)

    def __matmul__(self, other: Transposed) -> Traced:
        if not isinstance(other, Transposed):
            raise InputError(f"w: got {_mention(other)}; expected `x @ w.T`, with w [N, K] an argument")
        operands = {"x": self, "w": other.array}
        return apply("Linear", spread(operands), formats_of(operands))[0]

    def __array__(self, *_: object, **__: object) -> Any:
        raise self.unsupported(f"{self._type} has no values while it is being compiled")

    __bool__ = __iter__ = __array__

    def __repr__(self) -> str:
        return f"Traced({self._type})"


class TracedView(Traced):
    """As in NumPy, it sees what is written to its base, and the base what is written to it."""

    def __init__(self, base: Traced, builder: Builder) -> None:
        self._base, self._builder, self._seen = base, builder, base._value
        super().__init__(base.build(builder, base)._value)

    @property
    def _value(self) -> ir.Value:
        if self._base._value != self._seen:
            self._seen, self._own = self._base._value, self.build(self._builder, self._base)._value
        return self._own

    def overwrite(self, elements: Traced) -> None:
        def put(x: ir.Value, source: ir.Value) -> ir.Value:
            return builders.put_view(x, self._builder, source)

        self._base.overwrite(self.build(put, self._base, elements))


def trace(function: Callable[..., Any], specs: Sequence[Spec], names: Sequence[str]) -> ir.OpView:
    """`function` as @main of a new module, which has no target yet."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    with new_context(), _location(code.co_filename, code.co_firstlineno) if code else ir.Location.unknown():
        module = ir.Module.create()
        types = [array_type(spec).mlir for spec in specs]
        with ir.InsertionPoint(module.body):
            arguments = [{NAME: name} for name in names]
            main = create("func.func", regions=1, sym_name=MAIN, arg_attrs=arguments)
        body = main.regions[0].blocks.append(*types)
        allow_strides(main, {index: spec.strides for index, spec in enumerate(specs) if spec.strides})
        with ir.InsertionPoint(body), lookups.collecting() as checks:
            returned = function(*map(Traced, body.arguments))
            is_tuple = isinstance(returned, tuple | list) and len(returned) > 0
            results = [
                _value_of("result", array) for array in arrays_in(returned if is_tuple else [returned])
            ]
            everything = create(
                "func.return", [*results, *(check.noted for check in checks.values())]
            ).operands
        signature = ir.FunctionType.get(types, [result.type for result in everything])
        if checks:
            main.attributes[INDEX_CHECKS] = to_attribute([check.fields for check in checks.values()])
        main.attributes["function_type"] = ir.TypeAttr.get(signature)
        if is_tuple and len(results) == 1:
            main.attributes[RETURNS_TUPLE] = to_attribute(True)
    return module.operation.opview


def trace_function(function: Callable[..., Any], arguments: Sequence[Any]) -> ir.OpView:
    """Each argument is a `Spec`, an example array, or a `Quantized` of those."""
    named = dict(zip(parameter_names(function, len(arguments)), arguments, strict=True))
    specs = {name: spec_of(name, array) for name, array in spread(named).items()}

    @wraps(function)
    def regrouped(*arrays: Traced) -> Any:
        return function(*gather(named, iter(arrays)))

    return trace(regrouped, list(specs.values()), list(specs))


def trace_operator(op_name: str, specs: Mapping[str, Spec], options: Mapping[str, Any]) -> ir.OpView:
    """One operator alone. It has no source line, so that all eager calls can share it."""

    def function(specs: Mapping[str, Spec], *arrays: Traced) -> Traced | list[Traced]:
        values = {name: array._value for name, array in zip(specs, arrays, strict=True)}
        results = [Traced(result) for result in _op_class(op_name).apply(values, **options).results]
        return results if len(results) > 1 else results[0]

    return trace(partial(function, specs), list(specs.values()), list(specs))


def apply(op_name: str, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> list[Traced]:
    """Adds the op `graph.<op_name>` to the function that is being traced."""
    values = {name: _value_of(name, array) for name, array in inputs.items()}
    check(op_name, {name: ArrayType.of(value) for name, value in values.items()}, options)
    with _location(*_users_line()):
        return [Traced(result) for result in _op_class(op_name).apply(values, **options).results]


def check(op_name: str, inputs: Mapping[str, ArrayType], options: Mapping[str, Any]) -> None:
    with _as_input_error():
        _op_class(op_name).infer(inputs, options)


def array_type(spec: Spec) -> ArrayType:
    shape = tuple(map(sizes.parse, spec.shape))
    if any(name.startswith("_") for size in shape for name in symbols_in(size)):
        raise InputError(f"shape: got {spec}; expected names that do not begin with an underscore")
    return ArrayType(shape, dtypes.BY_NAME[spec.dtype])


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as problem:
        raise InputError(f"arguments: got {count} for a function of {signature}: {problem}") from None
    names = []
    for name, taken in bound.items():
        names += [f"{name}[{i}]" for i in range(len(taken))] if isinstance(taken, tuple) else [name]
    return names


def _op_class(name: str) -> type[ArrayOp]:
    return graph.operators()[name]


@contextmanager
def _as_input_error() -> Iterator[None]:
    try:
        yield
    except ValueError as problem:
        raise InputError(str(problem)) from None


def _as_size(size: Any) -> Size:
    if isinstance(size, Formula | str) and formulas.is_valid(str(size)):
        return simplify(sizes.parse(str(size)))
    if hasattr(size, "__index__"):
        return operator.index(size)
    raise InputError(f"shape: got the size {size!r}; expected an integer or a dynamic size")


def _number_or_value(operand: Any) -> Operand:
    if isinstance(operand, np.generic):
        return operand.item()
    return operand if isinstance(operand, int | float | Formula) else _value_of("operand", operand)


def _value_of(name: str, array: Any) -> ir.Value:
    if not isinstance(array, Traced):
        expected = "an argument of the compiled function, or a result of tg operators on those"
        raise InputError(f"{name}: got {_mention(array)}; expected {expected}")
    if array._value.context is not ir.Context.current:
        raise InputError(f"{name}: got {array} from another call of compile; expected one of this call")
    return array._value


def _mention(value: object) -> str:
    return repr(value) if isinstance(value, Traced | int | float | None) else f"a {type(value).__name__}"


def _users_line() -> tuple[str, int]:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("tilegate.frontend"):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _location(file: str, line: int) -> ir.Location:
    return ir.Location.file(file, line, 0)
