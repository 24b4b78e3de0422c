"""A compiled module's programs for state that comes with strides which its specs do not allow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilegate.compiler import building
from tilegate.runtime import arrays
from tilegate.runtime.program import Program
from tilegate.runtime.quantized import arrays_in
from tilegate.runtime.spec import Strides
from tilegate.runtime.strides import STATE, strides_of

if TYPE_CHECKING:
    from tilegate.compiler.driver import Pipeline


class Variants:
    def __init__(self, program: Program, pipeline: Pipeline | None) -> None:
        self._program, self._pipeline = program, pipeline
        self._compiled: dict[tuple[tuple[int, Strides], ...], Program] = {}

    def program_for(self, arguments: Sequence[Any]) -> Program:
        """The one that uses each pool and cache in place. It is compiled at the first such call."""
        signature, inputs = self._program.signature, self._program.plan.inputs
        if not self._state or len(given := arrays_in(arguments)) != len(inputs):
            return self._program
        wanted = {}
        for index in self._state:
            array, shape = arrays.adopt(inputs[index].name, given[index]), (*inputs[index].shape,)
            is_usable = array.ndim == len(shape) and not signature.uploads(array)
            is_copied = is_usable and not signature.steps_in_place(index, array)
            if is_copied and (strides := strides_of(array, shape, is_state=True)):
                wanted[index] = strides
        if not wanted:
            return self._program
        if (key := tuple(wanted.items())) not in self._compiled:
            signature.bind(signature.adopt(arguments))  # a bad call fails before the compile
            self._compiled[key] = self._compile(wanted)
        return self._compiled[key]

    @cached_property
    def _state(self) -> list[int]:
        """The arguments that are pools or caches."""
        plan = self._program.plan
        if not (self._pipeline and self._pipeline.is_graph):
            return []
        from tilegate.dialect.ir.ops import MAIN, symbol
        from tilegate.lowering.host.signature import arguments_taken_as

        module = self._pipeline.first_module()
        with module.context:
            return sorted({*plan.updated, *arguments_taken_as(symbol(module, MAIN), STATE)})

    def _compile(self, strides: Mapping[int, Strides]) -> Program:
        from tilegate.compiler.driver import Pipeline
        from tilegate.dialect.ir.ops import MAIN, symbol
        from tilegate.lowering.host.signature import allow_strides

        assert self._pipeline is not None
        module = self._pipeline.first_module()
        with module.context:
            allow_strides(symbol(module, MAIN), strides)
        program = building.build(Pipeline(module, self._pipeline.target.name, self._pipeline.name))
        program.weights = self._program.weights
        return program
