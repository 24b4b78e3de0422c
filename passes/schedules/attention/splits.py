"""Split-KV by the lengths on the device. Every block works out the plan, so that it costs no launch."""

from collections.abc import Callable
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

SEQUENCES_AT_ONCE = 32


class Share(NamedTuple):
    """A sequence's part in the plan; or, as columns, those of several."""

    token: tl.Value
    tokens: tl.Value
    history: tl.Value
    first_unit: tl.Value
    units: tl.Value


class Split(NamedTuple):
    sequence: tl.Value
    share: Share
    """It has no tokens if there is no such split."""
    earlier_tokens: tl.Value
    """Among the sequence's new ones."""
    start: tl.Value
    stop: tl.Value
    """Of its cached keys."""
    is_last: tl.Value


@dataclass(frozen=True)
class SplitPlan:
    """A token gets the whole partitions that are its part of all the work, and at least one split.

    Splits are numbered in the order of the tokens, and `row_max` has a column for each.
    """

    sequences: PagedSequences
    op: AttentionKernel | CombinePaged
    buffers: Buffers

    def split(self, number: tl.Value) -> Split:
        sequence, first, count = self._find(lambda _, next_split: next_split <= number)
        share, own = self._share(sequence), tl.unsigned(number - first)
        start, stop = (share.units * (own % count + i) // count + share.first_unit for i in (0, 1))
        is_last = own % count == count - 1
        return Split(
            sequence, share, own // count, start * UNIT, tl.minimum(stop * UNIT, share.history), is_last
        )

    def splits_of(self, token: tl.Value) -> tuple[tl.Value, tl.Value]:
        """The start and stop of their numbers. Padding has none."""
        sequence, first, count = self._find(lambda share, _: share.token + share.tokens <= token)
        start, tokens = self.sequences.bounds(sequence)
        first += (token - start) * count
        return first, tl.where((token >= start) & (tokens > 0), first + count, first)

    def _find(self, is_before: Callable[[Share, tl.Value], tl.Value]) -> tuple[tl.Value, tl.Value, tl.Value]:
        """The first sequence that is not before some point, its first split, and each token's count of them.

        `is_before` is given sequences' shares, and the first split after each.
        """
        all_units, sequence, first, planned = (tl.Variable(tl.full((1, 1), 0)) for _ in range(4))
        for start in tl.loop(0, self.sequences.count, SEQUENCES_AT_ONCE):
            share = self._share(tl.iota(SEQUENCES_AT_ONCE, tl.ROWS) + start)
            all_units += tl.reduce("sum", share.tokens * share.units, tl.ROWS)
        total = tl.scalar(all_units)
        for start in tl.loop(0, self.sequences.count, SEQUENCES_AT_ONCE):
            numbers = tl.iota(SEQUENCES_AT_ONCE, tl.ROWS) + start
            share = self._share(numbers)
            splits = share.tokens * self._count(share, total)
            is_passed = is_before(share, tl.scan(splits, tl.ROWS) + planned) & (
                numbers < self.sequences.count
            )
            sequence += tl.reduce("sum", is_passed.to(i32), tl.ROWS)
            first += tl.reduce("sum", tl.where(is_passed, splits, 0), tl.ROWS)
            planned += tl.reduce("sum", splits, tl.ROWS)
        found = tl.unsigned(tl.scalar(sequence))
        return found, tl.scalar(first), self._count(self._share(found), total)

    def _share(self, sequence: tl.Value) -> Share:
        token, tokens = self.sequences.bounds(sequence)
        history = self.sequences.history(sequence, tokens)
        first_unit = first_seen(history, self.op) // UNIT
        return Share(
            token, tokens, history, first_unit, tl.unsigned(ceil_div(history, UNIT) - first_unit + 1)
        )

    def _count(self, share: Share, all_units: tl.Value) -> tl.Value:
        partitions = tl.unsigned(self.buffers["row_max"].size(1) - self.sequences.tokens + 1)
        return tl.clamp(share.units * partitions // tl.maximum(tl.unsigned(all_units), 1), 1, share.units)
