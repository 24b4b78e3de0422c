"""The plans of split-KV. Every block works them out for itself, so that they cost no launch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.kernels.attention import AttentionKernel
from tilegate.dialect.kernels.paged_attention import UNIT, CombinePaged
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.attention.common import first_seen
from tilegate.passes.schedules.attention.pages import PagedSequences
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.sequences import LANES, column_sum


class EqualRuns:
    """For sequences of one length. What a run has of a sequence is the split `run + sequence`."""

    def __init__(self, sequences: tl.Value, splits: tl.Value) -> None:
        self.sequences, self.count = sequences, tl.unsigned(splits - sequences + 1)

    def sequences_of(self, run: tl.Value) -> tuple[tl.Value, tl.Value]:
        return run * self.sequences // self.count, ceil_div((run + 1) * self.sequences, self.count)

    def splits_of(self, sequence: tl.Value) -> tuple[tl.Value, tl.Value]:
        first = sequence * self.count // self.sequences
        return first + sequence, ceil_div((sequence + 1) * self.count, self.sequences) + sequence

    def share(self, run: tl.Value, sequence: tl.Value, units: tl.Value) -> list[tl.Value]:
        """Where the run starts and stops among the sequence's `units`."""
        ends = ((run + i) * self.sequences - sequence * self.count for i in (0, 1))
        return [tl.unsigned(tl.clamp(end, 0, self.count)) * units // self.count for end in ends]


class Share(NamedTuple):
    """A sequence's part in the plan; or, as columns, those of several."""

    token: tl.Value
    tokens: tl.Value
    history: tl.Value
    first_unit: tl.Value
    units: tl.Value
    """Of each token."""


class Split(NamedTuple):
    """What a run has of one token's keys."""

    sequence: tl.Value
    share: Share
    earlier_tokens: tl.Value
    """Among the sequence's new ones."""
    start: tl.Value
    stop: tl.Value
    """Of its cached keys."""
    is_last: tl.Value


class Run(NamedTuple):
    start: tl.Value
    stop: tl.Value
    """Among the units of all tokens."""
    sequences: tuple[tl.Value, tl.Value]
    share: Share
    """The first one's, so that a block need not read it after the launch before has ended."""
    earlier_units: tl.Value
    """Of the sequences before that one."""


@dataclass(frozen=True)
class PagedRuns:
    """The same for the lengths on the device, with a token in a sequence's place. No run is empty."""

    sequences: PagedSequences
    op: AttentionKernel | CombinePaged
    buffers: Buffers

    def run(self, number: tl.Value) -> Run:
        (own,) = self._units_before(self.sequences.tokens)
        count = self._count(total := column_sum(own))
        start, stop = (tl.minimum(number + i, count) * total // count for i in (0, 1))
        first, end, earlier = (tl.Variable(tl.full((LANES, 1), 0)) for _ in range(3))
        planned = tl.Variable(tl.scan(own, tl.ROWS) - own)
        for share in self._shares():
            units = share.tokens * share.units
            end += (planned < stop).to(i32)
            planned += units
            first += (planned <= start).to(i32)
            earlier += tl.where(planned <= start, units, 0)
        sequence = column_sum(first)
        return Run(start, stop, (sequence, column_sum(end)), self._share(sequence), column_sum(earlier))

    def splits_in(self, run: Run) -> Iterator[Split]:
        earlier_units, figures = tl.Variable(run.earlier_units), [tl.Variable(each) for each in run.share]
        for sequence in tl.loop(*run.sequences):
            with tl.when(sequence > run.sequences[0]):
                for figure, value in zip(figures, self._share(sequence), strict=True):
                    figure.set(value)
            share = Share(*map(tl.unsigned, figures))
            start, stop = (tl.unsigned(tl.maximum(end - earlier_units, 0)) for end in (run.start, run.stop))
            for token in tl.loop(start // share.units, tl.minimum(ceil_div(stop, share.units), share.tokens)):
                first, end = (tl.clamp(x - token * share.units, 0, share.units) for x in (start, stop))
                low, high = (tl.unsigned(share.first_unit + unit) * UNIT for unit in (first, end))
                yield Split(sequence, share, token, low, tl.minimum(high, share.history), end == share.units)
            earlier_units += share.tokens * share.units

    def splits_of(self, token: tl.Value) -> tuple[tl.Value, tl.Value]:
        """The start and stop of their numbers. Padding has none."""
        total, start, stop = map(column_sum, self._units_before(self.sequences.tokens, token, token + 1))
        count, total = self._count(total), tl.maximum(total, 1)
        first, last = (tl.unsigned(end * count - 1) // total for end in (start + 1, stop))
        return first + token, tl.where(start < stop, last + 1 + token, 0)

    def _units_before(self, *tokens: tl.Value) -> list[tl.Value]:
        """For each token, a column that adds up to them."""
        sums = [tl.Variable(tl.full((LANES, 1), 0)) for _ in tokens]
        for share in self._shares():
            for token, units in zip(tokens, sums, strict=True):
                units.set(units + tl.clamp(token - share.token, 0, share.tokens) * share.units)
        return [units.get() for units in sums]

    def _shares(self) -> Iterator[Share]:
        return map(self._share, self.sequences.by_lanes())

    def _share(self, sequence: tl.Value) -> Share:
        token, tokens = self.sequences.bounds(sequence)
        history = self.sequences.history(sequence, tokens)
        first_unit = first_seen(history, self.op) // UNIT
        units = tl.unsigned(ceil_div(history, UNIT) - first_unit + 1)
        return Share(token, tokens, history, first_unit, units)

    def _count(self, all_units: tl.Value) -> tl.Value:
        """Of the runs. Its product with the units must not overflow."""
        most = self.buffers["row_max"].size(1) - self.sequences.tokens + 1
        units = tl.unsigned(tl.maximum(all_units, 1))
        return tl.unsigned(tl.minimum(tl.minimum(most, units), (2**31 - 1) // units))
