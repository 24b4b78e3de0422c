"""Reads the launch plan off @main, once that holds only launches, calls and reshapes."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import chain
from typing import Any

from iree.compiler import ir

from tilegate.dialect import graph, tile
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import body_of, error_at, name_of, producer
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import as_arithmetic, as_line, element_count, symbols_in
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.strides import Strides, row_major_stride, stride_symbol, strided_arguments
from tilegate.lowering.host import signature
from tilegate.lowering.host.derived import HostWork
from tilegate.lowering.host.explanation import explain
from tilegate.lowering.host.signature import before_reshapes
from tilegate.lowering.host.workspace import WORKSPACE_ALIGNMENT, share_slots
from tilegate.runtime import devices
from tilegate.runtime.plan import (
    CORES,
    Array,
    Call,
    Condition,
    Dispatch,
    IndexCheck,
    Output,
    Plan,
    Promise,
    Symbol,
    Weight,
)

Step = tile.Launch | graph.Call


def steps_of(main: ir.OpView) -> list[Step]:
    *body, _ = body_of(main).operations
    for op in body:
        if not isinstance(op, Step | graph.Reshape):
            raise error_at(
                op, f"{name_of(op)} cannot run in @main", help="use only the ops of the tg dialect"
            )
    return [op for op in body if isinstance(op, Step)]


def plan_launches(main: ir.OpView, target: Target) -> Plan:
    steps, terminator, weights = steps_of(main), body_of(main).operations[-1], signature.weights_of(main)
    launches = [op for op in steps if isinstance(op, tile.Launch)]
    inputs = [argument for argument in body_of(main).arguments if argument not in weights]
    checks, unsigned = (signature.listed(main, key) for key in (signature.INDEX_CHECKS, signature.UNSIGNED))
    returned = list(terminator.operands)[: len(terminator.operands) - len(checks)]
    noted = list(terminator.operands)[len(returned) :]
    if not inputs or not (returned or any(launch.updates for launch in launches)):
        raise error_at(main, "@main must take at least one array, and return or update at least one")

    made = {value: name for step in steps for value, name in _fresh(step).items()}
    names = dict(zip(body_of(main).arguments, signature.argument_names(main), strict=True)) | made
    _refuse_stale_reads([*steps, terminator], names)
    shown, updated = (
        set(map(_storage, returned + noted)),
        {_storage(v) for op in launches for v in op.updated},
    )
    for value in (shown | updated).intersection(weights):
        message = f"{names[value]} is a weight, and so can be neither returned nor updated"
        raise error_at(main, message, help="make it an argument")
    results = [value for value in made if value in shown]
    retyped = {_storage(view): view for view in returned if dtype_of(view) != dtype_of(_storage(view))}
    temporaries = [value for value in made if value not in shown]
    numbers = {value: number for number, value in enumerate([*inputs, *results, *temporaries, *weights])}
    touched = {step: [numbers[_storage(array)] for array in step.arrays] for step in steps}

    strides = {
        value: _stride_symbols(value, inputs, each, launches)
        for value, each in strided_arguments(main).items()
    }

    host = HostWork()
    fields: dict[str, Any] = {
        "target": target.name,
        "driver": target.driver,
        "cpu_features": [] if target.is_gpu else devices.cpu_features(),
        "symbols": [*_symbols(main, inputs, launches), *chain.from_iterable(strides.values())],
        "promises": [Promise(**entry) for entry in signature.listed(main, signature.PROMISES)],
        "conditions": [_condition(**entry) for entry in signature.listed(main, signature.CONDITIONS)],
        "inputs": [_input(names[value], value, strides.get(value, [])) for value in inputs],
        "updated": [numbers[value] for value in inputs if value in updated],
        "state": signature.state_keys(main),
        "results": [_array(names[value], retyped.get(value, value)) for value in results],
        "temporaries": [_array(names[value], value, WORKSPACE_ALIGNMENT) for value in temporaries],
        "weights": [Weight(**asdict(_array(names[value], value)), **more) for value, more in weights.items()],
        "dispatches": [_dispatch(launch, touched[launch], host) for launch in launches],
        "derived": host.derived,
        "tensor_maps": host.tensor_maps,
        "calls": [Call(step.callee, touched[step]) for step in steps if isinstance(step, graph.Call)],
        "outputs": [
            Output(numbers[_storage(value)], _spell(ArrayType.of(value).shape), {"output": place} in unsigned)
            for place, value in enumerate(returned)
        ],
        "checks": [IndexCheck(numbers[_storage(v)], **each) for v, each in zip(noted, checks, strict=True)],
        "returns_tuple": len(returned) > 1 or signature.RETURNS_TUPLE in main.attributes,
    }
    plan = Plan(**fields, explanation="")
    plan = replace(plan, slots=share_slots(plan, list(touched.values())))
    left = [entry["text"] for entry in signature.listed(main, signature.LEFT)]
    return replace(plan, explanation=explain(plan, steps, left))


def _fresh(step: Step) -> dict[ir.Value, str]:
    """The arrays that the step makes, with their names."""
    if isinstance(step, graph.Call):
        return {step.result: f"{step.callee}.result"}
    labels = tile.kernel_facts(step.function)["buffers"][len(step.operands) :]
    return {value: f"{step.kernel}.{label}" for value, label in zip(step.fresh, labels, strict=True)}


def _storage(value: ir.Value) -> ir.Value:
    """The argument or launch result whose memory `value` is."""
    value = before_reshapes(value)
    op = producer(value)
    return _storage(op.updated[value]) if isinstance(op, tile.Launch) and value in op.updated else value


def _refuse_stale_reads(ops: Sequence[ir.OpView], names: dict[ir.Value, str]) -> None:
    overwritten: set[ir.Value] = set()
    for op in ops:
        for value in overwritten.intersection(map(before_reshapes, op.operands)):
            message = f"{names[_storage(value)]} is used after an operator has updated it in place"
            raise error_at(op, message, help="use the array that the operator returned")
        overwritten.update(map(before_reshapes, op.updated.values()) if isinstance(op, tile.Launch) else ())


def _spell(extents: Sequence[Size]) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in map(as_arithmetic, extents)]


def _condition(formula: str, text: str) -> Condition:
    return Condition(formula=str(as_arithmetic(sizes.parse(formula))), text=text)


def _array(name: str, value: ir.Value, alignment: int = 1) -> Array:
    array = ArrayType.of(value)
    size = sizes.maximum(element_count(array.shape), 1) * array.dtype.bytes
    (padded,) = _spell([sizes.ceil_div(size, alignment) * alignment])
    return Array(name, _spell(array.shape), array.dtype.name, padded)


def _input(name: str, value: ir.Value, strides: Sequence[Symbol]) -> Array:
    if not strides:
        return _array(name, value)
    array, given = ArrayType.of(value), {each.axis: sizes.Formula(each.name) * each.slope for each in strides}
    span: Size = array.dtype.bytes
    stride = span
    for axis, extent in reversed(list(enumerate(array.shape))):
        stride = given.get(axis, stride)
        span, stride = span + (sizes.maximum(extent, 1) - 1) * stride, stride * extent
    is_filled = sizes.minimum(element_count(array.shape), 1)
    return replace(_array(name, value), bytes=_spell([sizes.maximum(span * is_filled, array.dtype.bytes)])[0])


def _stride_symbols(
    argument: ir.Value, inputs: Sequence[ir.Value], strides: Strides, launches: Sequence[tile.Launch]
) -> list[Symbol]:
    """None for an argument that the kernels take row-major after all."""
    array, taken = ArrayType.of(argument), {name for launch in launches for name in launch.strides}
    row_major = _spell([row_major_stride(array, axis) // strides.alignment for axis in strides.axes])
    return [
        Symbol(name, inputs.index(argument), axis, strides.alignment, 0, step)
        for axis, step in zip(strides.axes, row_major, strict=True)
        if (name := stride_symbol(argument, axis)) in taken
    ]


def _dispatch(launch: tile.Launch, buffers: list[int], host: HostWork) -> Dispatch:
    facts, (blocks, *constants) = tile.kernel_facts(launch.function), _spell([launch.grid, *launch.constants])
    scalars, maps = host.add(launch.kernel, facts, blocks, constants)
    return Dispatch(
        kernel=launch.kernel,
        blocks=blocks,
        threads=facts.get("threads", 1),
        shared_bytes=facts.get("smem_bytes", 0),
        buffers=buffers,
        constants=[*constants, *scalars],
        tensor_maps=[[form, buffers[place]] for form, place in maps],
        may_follow_anything=facts.get("may_follow_anything", False),
    )


def _symbols(main: ir.OpView, arguments: Sequence[ir.Value], launches: Sequence[tile.Launch]) -> list[Symbol]:
    """Each symbol is read from the first axis that it alone decides."""
    inputs = [ArrayType.of(argument) for argument in arguments]
    found: dict[str, Symbol] = {}
    for index, array in enumerate(inputs):
        for axis, size in enumerate(array.shape):
            if line := as_line(size):
                found.setdefault(line[0], Symbol(line[0], index, axis, *line[1:]))
    made = [ArrayType.of(array) for op in body_of(main).operations for array in op.results]
    used = [size for array in inputs + made for size in array.formulas] + [launch.grid for launch in launches]
    for size in used:
        for name in set(symbols_in(size)) - {*found, CORES}:
            message = f"no argument's shape gives the value of {name}, which the size {size} needs"
            raise error_at(main, message, help=f'give some argument an axis like "{name}" or "{name} + 1"')
    return list(found.values())
