"""Split-KV for decoding: the plan of splits, and the kernel that combines their partial results."""

from collections.abc import Sequence
from functools import reduce
from math import inf
from operator import mul

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.sparse_mla import CombineSplits, PlanSplits
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import (
    Buffers,
    Schedule,
    register_schedules,
    table_row,
)
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.sparse_mla.common import SPLIT_UNIT, list_prefixes, sinks
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, round_robin
from tilegate.passes.schedules.tiling import Rules, one_of, power_of_two_above

COMBINED_HEADS = 4
SPLIT_COST = 2
"""In units of a list: what it takes to start another split and to store its partial result."""


class PortablePlanSplits(Schedule[PlanSplits]):
    """The lists lie end to end, and each partition takes an equal run of them (stream-K).

    Every block works out the whole plan, and block i writes each token's i-th split.
    """

    warps = 1
    tokens: int

    def rules(self) -> Rules:
        return {"tokens": one_of([64], "one warp scans their work, with two to a lane")}

    def blocks(self) -> Size:
        lists = (self.types[f"{prefix}indices"] for prefix in list_prefixes(self.types))
        longest = sum(ceil_div(indices.extent(2), SPLIT_UNIT) for indices in lists)
        return sizes.minimum(sizes.parse(self.op.partitions), longest)

    def units(self, buffers: Buffers, first: tl.Value) -> tl.Value:
        """The work of the tokens from `first` on; none for those past the last."""
        tokens, total = tl.iota(self.tokens, tl.ROWS) + first, tl.full((self.tokens, 1), 0)
        for prefix in list_prefixes(buffers):
            topk, lengths = buffers[f"{prefix}indices"].extent(2), buffers.get(f"{prefix}topk_length")
            length = tl.as_index(lengths[tokens // self.op.drafts].load()) if lengths else topk
            total = tl.maximum(total + ceil_div(tl.clamp(length, 0, topk), SPLIT_UNIT), 1)
        return tl.where(tokens < buffers["indices"].size(0), total, 0)

    def run_length(self, lists: Buffers, partitions: tl.Value) -> tuple[tl.Value, tl.Value]:
        """The units of a partition, and what each list is padded to a multiple of.

        A run may be a little longer than it must be, so that no partition holds parts of two equal lists.
        """
        tokens = tl.maximum(lists["indices"].size(0), 1)
        total, longest = (tl.Variable(tl.full((1, 1), least)) for least in (0, 1))
        for first in tl.loop(0, tokens, self.tokens):
            work = self.units(lists, first)
            total += tl.reduce("sum", work, tl.ROWS)
            longest.set(tl.maximum(longest, tl.reduce("max", work, tl.ROWS)))
        least = ceil_div(total, partitions)
        aligned = ceil_div(longest * ceil_div(tokens, partitions), tl.maximum(partitions // tokens, 1))
        is_aligned = aligned <= least + SPLIT_COST
        return tl.where(is_aligned, aligned, least), tl.where(is_aligned & (tokens <= partitions), aligned, 1)

    def program(
        self,
        splits: tl.Buffer,
        first_splits: tl.Buffer,
        live: tl.Buffer,
        split_tokens: tl.Buffer,
        **lists: tl.Buffer,
    ) -> None:
        index, partitions = tl.block_id(), tl.unsigned(first_splits.size(0) - 1)
        run, padding = self.run_length(lists, partitions)
        dealt, planned, partials, token_count = (tl.Variable(tl.full((1, 1), 0)) for _ in range(4))
        for first in tl.loop(0, split_tokens.size(0), self.tokens):
            work, token = self.units(lists, first), tl.iota(self.tokens, tl.ROWS) + first
            before = tl.unsigned(_take(dealt, ceil_div(work, padding) * padding))
            count = tl.where(work > 0, ceil_div(before % run + work, run), 0)
            is_split, offset = count > 1, index * run - before % run
            first_split, first_partial = _take(planned, count), _take(partials, tl.where(is_split, count, 0))
            start, stop = (tl.clamp(bound, 0, work) * SPLIT_UNIT for bound in (offset, offset + run))
            split = token, start, stop, tl.where(is_split, first_partial + index, -1)
            _write(splits, first_split + index, index < count, split)
            leads = (index < count) & (offset >= 0)
            _write(first_splits, before // run + index, leads, [first_split + index])
            entry = token, first_partial, count
            _write(split_tokens, _take(token_count, is_split.to(i32)), is_split & (index == 0), entry)
        with tl.when(index == 0):
            for place, total in enumerate((planned, token_count)):
                live[tl.Span(place, 1)].store(total)
            for idle in tl.loop(tl.scalar(ceil_div(dealt, run)), partitions + 1, self.tokens):
                first_splits[tl.Span(idle, self.tokens), 0].store(planned)


def _write(table: tl.Buffer, rows: tl.Value, is_wanted: tl.Value, fields: Sequence[tl.Value]) -> None:
    for column, field in enumerate(fields):
        table[tl.where(is_wanted, rows, -1), column].store(field)


def _take(taken: tl.Variable, counts: tl.Value) -> tl.Value:
    """Deals out consecutive numbers, and returns the first that each row gets."""
    firsts = tl.scan(counts, tl.ROWS) - counts + taken
    taken.set(taken + tl.reduce("sum", counts, tl.ROWS))
    return firsts


class PortableCombineSplits(Schedule[CombineSplits]):
    """A softmax over the splits, whose scores are their log-sum-exps and whose values are their outputs."""

    splits: int
    """The outputs that a block loads at once."""
    per_sm = 8

    def rules(self) -> Rules:
        return {"splits": one_of([8, 4], "a block holds the outputs of so many in registers")}

    def blocks(self) -> Size:
        tokens, heads, _ = self.types["out"].shape
        return persistent_blocks(tokens * heads, per_sm=self.per_sm)

    def program(self, split_tokens: tl.Buffer, live: tl.Buffer, **buffers: tl.Buffer) -> None:
        """Many tokens have few splits each, so a block then takes several heads at once."""
        heads, tokens = buffers["out"].extent(1), live.read(1)
        are_many = tokens * heads > tl.block_count()
        for size, applies in (1, ~are_many), (COMBINED_HEADS, are_many):
            tiles = ceil_div(heads, size)
            for number, _ in round_robin(tl.where(applies, tokens * tiles, 0)):
                token, first, count = table_row(split_tokens, number // tiles)
                self.combine(buffers, token, tl.Span(number % tiles * size, size), first, first + count)

    def combine(
        self, buffers: Buffers, token: tl.Value, heads: tl.Span, start: tl.Value, stop: tl.Value
    ) -> None:
        columns, lse = tl.Span(0, power_of_two_above(buffers["out"].extent(2))), buffers["lse"]
        softmax, acc = OnlineSoftmax(heads.size), tl.Variable(tl.zeros((heads.size, columns.size)))
        for first in tl.loop(start, stop, step := self.splits // heads.size):
            some = [tl.where(first + i < stop, first + i, -1) for i in range(step)]
            scores = [tl.where(each < 0, -inf, buffers["partial_lse"][each, heads].load().T) for each in some]
            values = [buffers["partial_out"][split, heads, columns].load(run=4) for split in some]
            new_max = reduce(tl.maximum, scores, softmax.row_max.get())
            rescale, probs = (
                tl.exp2(softmax.row_max - new_max),
                [tl.exp2(score - new_max) for score in scores],
            )
            acc.set(sum(map(mul, values, probs), acc * rescale))
            softmax.row_sum.set(sum(probs, softmax.row_sum * rescale))
            softmax.row_max.set(new_max)
        normalizer = softmax.normalizer(sinks(buffers, heads))
        buffers["out"][token, heads, columns].store(acc * normalizer)
        lse[token // lse.extent(2), heads, token % lse.extent(2)].store(softmax.lse())


register_schedules(PlanSplits, PortablePlanSplits)
register_schedules(CombineSplits, PortableCombineSplits)
