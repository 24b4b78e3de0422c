"""The back end of `torch.compile(model, backend="tilegate")`, which torch finds by its entry point.

Dynamo lifts weights and sizes to arguments, and guards their types and strides. Its graph goes through the
importer like any model, at the first call.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from tilegate.compiler import building, progress
from tilegate.compiler.driver import Pipeline
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.errors import CompileError
from tilegate.frontend.eager import target_for
from tilegate.frontend.variants import Variants
from tilegate.pytorch import gradients
from tilegate.pytorch.importer import import_model
from tilegate.pytorch.importer.symbols import formula_of
from tilegate.pytorch.importer.views import inverse
from tilegate.pytorch.importer.weights import stored_order
from tilegate.pytorch.library import SYMBOLIC_ARITHMETIC
from tilegate.runtime import formulas
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import Spec
from tilegate.runtime.weights import Weights

_NAME = 'torch.compile(backend="tilegate")'
_SYMBOLIC = range(2, 2**31)
"""What torch's reasoning and our kernels take a symbol to be. Any other value is compiled in."""


def compile_graph(graph: GraphModule, example_inputs: Sequence[Any], **options: Any) -> CompiledGraph:
    if options:
        raise InputError(f"{next(iter(options))}: got one; {_NAME} takes none")
    return CompiledGraph(graph)


class CompiledGraph:
    def __init__(self, graph: GraphModule) -> None:
        self.graph = graph
        self.inputs = list(map(_example, graph.graph.find_nodes(op="placeholder")))
        self.outputs = list(map(_example, graph.graph.output_node().args[0]))
        self.floats = [place for place, value in enumerate(self.inputs) if _is_float(value)]
        tensors = {p: v for p, v in enumerate(self.inputs) if isinstance(v, Tensor) and p not in self.floats}
        self.tensors = list(tensors)
        owners = {tensor.untyped_storage()._cdata: place for place, tensor in tensors.items()}
        made = {place: value for place, value in enumerate(self.outputs) if isinstance(value, Tensor)}
        self.views = {
            p: owners[key] for p, v in made.items() if (key := v.untyped_storage()._cdata) in owners
        }
        """The results that are views of an argument, and its place."""
        self.computed = [place for place in made if place not in self.views]
        self.device = next(
            (t.device for t in [*tensors.values(), *made.values()] if t.is_cuda), torch.device("cpu")
        )
        numbers = {_expression(v): p for p, v in enumerate(self.inputs) if isinstance(v, torch.SymInt)}
        self.symbols = {symbol: place for symbol, place in numbers.items() if symbol.is_Symbol}
        self.grad_modes = [
            node.args[0] for node in graph.graph.nodes if node.target is torch._C._set_grad_enabled
        ]
        widths = {
            s for t in tensors.values() for size in t.shape[-1:] for s in _expression(size).free_symbols
        }
        self._fixed = [set(), widths, set(self.symbols)]
        """The symbols whose values are compiled in. Each set is the next resort, if the one before fails."""
        self._programs: dict[object, list[_Program]] = {}

    def __call__(self, *arguments: Any) -> list[Any]:
        values = {symbol: arguments[place] for symbol, place in self.symbols.items()}
        program = self._program_for(arguments, values)
        gradients.refuse_tangents({f"argument {place}": arguments[place] for place in self.tensors})
        gradients.refuse(_NAME, {f"updated argument {place}": arguments[place] for place in program.updated})

        def run() -> tuple[Tensor, ...]:
            return program.run([arguments[place] for place in self.tensors], values)

        results = gradients.run_without(_NAME, run, arguments) if gradients.are_recorded(arguments) else run()
        computed = dict(zip(self.computed, results, strict=True))
        for is_enabled in self.grad_modes[-1:]:
            torch.set_grad_enabled(is_enabled)
        return [
            self._output(place, computed.get(place), arguments, values) for place in range(len(self.outputs))
        ]

    def _program_for(self, arguments: Sequence[Any], values: Mapping[Any, int]) -> _Program:
        """Our kernels may ask more of the sizes than Dynamo's guards do."""
        floats = {place: arguments[place].item() for place in self.floats}
        programs = self._programs.setdefault((*map(float.hex, floats.values()),), [])
        while not (program := next((each for each in programs if each.takes(values)), None)):
            fixed = {s: n for s, n in values.items() if s in self._fixed[0] or n not in _SYMBOLIC}
            try:
                with progress.showing("Compiling"):
                    programs.append(program := _Program(_Model(self, arguments, fixed, floats), values))
                break
            except CompileError:
                if fixed == values:
                    raise
                self._fixed = [symbols for symbols in self._fixed if not symbols <= fixed.keys()]
        return program

    def _output(self, place: int, result: Tensor | None, arguments: Sequence[Any], values: Any) -> Any:
        example = self.outputs[place]
        if not isinstance(example, Tensor):
            return _evaluated(example, values)
        if result is None:
            base, seen = arguments[self.views[place]], self.inputs[self.views[place]]
            if example is seen:
                return base
            shape, strides = (
                [_evaluated(n, values) for n in each] for each in (example.shape, example.stride())
            )
            first = base.storage_offset() - _evaluated(seen.storage_offset(), values)
            offset = first * base.itemsize // example.itemsize + _evaluated(example.storage_offset(), values)
            result = (base if base.dtype == example.dtype else base.view(example.dtype)).as_strided(
                shape, strides, offset
            )
        return (result if example.requires_grad else result.detach()).to(example.device)


