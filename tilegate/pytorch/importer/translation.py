"""Writes @main: our operators, ordinary ops, and a call for each group of ops that IREE compiles."""

import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from iree.compiler import ir
from torch import nn
from torch.fx import Node

from tilegate.compiler import cache, extensions, progress
from tilegate.dialect import graph
from tilegate.dialect.graph import builders
from tilegate.dialect.ir.bytecode import from_bytecode, to_bytecode
from tilegate.dialect.ir.ops import MAIN, body_of, create, new_context, to_attribute
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import are_equal, symbols_in
from tilegate.dialect.ir.types import ArrayType
from tilegate.frontend import tracing
from tilegate.frontend.lookups import Check
from tilegate.lowering.host.signature import (
    CONDITIONS,
    INDEX_CHECKS,
    LEFT,
    NAME,
    RETURNS_TUPLE,
    STATE,
    UNSIGNED,
    WEIGHT,
    allow_strides,
)
from tilegate.pytorch import library
from tilegate.pytorch.importer import bounds, exporting, views
from tilegate.pytorch.importer.exporting import Exported
from tilegate.pytorch.importer.functions import Functions, location_of
from tilegate.pytorch.importer.min_sizes import min_sizes
from tilegate.pytorch.importer.nodes import error_in, is_ours, is_size, is_update, place_of, value_of
from tilegate.pytorch.importer.ordinary import Translator
from tilegate.pytorch.importer.partition import Group, given_nodes, partition
from tilegate.pytorch.importer.slices import hoist_slices
from tilegate.pytorch.importer.state import finish
from tilegate.pytorch.importer.transcript import transcript_of
from tilegate.pytorch.importer.weights import LiveWeights, take_as_stored
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import NUMPY_DTYPES, dtype_name

_UPDATE_FIELDS = ("inputs", "arguments", "_all_bases")


def import_model(
    model: nn.Module, arguments: Sequence[Any], sizes: Mapping[str, int] | None = None
) -> tuple[ir.OpView, LiveWeights]:
    """The "graph" stage, whose last arguments are weights, and where to find those.

    Given `sizes`, it need hold only for those values of the symbols; its conditions say for which others.
    """
    exported, weights = exporting.export(model, arguments, sizes)
    if extensions.definitions():
        return _translate(exported), weights
    (bytecode,) = cache.fetch_parts([transcript_of(exported)], lambda _: [to_bytecode(_translate(exported))])
    return from_bytecode(bytecode), weights


def _translate(exported: Exported) -> ir.OpView:
    progress.note("importing")
    with new_context(), ir.Location.file(*exported.place, 0) if exported.place else ir.Location.unknown():
        module = ir.Module.create().operation.opview
        with ir.InsertionPoint(body_of(module)):
            _Translation(exported).write()
    return module


