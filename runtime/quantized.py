"""An argument that is several arrays: quantised values, and their scales."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

_COMPANIONS = ("scales", "tensor_scale", "metadata", "zero_points")


@dataclass(frozen=True, eq=False)
class QuantizedArrays:
    format: str
    values: Any
    scales: Any
    tensor_scale: Any = None
    metadata: Any = None
    zero_points: Any = None

    def _named(self, name: str) -> dict[str, Any]:
        companions = {f"{name}_{part}": getattr(self, part) for part in _COMPANIONS}
        return {name: self.values} | {key: array for key, array in companions.items() if array is not None}

    def _holding(self, arrays: Iterator[Any]) -> Self:
        return replace(self, **{key[1:] or "values": next(arrays) for key in self._named("")})


def spread(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Each array by its name. A quantised `w` becomes `w`, `w_scales` and so on."""
    arrays: dict[str, Any] = {}
    for name, argument in arguments.items():
        arrays |= argument._named(name) if isinstance(argument, QuantizedArrays) else {name: argument}
    return arrays


def arrays_in(arguments: Iterable[Any]) -> list[Any]:
    return list(spread({str(place): argument for place, argument in enumerate(arguments)}).values())


def gather(arguments: Mapping[str, Any], arrays: Iterator[Any]) -> list[Any]:
    """Undoes `spread`, with other arrays."""
    return [
        argument._holding(arrays) if isinstance(argument, QuantizedArrays) else next(arrays)
        for argument in arguments.values()
    ]


def formats_of(arguments: Mapping[str, Any]) -> dict[str, str]:
    return {
        f"{name}_format": each.format for name, each in arguments.items() if isinstance(each, QuantizedArrays)
    }
