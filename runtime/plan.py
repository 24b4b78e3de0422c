"""The launch plan: all that a call needs to know, with sizes as formulas of the symbols.

It is part of the saved format, so a change here needs a new `saved.FORMAT_VERSION`.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from tilegate.runtime.spec import Strides

ENTRY = "run"
"""The VM function that runs a call. It takes each symbol, `_cores`, each input and result, the workspace,
each weight, and the device's address of each buffer in `Plan.addressed`."""
RECORD = "record"
"""The VM function that takes the same, and returns the commands for any number of runs."""
REPLAY = "replay"
"""The VM function that runs such commands, and waits."""
SCRATCH = "scratch"
"""The VM function from each symbol and `_cores` to the bytes that calls need at the workspace's end."""
CORES = "_cores"
SPARE_BYTES = 256
"""What the workspace ends in, so that it is never empty."""

ALL_IN_RANGE = -(2**63)

Size = int | str


@dataclass(frozen=True)
class Array:
    name: str
    shape: list[Size]
    dtype: str
    bytes: Size
    """From the first element to the last, and at least one's worth: no device binds an empty buffer."""


@dataclass(frozen=True)
class Weight(Array):
    """An array that is bound once, by its key in the model."""

    aliases: list[str]
    """The keys of the weights that are tied to it."""
    axes: list[int]
    """`shape` is that of the model's own array with its axes in this order."""


@dataclass(frozen=True)
class Symbol:
    """An axis of an input is `slope * symbol + offset` long, or has a stride of `slope * symbol` bytes."""

    name: str
    input: int
    axis: int
    slope: int
    offset: int
    if_row_major: Size | None = None
    """Marks a stride, and is the symbol's value for a row-major input. `slope` is the input's alignment."""


@dataclass(frozen=True)
class Promise:
    """What an operator expects of an input.

    "offsets" never decrease and lie from 0 to `size`; "group_sizes" are not negative and sum to
    at most `size`; "one_per_sequence" has `size` rows; "unshared" overlaps no other input; "distinct" has
    no number from 0 to below `size` twice. "pages" is a block table into `size` pages, beside the sequences'
    lengths and offsets, whose numbers are the page size and the window.
    """

    kind: Literal["offsets", "group_sizes", "one_per_sequence", "unshared", "distinct", "pages"]
    input: int
    size: Size
    beside: list[int] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Condition:
    """What a model's code assumed of the symbols. It holds where `formula` is not 0."""

    formula: Size
    text: str


@dataclass(frozen=True)
class IndexCheck:
    """One of a model's lookups. Its buffer is an i64, and gets an index out of range or `ALL_IN_RANGE`."""

    buffer: int
    place: str
    expected: str


@dataclass(frozen=True)
class TensorMap:
    """What TMA knows of an array, which begins `start` bytes into its buffer. Axes go from the innermost."""

    start: int
    element_bytes: int
    extents: list[Size]
    strides: list[Size]
    """In bytes, of all axes but the first."""
    box: list[Size]
    swizzle_bytes: int
    l2_promotion: bool


@dataclass(frozen=True)
class Dispatch:
    kernel: str
    blocks: Size
    threads: int
    shared_bytes: int
    buffers: list[int]
    constants: list[Size]
    addressed: list[int] = field(default_factory=list)
    """More buffers, whose addresses follow the constants, each as its low and its high half."""
    tensor_maps: list[list[int]] = field(default_factory=list)
    """For each that the kernel can take by value, its place in `Plan.tensor_maps` and its buffer."""
    may_follow_anything: bool = False
    """Whether it can be a dependent launch even of work that writes its inputs, or uses its workspace."""


@dataclass(frozen=True)
class Call:
    """A function of ordinary ops, whose kernels IREE wrote. It writes the last of its buffers."""

    function: str
    buffers: list[int]


@dataclass(frozen=True)
class Output:
    buffer: int
    shape: list[Size]
    is_unsigned: bool = False


