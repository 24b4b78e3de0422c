"""The producer-consumer pipeline: stages of shared memory that one role fills and others use.

Items 0, 1, 2, ... pass through the stages in order. The passes derive the full and empty mbarriers.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from tilegate.dialect.ir.dtypes import DType, i32
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape

MOST_PACKED_STAGES = 16


class Pipeline:
    """Each stage has a matrix for each of `buffers`. Without any, it guards memory that lies elsewhere.

    With `round_robin`, the warpgroups of the producer each fill every so many items alone.
    """

    def __init__(
        self,
        label: str,
        stages: int = 1,
        buffers: Mapping[str, tuple[Shape, DType]] | None = None,
        *,
        round_robin: bool = False,
    ) -> None:
        self.rings = {name: tl.Ring(name, stages, *buffer) for name, buffer in (buffers or {}).items()}
        self.channel = tl.Channel(label, stages, round_robin=round_robin)

    def __getitem__(self, item: tl.Operand) -> "Stage":
        """The stage of an item that this role has acquired or waited for."""
        return Stage(self, tl.as_value(item))

    def matrix(self, buffer: str, item: tl.Value) -> tl.Matrix:
        return self.rings[buffer][item]

    @contextmanager
    def produce(self, item: tl.Operand) -> Iterator["Stage"]:
        """Waits for an empty stage, and afterwards commits what the body has copied or stored."""
        with self.channel.filling(item):
            yield self[item]

    def wait(self, item: tl.Operand) -> "Stage":
        self.channel.wait(item)
        return self[item]

    def release(self, item: tl.Operand) -> None:
        self.channel.release(item)

    @contextmanager
    def consume(self, item: tl.Operand) -> Iterator["Stage"]:
        yield self.wait(item)
        self.release(item)


class ScalarPipeline(Pipeline):
    """Hands a few counts and positions to roles that should not stop to work them out."""

    def __init__(self, label: str, most: int) -> None:
        super().__init__(label, 2, {"scalars": ((1, most), i32)})

    def send(self, item: tl.Value, scalars: Iterable[tl.Value]) -> None:
        with self.produce(item) as stage:
            for i, scalar in enumerate(scalars):
                stage["scalars"][:, i : i + 1].store(scalar)

    def read(self, item: tl.Value, count: int) -> list[tl.Value]:
        """Waits for the item, which the caller must release."""
        stage = self.wait(item)
        return [tl.unsigned(tl.scalar(stage["scalars"][:, i : i + 1].load())) for i in range(count)]


class PackedPipeline(Pipeline):
    """Its last buffer has only `rows` rows, one of `choices`. The room that this saves holds more stages.

    The buffers are equally wide, and a stage is one matrix of them all. One warp fills each item.
    """

    def __init__(
        self,
        label: str,
        stages: int,
        buffers: Mapping[str, tuple[Shape, DType]],
        rows: tl.Value,
        choices: range,
    ) -> None:
        *_, ((_, width), dtype) = buffers.values()
        *tops, height = accumulate((shape[0] for shape, _ in buffers.values()), initial=0)
        self.parts = dict(zip(buffers, map(slice, tops, [*tops[1:], height]), strict=True))
        heights = range(tops[-1] + choices.start, height + 1, choices.step)
        most = max(min(stages * height // heights.start, MOST_PACKED_STAGES), stages)
        super().__init__(label, most, round_robin=True)
        self.ring = tl.Ring(label, stages, (height, width), dtype)
        self.ring.pack(self.channel, tops[-1] + rows, heights)

    def matrix(self, buffer: str, item: tl.Value) -> tl.Matrix:
        return self.ring[item][self.parts[buffer], :]


@dataclass(frozen=True, eq=False)
class Stage:
    pipeline: Pipeline
    item: tl.Value

    def __getitem__(self, buffer: str) -> tl.Matrix:
        return self.pipeline.matrix(buffer, self.item)

    def get(self, buffer: str) -> tl.Matrix | None:
        return self[buffer] if buffer in self.pipeline.rings else None

    def copy(self, source: tl.Matrix, destination: tl.Matrix | str, **hints: Any) -> None:
        """Starts a TMA or cp.async load that consumers of this stage wait for."""
        matrix = self[destination] if isinstance(destination, str) else destination
        self.pipeline.channel.copy(self.item, source, matrix, **hints)
