"""The two ways in which an operator's call is taken over, neither of which the dispatch has to import."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tilegate.runtime.quantized import QuantizedArrays


class ForeignTensors(Protocol):
    """A framework that at times has to see the calls on its own tensors, say to compile or differentiate."""

    def claims(self, inputs: Mapping[str, Any]) -> bool:
        """Asked before every call, so it must be quick. An input may be a `Quantized`."""

    def call(
        self, op_name: str, inputs: Mapping[str, Any], dynamic: Mapping[str, str], options: Mapping[str, Any]
    ) -> Any:
        """Takes the place of `eager.run`."""

    def call_module(self, inputs: Mapping[str, Any], run: Callable[[], Any], works_in_place: bool) -> Any:
        """Takes the place of `run`, which calls a compiled module on `inputs`."""


FOREIGN_TENSORS: list[ForeignTensors] = []


class Tracer:
    """An array without values. An operator that is given one is recorded, and not run."""

    def record(self, op_name: str, inputs: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        """What the operator returns, as tracers."""
        raise NotImplementedError


@dataclass(frozen=True)
class Transposed:
    """`w.T` in a traced function, which is good only as the right side of `@`."""

    array: Tracer | QuantizedArrays
