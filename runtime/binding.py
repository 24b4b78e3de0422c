"""Checks a call's arguments against the plan, and finds the value of each symbol."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from tilegate.runtime import arrays, formulas, promises
from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import Array, Plan
from tilegate.runtime.quantized import arrays_in
from tilegate.runtime.spec import describe
from tilegate.runtime.strides import byte_strides, overlapping_pairs, overlaps_itself, steps_of

_INDEX_TYPES = ("i32", "i64")


class Signature:
    def __init__(self, plan: Plan, is_simulated: bool = False) -> None:
        self.plan = plan
        self._is_for_gpu = plan.driver != "local-task" and not is_simulated
        self._lengths = [symbol for symbol in plan.symbols if symbol.if_row_major is None]
        self._steps = [symbol for symbol in plan.symbols if symbol.if_row_major is not None]
        self._row_major_steps = formulas.evaluator(symbol.if_row_major or 0 for symbol in self._steps)
        self._unshared = {promise.input for promise in plan.promises if promise.kind == "unshared"}
        self.strides = plan.strides
        self.names = [declared.name for declared in plan.inputs]
        self._extents = formulas.evaluator(size for declared in plan.inputs for size in declared.shape)
        self._promised = formulas.evaluator(promise.size for promise in plan.promises)
        self._conditions = formulas.evaluator(condition.formula for condition in plan.conditions)

    def adopt(self, given: Sequence[Any]) -> list[Any]:
        self.check_count(given := arrays_in(given))
        return list(map(arrays.adopt, self.names, given))

    def check_count(self, given: Sequence[Any]) -> None:
        if len(given) != len(self.names):
            raise InputError(
                f"arguments: got {len(given)}; expected {len(self.names)}: {', '.join(self.names)}"
            )

    def present(self, given: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """Outputs as the kind of array that the first argument is; an updated argument as itself."""
        given = arrays_in(given)
        shown = [
            given[declared.buffer]
            if self.plan.is_updated_input(declared)
            else arrays.like(given[0], arrays.unsigned(output) if declared.is_unsigned else output)
            for declared, output in zip(self.plan.outputs, outputs, strict=True)
        ]
        return tuple(shown) if self.plan.returns_tuple else next(iter(shown), None)

    def symbols(self, inputs: Sequence[Any], are_row_major: bool = False) -> dict[str, int]:
        symbols = {
            symbol.name: max(0, (inputs[symbol.input].shape[symbol.axis] - symbol.offset) // symbol.slope)
            for symbol in self._lengths
        }
        if self._steps:
            own = {i: None if are_row_major else self.steps_in_place(i, inputs[i]) for i in self.strides}
            for symbol, row_major in zip(self._steps, self._row_major_steps(symbols), strict=True):
                symbols[symbol.name] = steps.pop(0) if (steps := own[symbol.input]) else row_major
        return symbols

    def steps_in_place(self, index: int, array: Any) -> list[int] | None:
        """The strides with which kernels take an input as it lies; None if they need it row-major."""
        if index not in self.strides or arrays.dtype_of(array) != self.plan.inputs[index].dtype:
            return None
        if self.uploads(array) or not getattr(array.dtype, "isnative", True):
            return None
        return steps_of(array, self.strides[index])

    def uploads(self, array: Any) -> bool:
        return self._is_for_gpu and isinstance(array, np.ndarray)

    def lay_out(self, inputs: Sequence[Any], host_alignments: Sequence[int]) -> list[Any]:
        """The inputs as kernels take them, which for each is itself or a row-major copy."""
        return [
            array
            if index in self.strides and self.steps_in_place(index, array)
            else arrays.dense(array, declared.dtype, alignment)
            for index, (array, declared, alignment) in enumerate(
                zip(inputs, self.plan.inputs, host_alignments, strict=True)
            )
        ]

    def bind(self, inputs: Sequence[Any]) -> dict[str, int]:
        for declared, array in zip(self.plan.inputs, inputs, strict=True):
            dtype = arrays.dtype_of(array)
            is_usable = dtype == declared.dtype or (dtype in _INDEX_TYPES and declared.dtype in _INDEX_TYPES)
            if not is_usable or array.ndim != len(declared.shape):
                raise _mismatch(declared, array)
        for index in self.plan.updated:
            _check_writable(self.names[index], inputs[index])
        if self._unshared:
            self._check_unshared(inputs)
        return self._checked(inputs, self.symbols(inputs))

    def _check_unshared(self, inputs: Sequence[Any]) -> None:
        for pair in overlapping_pairs(inputs):
            if written := self._unshared & set(pair):
                name, other = (self.names[index] for index in sorted(pair, key=written.__contains__)[::-1])
                raise InputError(
                    f"{name}: got memory that {other} has too; expected its own, to update in place"
                )

    def bind_row_major(self, inputs: Sequence[Any]) -> dict[str, int]:
        """For a queue's arrays, which are taken as they are."""
        for declared, array in zip(self.plan.inputs, inputs, strict=True):
            if arrays.dtype_of(array) != declared.dtype or array.ndim != len(declared.shape):
                raise _mismatch(declared, array)
        return self._checked(inputs, self.symbols(inputs, are_row_major=True))

    def _checked(self, inputs: Sequence[Any], symbols: dict[str, int]) -> dict[str, int]:
        if self._extents(symbols) != list(chain.from_iterable(array.shape for array in inputs)):
            raise self._first_mismatch(inputs, symbols)
        for promise, size in zip(self.plan.promises, self._promised(symbols), strict=True):
            promises.check(promise, self.names, inputs, size)
        if self.plan.conditions and not all(held := self._conditions(symbols)):
            got = ", ".join(f"{symbol.name} = {symbols[symbol.name]}" for symbol in self._lengths)
            assumed = self.plan.conditions[held.index(0)].text
            raise InputError(f"arguments: got {got}; expected {assumed}, as the model's code assumes")
        return symbols

    def _first_mismatch(self, inputs: Sequence[Any], symbols: dict[str, int]) -> InputError:
        index, declared = next(
            (index, declared)
            for index, declared in enumerate(self.plan.inputs)
            if formulas.evaluator(declared.shape)(symbols) != list(inputs[index].shape)
        )
        words = " ".join(map(str, declared.shape)).replace("(", " ").replace(")", " ").split()
        sources = "".join(
            f", with {symbol.name} = {symbols[symbol.name]} from {self.names[symbol.input]}"
            for symbol in self.plan.symbols
            if symbol.name in words and (symbol.input != index or words.count(symbol.name) > 1)
        )
        return _mismatch(declared, inputs[index], sources)


def _mismatch(declared: Array, array: Any, sources: str = "") -> InputError:
    expected = describe(declared.shape, declared.dtype)
    return InputError(f"{declared.name}: got {arrays.type_of(array)}; expected {expected}{sources}")


def _check_writable(name: str, array: Any) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InputError(f"{name}: got a read-only array; expected one to update in place")
    if overlaps_itself(array):
        got = f"{arrays.type_of(array)} with strides of {list(byte_strides(array))} bytes, whose rows overlap"
        raise InputError(f"{name}: got {got}; expected rows that lie apart, to update in place")