class _Input(NamedTuple):
    axes: list[int]
    """In the order in which they lie, so that a transposed weight is not copied at each call."""
    spec: Spec


class _Model(nn.Module):
    """It takes the graph's tensors, and then an empty one for each symbol, whose length is its value."""

    def __init__(
        self,
        source: CompiledGraph,
        arguments: Sequence[Any],
        fixed: Mapping[Any, int],
        floats: Mapping[int, float],
    ) -> None:
        super().__init__()
        self.source, self.fixed, self.floats = source, fixed, floats
        self.inputs = [self._input(source.inputs[place], arguments[place]) for place in source.tensors]
        self.symbols = [symbol for symbol in source.symbols if symbol not in fixed]

    def _input(self, example: Tensor, given: Tensor) -> _Input:
        axes = stored_order(given)
        try:
            return _Input(axes, Spec([str(self._formula(example.shape[axis])) for axis in axes], given.dtype))
        except ValueError as problem:
            raise CompileError(f"{_NAME} cannot take an argument: {problem}") from None

    def _formula(self, size: Any) -> sizes.Size:
        return formula_of(sympy.sympify(_expression(size).xreplace(self.fixed)))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        source, carriers = self.source, tensors[len(self.inputs) :]
        extents = {
            symbol.name: carrier.shape[0] for symbol, carrier in zip(self.symbols, carriers, strict=False)
        }
        given = {place: torch.tensor(value, dtype=torch.float64) for place, value in self.floats.items()}
        for place, tensor, (axes, _) in zip(source.tensors, tensors, self.inputs, strict=False):
            given[place] = tensor.permute(inverse(axes))
        arguments = [
            given[place]
            if place in given
            else sizes.evaluate(self._formula(value), extents, SYMBOLIC_ARITHMETIC)
            for place, value in enumerate(source.inputs)
        ]
        interpreter = Interpreter(source.graph)
        interpreter.extra_traceback = False
        results = interpreter.run(*arguments)
        return *(results[place] for place in source.computed), torch.empty(0)


class _Program:
    def __init__(self, model: _Model, values: Mapping[Any, int]) -> None:
        self.model, source = model, model.source
        lengths = [symbol.name for symbol in model.symbols] or [0]  # a program needs an argument
        specs = [*(each.spec for each in model.inputs), *(Spec((length, 0), "f32") for length in lengths)]
        module, weights = import_model(
            model, specs, {symbol.name: values[symbol] for symbol in model.symbols}
        )
        pipeline = Pipeline(module, target_for("model", source.device.index), "graph")
        program = building.build(pipeline)
        program.weights = Weights(program.plan, weights)
        self.variants, self.updated = (
            Variants(program, pipeline),
            [source.tensors[i] for i in program.plan.updated],
        )
        self._conditions = formulas.evaluator(condition.formula for condition in program.plan.conditions)

    def takes(self, values: Mapping[Any, int]) -> bool:
        fixed = self.model.fixed
        fits = all(n == fixed[s] if s in fixed else n in _SYMBOLIC for s, n in values.items())
        return fits and all(self._conditions({symbol.name: value for symbol, value in values.items()}))

    def run(self, tensors: Sequence[Tensor], values: Mapping[Any, int]) -> tuple[Tensor, ...]:
        model, device = self.model, self.model.source.device
        given = [
            t.detach().permute(axes).to(device) for t, (axes, _) in zip(tensors, model.inputs, strict=True)
        ]
        given += [
            torch.empty(n, 0, device=device) for n in [values[symbol] for symbol in model.symbols] or [0]
        ]
        program = self.variants.program_for(given)
        results = program(*given)
        torch.autograd.graph.increment_version([tensors[index] for index in program.plan.updated])
        return results[:-1]


def _example(node: Any) -> Any:
    return node.meta["example_value"] if isinstance(node, Node) else node


def _is_float(example: Any) -> bool:
    """Dynamo passes a Python float that may change as such a tensor."""
    return isinstance(example, Tensor) and example.dtype == torch.float64 and example.ndim == 0


def _expression(number: Any) -> Any:
    return number.node.expr if hasattr(number, "node") else sympy.Integer(number)


def _evaluated(example: Any, values: Mapping[Any, int]) -> Any:
    return example.node.pytype(example.node.expr.xreplace(values)) if hasattr(example, "node") else example
