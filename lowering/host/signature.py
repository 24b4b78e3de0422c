"""What @main's attributes say about a call, beyond the types of its arguments."""

from collections.abc import Collection, Mapping
from typing import Any

from iree.compiler import ir

from tilegate.dialect import graph
from tilegate.dialect.ir.ops import ArrayOp, body_of, find, from_attribute, producer, to_attribute
from tilegate.dialect.tile.strides import STRIDES
from tilegate.runtime.spec import Strides

NAME = "tg.name"
RETURNS_TUPLE = "tg.returns_tuple"
PROMISES = "tg.promises"
CONDITIONS = "tg.conditions"
LEFT = "tg.left"
"""The layers of a model that our operators do not run, each with the reason as its `text`."""
UNSIGNED = "tg.unsigned"
"""The results whose bytes are uint8."""
INDEX_CHECKS = "tg.index_checks"
"""The fields of each `plan.IndexCheck`. @main returns their buffers after its own results."""
WEIGHT = "tg.weight"
"""Marks an argument that is bound once, and holds the fields that `plan.Weight` adds."""
STATE = "tg.state"
"""Marks the last inputs, which a model holds itself and writes to. It lists the keys tied to each."""


def argument_names(main: ir.OpView) -> list[str]:
    return [entry.get(NAME, f"arg{i}") for i, entry in enumerate(_argument_attributes(main))]


def weights_of(main: ir.OpView) -> dict[ir.Value, dict[str, Any]]:
    marked = zip(body_of(main).arguments, _argument_attributes(main), strict=True)
    return {argument: entry[WEIGHT] for argument, entry in marked if WEIGHT in entry}


def state_keys(main: ir.OpView) -> list[list[str]]:
    return [[entry[NAME], *entry[STATE]] for entry in _argument_attributes(main) if STATE in entry]


def _argument_attributes(main: ir.OpView) -> list[dict[str, Any]]:
    return listed(main, "arg_attrs") or [{}] * len(body_of(main).arguments)


def allow_strides(main: ir.OpView, strides: Mapping[int, Strides | None]) -> None:
    """Marks the arguments with these numbers; see `tile.strides`."""
    marks = [dict(entry) for entry in _argument_attributes(main)]
    for index, allowed in strides.items():
        marks[index][STRIDES] = allowed and allowed._asdict()
    main.attributes["arg_attrs"] = to_attribute(marks)


def arguments_taken_as(main: ir.OpView, names: Collection[str]) -> set[int]:
    """The numbers of the arguments that, under any shape, are some operator's input of one of `names`."""
    taken = (op.inputs[name] for op in find(main, ArrayOp) for name in op.names if name in names)
    arguments = list(body_of(main).arguments)
    return {arguments.index(array) for array in map(before_reshapes, taken) if array in arguments}


def before_reshapes(value: ir.Value) -> ir.Value:
    op = producer(value)
    return before_reshapes(op.source) if isinstance(op, graph.Reshape) else value


def record_promises(main: ir.OpView) -> None:
    """Notes what the operators expect of the arguments, for the runtime to check; see `plan.Promise`."""
    weights = weights_of(main)
    arguments = [argument for argument in body_of(main).arguments if argument not in weights]
    promises = [
        {"kind": kind, "input": arguments.index(array), "size": str(size)}
        | ({"beside": list(map(arguments.index, beside)), "numbers": list(numbers)} if beside else {})
        for op in find(main, ArrayOp)
        for kind, array, size, beside, numbers in op.promises()
        if array is not None and all(each in arguments for each in (array, *beside))
    ]
    if promises:
        main.attributes[PROMISES] = to_attribute(promises)


def listed(main: ir.OpView, key: str) -> list[dict[str, Any]]:
    return from_attribute(main.attributes[key]) if key in main.attributes else []
