"""Stretches of a model's launches as programs of their own, so that a kernel is tuned without the rest."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Call, Reshape, memory_of
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import i8
from tilegate.dialect.ir.ops import MAIN, body_of, create, producer, symbol, users
from tilegate.dialect.ir.symbolic import symbols_in
from tilegate.dialect.ir.types import ArrayType
from tilegate.runtime.plan import CORES


class Excerpt(NamedTuple):
    module: ir.OpView
    """Its @main takes `inputs`, and then for each symbol an empty array whose length is its value."""
    inputs: list[ir.Value]
    outputs: list[ir.Value]


def launches_in(module: ir.OpView) -> list[ir.OpView]:
    return [op for op in list(body_of(symbol(module, MAIN)).operations)[:-1] if not isinstance(op, Reshape)]


def by_operator(launches: Sequence[ir.OpView]) -> Iterator[list[ir.OpView]]:
    """Cuts only between operators, as what an operator's launches hand each other may be half written."""
    places = {op: place for place, op in enumerate(launches) if not isinstance(op, Call)}
    start = reach = 0
    for place, op in enumerate(launches):
        for result in op.results if op in places else ():
            is_private = any(CORES in symbols_in(size) for size in ArrayType.of(result).formulas)
            readers = (
                r for r in _readers(result) if r in places and (is_private or r.location == op.location)
            )
            reach = max([reach, *map(places.__getitem__, readers)])
        if reach <= place:
            yield list(launches[start : place + 1])
            start = place + 1


def excerpt(whole: ir.OpView, launches: Sequence[ir.OpView], symbols: Sequence[str]) -> Excerpt:
    own, made = set(launches), [result for op in launches for result in op.results]
    read = dict.fromkeys(memory_of(array) for op in launches for array in op.operands)
    inputs = [array for array in read if producer(array) not in own]
    state = {array for op in launches if not op.is_pure for array in op.updated if not users(array)}
    outputs = [array for array in made if array in state or not own.issuperset(_readers(array))]
    types = [*(array.type for array in inputs), *(ArrayType((sizes.parse(s), 0), i8).mlir for s in symbols)]
    with whole.location:
        module = ir.Module.create().operation.opview
        for key, attribute in whole.attributes.items():
            module.attributes[key] = attribute
        with ir.InsertionPoint(body_of(module)):
            for function in {op.callee: op.function for op in launches if isinstance(op, Call)}.values():
                function.clone()
            signature = ir.TypeAttr.get(ir.FunctionType.get(types, [array.type for array in outputs]))
            main = create("func.func", regions=1, sym_name=MAIN, function_type=signature)
        with ir.InsertionPoint(body := main.regions[0].blocks.append(*types)):
            copies = dict(zip(inputs, body.arguments, strict=False))
            for op in launches:
                _copy(op, copies)
            create("func.return", [copies[array] for array in outputs])
    return Excerpt(module, inputs, outputs)


def _copy(op: ir.OpView, copies: dict[ir.Value, ir.Value]) -> None:
    """With the reshapes that it reads."""
    for array in op.operands:
        if array not in copies:
            _copy(producer(array), copies)
    copy = op.clone()
    for place, array in enumerate(op.operands):
        copy.operands[place] = copies[array]
    copies.update(zip(op.results, copy.results, strict=True))


def _readers(array: ir.Value) -> Iterator[ir.OpView]:
    for op in users(array):
        yield from _readers(op.result) if isinstance(op, Reshape) else [op]