@dataclass(frozen=True)
class Plan:
    """Buffers are numbered through `inputs`, `results`, `temporaries` and `weights`."""

    target: str
    driver: str
    cpu_features: list[str]
    symbols: list[Symbol]
    promises: list[Promise]
    inputs: list[Array]
    updated: list[int] = field(default_factory=list, kw_only=True)
    """The inputs that kernels write in place."""
    state: list[list[str]] = field(default_factory=list, kw_only=True)
    """The keys of each of the last inputs. They are a model's buffers, found among its weights."""
    results: list[Array]
    """What kernels write and the call returns or checks. The caller allocates each."""
    temporaries: list[Array]
    """The rest of what kernels write. They lie in the caller's workspace."""
    dispatches: list[Dispatch]
    outputs: list[Output]
    returns_tuple: bool
    explanation: str
    slots: list[list[int]] = field(default_factory=list)
    """The workspace's parts, end to end. Each lists the buffers that reuse it, one after another."""
    weights: list[Weight] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    checks: list[IndexCheck] = field(default_factory=list)
    derived: dict[str, str] = field(default_factory=dict)
    """More symbols for constants and tensor maps, each a formula of those before it."""
    tensor_maps: list[TensorMap] = field(default_factory=list)

    @property
    def buffers(self) -> list[Array]:
        return [*self.inputs, *self.results, *self.temporaries, *self.weights]

    @property
    def own(self) -> int:
        """How many buffers the caller gives: the inputs and the results."""
        return len(self.inputs) + len(self.results)

    @cached_property
    def addressed(self) -> list[int]:
        return sorted({number for dispatch in self.dispatches for number in dispatch.addressed})

    @property
    def aligned(self) -> set[int]:
        """The buffers that IREE's kernels touch. Even on a CPU, those assume what a GPU's do."""
        return {number for call in self.calls for number in call.buffers}

    @property
    def strides(self) -> dict[int, Strides]:
        """Of the inputs that kernels take strided."""
        steps = [symbol for symbol in self.symbols if symbol.if_row_major is not None]
        return {s.input: Strides(tuple(t.axis for t in steps if t.input == s.input), s.slope) for s in steps}

    def is_updated_input(self, output: Output) -> bool:
        return output.buffer in self.updated and output.shape == self.inputs[output.buffer].shape

    def to_json(self) -> str:
        return json.dumps(self, separators=(",", ":"), default=_fields_of)

    @staticmethod
    def from_json(text: str) -> Plan:
        fields = json.loads(text)
        fields |= {key: [kind(**item) for item in fields.get(key, ())] for key, kind in _LISTS.items()}
        first = len(fields["inputs"]) + len(fields["results"])
        fields.setdefault("slots", [[first + i] for i in range(len(fields["temporaries"]))])  # format 1
        return Plan(**fields)


@dataclass(frozen=True, eq=False)
class Sizes:
    """The plan's formulas, evaluated for one call. They are not saved."""

    symbols: list[int]
    bytes: list[int]
    """Of each input and result, and last of the workspace."""
    offsets: list[int]
    """Of each temporary, within the workspace."""
    constants: list[int]
    grids: list[int]
    output_shapes: list[tuple[int, ...]]
    by_name: dict[str, int]
    """The symbols, with the derived ones."""

    def addresses(self, own: Sequence[int], weights: Sequence[int]) -> list[int]:
        """Of all the plan's buffers. `own` are those of the inputs, the results and the workspace."""
        return [*own[:-1], *map(own[-1].__add__, self.offsets), *weights]


_LISTS: dict[str, type] = {
    "symbols": Symbol,
    "promises": Promise,
    "inputs": Array,
    "results": Array,
    "temporaries": Array,
    "dispatches": Dispatch,
    "outputs": Output,
    "weights": Weight,
    "calls": Call,
    "conditions": Condition,
    "checks": IndexCheck,
    "tensor_maps": TensorMap,
}


def _fields_of(record: Any) -> dict[str, Any]:
    return {name: getattr(record, name) for name in record.__dataclass_fields__}
