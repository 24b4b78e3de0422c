"""The table of segments, as the launches that follow `PlanSegments` read it."""

from dataclasses import dataclass

from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import Buffers, table_row
from tilegate.passes.schedules.sequences import Sequences, entry


def sequence_bounds(buffers: Buffers, sequence: tl.Value, sequences: tl.Value) -> tuple[tl.Value, tl.Value]:
    """Of one sequence or a column of them. They are clamped, so that wild ones stay inside the arrays."""
    tokens = buffers["q"].size(0)
    if cu_seqlens := buffers.get("cu_seqlens"):
        start = Sequences(cu_seqlens, tokens).offset(sequence)
        return start, tl.clamp(entry(cu_seqlens, sequence + 1), start, tokens)
    each = tokens // tl.maximum(sequences, 1)
    return sequence * each, (sequence + 1) * each


@dataclass(frozen=True)
class PlannedSegments:
    buffers: Buffers

    def count(self) -> tl.Value:
        return tl.minimum(self.buffers["segment_count"].read(0), self.buffers["segments"].size(0))

    def row(self, row: tl.Value) -> list[tl.Value]:
        return table_row(self.buffers["segments"], row)

    def length(self, row: tl.Value) -> tl.Value:
        _, start, stop, *_ = self.row(row)
        return stop - start


class Segments(PlannedSegments):
    """Where the plan has not run, each sequence is a row, in the order given."""

    @property
    def is_planned(self) -> tl.Value:
        return self.buffers["segment_count"].size(0) > 0

    def if_planned(self, index: tl.Value) -> tl.Value:
        """Into one of the plan's results. Or else one outside, as they are unwritten."""
        return tl.where(self.is_planned, index, -1)

    def count(self) -> tl.Value:
        return tl.where(self.is_planned, super().count(), self.buffers["segments"].size(0))

    def row(self, row: tl.Value) -> list[tl.Value]:
        bounds = sequence_bounds(self.buffers, row, self.buffers["segments"].size(0))
        fields = zip(super().row(self.if_planned(row)), (row, *bounds, *bounds), strict=True)
        return [tl.unsigned(tl.where(self.is_planned, planned, given)) for planned, given in fields]
