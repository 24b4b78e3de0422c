"""Reads the launch plan off @main, once that holds only launches and reshapes."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from tilegate.dialect import graph, sizes, tile
from tilegate.dialect.core import body_of, error_at, name_of, producer
from tilegate.dialect.sizes import Size
from tilegate.dialect.symbolic import as_line, element_count, symbols_in
from tilegate.dialect.targets import Target
from tilegate.dialect.types import ArrayType
from tilegate.lowering.explanation import explain
from tilegate.lowering.signature import RETURNS_TUPLE, argument_names, promises_of
from tilegate.runtime import devices
from tilegate.runtime.plan import CORES, Array, Dispatch, Output, Plan, Promise, Symbol

WORKSPACE_ALIGNMENT = 256
"""Enough for tensor maps, and it keeps temporaries out of each other's cache lines."""


def plan_launches(main: ir.OpView, target: Target) -> Plan:
    *body, terminator = body_of(main).operations
    for op in body:
        if not isinstance(op, tile.Launch | graph.Reshape):
            raise error_at(
                op, f"{name_of(op)} cannot run in @main", help="use only the ops of the tg dialect"
            )
    launches = [op for op in body if isinstance(op, tile.Launch)]
    inputs, returned = list(body_of(main).arguments), list(terminator.operands)
    if not inputs or not returned:
        raise error_at(main, "@main must take at least one array and return at least one")

    names = dict(zip(inputs, argument_names(main), strict=True))
    for launch in launches:
        labels = tile.kernel_facts(launch.function)["buffers"][len(launch.operands) :]
        names |= {
            value: f"{launch.kernel}.{label}" for value, label in zip(launch.fresh, labels, strict=True)
        }
    _refuse_stale_reads([*launches, terminator], names)
    shown = set(map(_storage, returned))
    results = [value for launch in launches for value in launch.fresh if value in shown]
    temporaries = [value for launch in launches for value in launch.fresh if value not in shown]
    numbers = {value: number for number, value in enumerate(inputs + results + temporaries)}

    fields: dict[str, Any] = {
        "target": target.name,
        "driver": target.driver,
        "cpu_features": [] if target.is_gpu else devices.cpu_features(),
        "symbols": _symbols(main, launches),
        "promises": [Promise(**promise) for promise in promises_of(main)],
        "inputs": [_array(names[value], value) for value in inputs],
        "updated": sorted(
            {numbers[_storage(v)] for op in launches for v in op.updated if _storage(v) in inputs}
        ),
        "results": [_array(names[value], value) for value in results],
        "temporaries": [_array(names[value], value, WORKSPACE_ALIGNMENT) for value in temporaries],
        "dispatches": [_dispatch(launch, numbers) for launch in launches],
        "outputs": [
            Output(numbers[_storage(value)], _spell(ArrayType.of(value).shape)) for value in returned
        ],
        "returns_tuple": len(returned) > 1 or RETURNS_TUPLE in main.attributes,
    }
    return Plan(**fields, explanation=explain(Plan(**fields, explanation=""), launches))


def _version(value: ir.Value) -> ir.Value:
    op = producer(value)
    return _version(op.source) if isinstance(op, graph.Reshape) else value


def _storage(value: ir.Value) -> ir.Value:
    """The argument or launch result whose memory `value` is."""
    value = _version(value)
    op = producer(value)
    return _storage(op.updated[value]) if isinstance(op, tile.Launch) and value in op.updated else value


def _refuse_stale_reads(ops: Sequence[ir.OpView], names: dict[ir.Value, str]) -> None:
    overwritten: set[ir.Value] = set()
    for op in ops:
        for value in overwritten.intersection(map(_version, op.operands)):
            message = f"{names[_storage(value)]} is used after an operator has updated it in place"
            raise error_at(op, message, help="use the array that the operator returned")
        overwritten.update(map(_version, op.updated.values()) if isinstance(op, tile.Launch) else ())


def _spell(extents: Sequence[Size]) -> list[int | str]:
    return [size if isinstance(size, int) else str(size) for size in extents]


def _array(name: str, value: ir.Value, alignment: int = 1) -> Array:
    array = ArrayType.of(value)
    size = sizes.maximum(element_count(array.shape), 1) * array.dtype.bytes
    (padded,) = _spell([sizes.ceil_div(size, alignment) * alignment])
    return Array(name, _spell(array.shape), array.dtype.name, padded)


def _dispatch(launch: tile.Launch, numbers: dict[ir.Value, int]) -> Dispatch:
    facts = tile.kernel_facts(launch.function)
    return Dispatch(
        kernel=launch.kernel,
        blocks=_spell([launch.grid])[0],
        threads=facts.get("threads", 1),
        shared_bytes=facts.get("shared_bytes", 0),
        buffers=[numbers[_storage(array)] for array in launch.arrays],
        constants=_spell([size for array in launch.arrays for size in ArrayType.of(array).formulas]),
    )


def _symbols(main: ir.OpView, launches: Sequence[tile.Launch]) -> list[Symbol]:
    """Each symbol is read from the first axis that it alone decides."""
    inputs = [ArrayType.of(argument) for argument in body_of(main).arguments]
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
