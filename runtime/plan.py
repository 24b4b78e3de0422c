"""The launch plan: all that a call needs to know, with sizes as formulas of the symbols.

It is part of the saved format, so a change here needs a new `saved.FORMAT_VERSION`.
"""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Literal

ENTRY = "run"
"""The VM function that takes each symbol, `_cores`, each input and result, and the workspace."""
CORES = "_cores"

Size = int | str


@dataclass(frozen=True)
class Array:
    name: str
    shape: list[Size]
    dtype: str
    bytes: Size
    """At least one element's worth, since no device binds an empty buffer."""


@dataclass(frozen=True)
class Symbol:
    """An axis of an input is `slope * symbol + offset` long."""

    name: str
    input: int
    axis: int
    slope: int
    offset: int


@dataclass(frozen=True)
class Promise:
    """What an operator expects of an input.

    "offsets" never decrease and lie from 0 to `size`; "group_sizes" are not negative and sum to
    at most `size`; "one_per_sequence" has `size` rows.
    """

    kind: Literal["offsets", "group_sizes", "one_per_sequence"]
    input: int
    size: Size


@dataclass(frozen=True)
class Dispatch:
    kernel: str
    blocks: Size
    threads: int
    shared_bytes: int
    buffers: list[int]
    constants: list[Size]


@dataclass(frozen=True)
class Output:
    buffer: int
    shape: list[Size]


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered through `inputs`, then `results`, then `temporaries`."""

    target: str
    driver: str
    cpu_features: list[str]
    symbols: list[Symbol]
    promises: list[Promise]
    inputs: list[Array]
    updated: list[int] = field(default_factory=list, kw_only=True)
    """The inputs that kernels write in place."""
    results: list[Array]
    """What kernels write and the call returns. The caller allocates each."""
    temporaries: list[Array]
    """The rest of what kernels write. They lie end to end in the caller's workspace."""
    dispatches: list[Dispatch]
    outputs: list[Output]
    returns_tuple: bool
    explanation: str

    @property
    def buffers(self) -> list[Array]:
        return [*self.inputs, *self.results, *self.temporaries]

    def is_updated_input(self, output: Output) -> bool:
        return output.buffer in self.updated and output.shape == self.inputs[output.buffer].shape

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @staticmethod
    def from_json(text: str) -> Plan:
        fields = json.loads(text)
        return Plan(**fields | {key: [kind(**item) for item in fields[key]] for key, kind in _LISTS.items()})


_LISTS: dict[str, type] = {
    "symbols": Symbol,
    "promises": Promise,
    "inputs": Array,
    "results": Array,
    "temporaries": Array,
    "dispatches": Dispatch,
    "outputs": Output,
}
