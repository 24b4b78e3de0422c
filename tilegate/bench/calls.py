"""One call of an operator, split into a program for `tg.compile` and the arrays to run it on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tilegate as tg

_DYNAMIC_FIRST_AXIS = {
    **dict.fromkeys(["logits", "x", "ids", "weights"], "T"),
    **dict.fromkeys(["q", "k", "v", "log_gate", "beta", "indices", "topk_length"], "T"),
    "route_map": "P",
    "kv": "S",
    "cu_seqlens": "B",
    "initial_state": "N",
}


@dataclass(frozen=True)
class Program:
    """Calls that differ only in their numbers of tokens, sequences or cache rows have equal programs."""

    operator: str
    names: tuple[str, ...]
    specs: tuple[tg.Spec, ...]
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: Any) -> Any:
        return getattr(tg, self.operator)(**dict(zip(self.names, arrays, strict=True)), **dict(self.options))


def split_call(operator: str, arguments: Mapping[str, Any]) -> tuple[Program, list[Any]]:
    arrays = {name: value for name, value in arguments.items() if hasattr(value, "shape")}
    options = tuple((name, value) for name, value in arguments.items() if name not in arrays)
    dynamic = _DYNAMIC_FIRST_AXIS | ({} if "cu_seqlens" in arrays else {"initial_state": 1})
    specs = tuple(
        tg.Spec((dynamic.get(name, len(array)), *array.shape[1:]), array.dtype)
        for name, array in arrays.items()
    )
    return Program(operator, tuple(arrays), specs, options), list(arrays.values())