class _Translation:
    def __init__(self, exported: Exported) -> None:
        self.exported, self.graph, self.symbols = exported, exported.graph, exported.symbols
        self.specs, self.functions = {node: spec for node, (_, spec) in exported.inputs.items()}, Functions()
        self.parameters: dict[Node, dict[str, Any]] = {
            node: {NAME: name} for node, (name, _) in exported.inputs.items()
        }
        held, updated = exported.keys.items(), set(exported.updated)
        stored: dict[Node, dict[str, Any]] = {
            node: {NAME: key, STATE: aliases} for node, (key, *aliases) in held if node in updated
        }
        for node, (key, *aliases) in held:
            if node not in updated:
                stored[node] = {NAME: key, WEIGHT: {"aliases": aliases, "axes": take_as_stored(node)}}
        views.simplify(self.graph)
        hoist_slices(self.graph)
        for node in filter(lambda node: node.users or node in updated, stored):
            if dtype_name(value_of(node).dtype) not in NUMPY_DTYPES:
                got = f"{stored[node][NAME]}: got a weight of {value_of(node).dtype}"
                raise InputError(f"{got}; expected float32, bfloat16, float16, integers or booleans")
            self.parameters[node] = stored[node]
        self.values: dict[Node, Any] = {}
        self.ranges = bounds.Ranges()
        self.checks: dict[object, Check] = {}

    def write(self) -> None:
        self._refuse_data_dependence()
        ordinary = Translator(self.symbols)
        given = given_nodes(self.graph, ordinary.can_translate)
        arrays = list(map(self._parameter_type, self.parameters))
        kept = {name for array in arrays for size in array.formulas for name in symbols_in(size)}
        lost = {symbol.name for symbol in self.symbols.names.values()} - kept
        groups, conditions = partition(self.graph, given), self.symbols.conditions(lost)
        conditions += min_sizes(self.graph, self.symbols, conditions, bool(self.exported.updated))
        main = create("func.func", regions=1, sym_name=MAIN, arg_attrs=list(self.parameters.values()))
        types = [array.mlir for array in arrays]
        body = main.regions[0].blocks.append(*types)
        allow_strides(main, {place: s.strides for place, s in enumerate(self.specs.values()) if s.strides})
        self.values |= zip(self.parameters, body.arguments, strict=True)
        with ir.InsertionPoint(body):
            for node in self.graph.nodes:
                with location_of(node):
                    self._check_indices(node)
                    if node in groups:
                        self.values[node] = self._call(groups[node])
                    elif is_ours(node):
                        self.values[node] = self._operator(node)
                    elif node.target is operator.getitem and node in given:
                        self.values[node] = self.values[node.args[0]][node.args[1]]
                    elif node in given and node.op != "placeholder":
                        self.values[node] = ordinary.translate(node, self._array)
            results = finish(self.exported, self._array)
            returned = create(
                "func.return", [*results, *(noted for noted, _ in self.checks.values())]
            ).operands
        main.attributes["function_type"] = ir.TypeAttr.get(
            ir.FunctionType.get(types, [r.type for r in returned])
        )
        outputs = enumerate(self.graph.output_node().args[0][: len(results)])
        unsigned = [{"output": number} for number, node in outputs if value_of(node).dtype == torch.uint8]
        checks = [fields for _, fields in self.checks.values()]
        left = [{"text": text} for text in self.exported.left]
        for key, entries in {
            CONDITIONS: conditions,
            UNSIGNED: unsigned,
            INDEX_CHECKS: checks,
            LEFT: left,
        }.items():
            if entries:
                main.attributes[key] = to_attribute(entries)
        if len(results) == 1 and self.exported.returns_tuple:
            main.attributes[RETURNS_TUPLE] = to_attribute(True)
        with ir.InsertionPoint(main):
            self.functions.write()

    def _parameter_type(self, node: Node) -> ArrayType:
        """As it was declared, unless the model has shown that two of the names are one size."""
        traced = self.symbols.type_of(node)
        declared = tracing.array_type(self.specs[node]) if node in self.specs else traced
        is_right = not node.users or all(map(are_equal, declared.shape, traced.shape))
        return declared if is_right else traced

    def _refuse_data_dependence(self) -> None:
        for node in self.graph.nodes:
            for size in getattr(value_of(node), "shape", [value_of(node)] if is_size(node) else ()):
                self.symbols.size(size, node)

    def _check_indices(self, node: Node) -> None:
        for extent, indices in bounds.lookups(node):
            ends = self._ends(node, extent)
            is_safe = self.ranges.is_within(indices, bounds.least_index(node, extent), extent)
            is_empty = 0 in self.symbols.type_of(indices).shape
            if not (is_safe or is_empty or (key := (views.source_of(indices), ends)) in self.checks):
                place = "{}:{}".format(*line) if (line := place_of(node)) else str(node.target)
                self.checks[key] = Check.of(self._array(indices), *ends, place)

    def _ends(self, node: Node, extent: Any) -> tuple[Size, Size]:
        return self.symbols.size(bounds.least_index(node, extent), node), self.symbols.size(extent, node)

    def _array(self, node: Node) -> ir.Value:
        array = self.symbols.type_of(node)
        try:
            return builders.reshape(self.values[views.source_of(node)], array.shape, array.dtype)
        except ValueError as problem:
            help = 'say what divides each size, as in "T * 2"'
            raise error_in(node, "this reshape holds only for some sizes", str(problem), help) from None

    def _call(self, group: Group) -> ir.Value:
        sizes = {node: str(self.symbols.size(value_of(node), node)) for node in group.inputs if is_size(node)}
        read = [node for node in group.inputs if node not in sizes]
        types = {node: self.symbols.type_of(node) for node in [*read, group.nodes[-1]]}
        callee = ir.FlatSymbolRefAttr.get(self.functions.name_for(group, types, sizes))
        arrays = {node: self._array(node) for node in read}
        for node in group.nodes:  # IREE would follow any index
            for extent, indices in bounds.lookups(node):
                least, length = self._ends(node, extent)
                above = builders.elementwise("maximum", arrays[indices], least)
                arrays[indices] = builders.elementwise("minimum", above, length - 1)
        operands, result = list(arrays.values()), types[group.nodes[-1]].mlir
        return create(
            graph.Call.OPERATION_NAME, operands, [result], callee=callee, sizes=list(sizes.values()) or None
        ).result

    def _operator(self, node: Node) -> list[Any]:
        """What the custom op returns, and after that the arrays that it has updated."""
        if is_update(node):
            target, (inputs, arguments, updated) = node.args[0], map(node.kwargs.get, _UPDATE_FIELDS)
        else:
            target, (inputs, arguments), updated = node.target, node.args, []
        names, _, options = json.loads(arguments)
        given = dict(zip(names, map(self._array, [*inputs, *updated]), strict=True))
        try:
            op = library.graph_op(target).apply(given, **options)
        except ValueError as problem:
            raise error_in(node, str(problem)) from None
        results = dict(zip(op.output_types, op.results, strict=True))
        fresh = [value for name, value in results.items() if name not in given]
        unused = [None] * (len(value_of(node)) - len(results))
        return [*fresh, *unused, *(results[name] for name in names if name in results)]
