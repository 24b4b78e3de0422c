"""The lightning indexer. Keys are on the M side, so the sum over heads stays within a few lanes."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf
from operator import add
from typing import Any

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.kernels.indexer import IndexerScores, ScoreAndSelect
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.indexer.top_k import Row, Threshold, range_of
from tilegate.passes.schedules.schedule import (
    MMA_STEP,
    Buffers,
    OpT,
    Schedule,
    register_schedules,
)
from tilegate.passes.schedules.sequences import entry
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, round_robin
from tilegate.passes.schedules.tiling import Rules, one_of
from tilegate.passes.work import CONTEXT, PROMPT, Work, typical

BLOCK_KEYS = 2048
MASKED_TOGETHER = 256
Range = tuple[tl.Value, tl.Value]
KeyTile = tuple[tl.Matrix, tl.Matrix | None]
"""The keys of some positions, and their scales."""


def key_rows(buffers: Buffers, span: tl.Span) -> tl.Span | tl.Value:
    rows = buffers.get("key_rows")
    return entry(rows, tl.iota(span.size, tl.ROWS) + span.start) if rows else span


def _key_tile(buffers: Buffers, span: tl.Span, depth: tl.Span) -> KeyTile:
    scales = buffers.get("key_scales")
    return buffers["keys"][key_rows(buffers, span), depth], scales[span] if scales else None


class Scoring(Schedule[OpT]):
    may_not_fit = True
    occupancy = 2
    tokens: int
    """Tokens that share each tile of keys."""
    keys: int

    @property
    def heads(self) -> int:
        return round_up(self.types["q"].extent(1), MMA_STEP)

    @property
    def depth(self) -> int:
        return round_up(self.types["q"].extent(2), 2 * MMA_STEP)

    @property
    def parts(self) -> list[slice]:
        """Each token's heads."""
        return [slice(index * self.heads, (index + 1) * self.heads) for index in range(self.tokens)]

    def rules(self) -> Rules:
        most_columns = 256 if self.target.warpgroup_warps else 128
        most = max(1, min(ScoreAndSelect.BLOCK_ROWS, most_columns // self.heads))
        return {
            "keys": one_of([64, MMA_STEP], "keys are the rows of a warpgroup's MMA, or of a warp's"),
            "tokens": one_of(range(most, 0, -1), f"their heads are an MMA's columns, {most_columns} at most"),
        }

    def work(self) -> Work:
        """As if every token saw every key."""
        q, scores = self.types["q"], self.types["scores"]
        tokens, keys = typical(q.shape[0], PROMPT), typical(scores.shape[1], CONTEXT)
        return Work(
            sizes=f"{tokens} tokens and {keys} keys",
            tiles=ceil_div(tokens, self.tokens) * ceil_div(keys, self.keys),
            memory_bytes=keys * (self.depth * q.dtype.bytes + tokens * scores.dtype.bytes),
            loaded_bytes=self.keys * self.depth * q.dtype.bytes,
            stored_bytes=0,
            flops=self.tokens * self.heads * self.keys * self.depth * q.dtype.bytes,  # FP8 runs twice as fast
            round_trips=0,
        )

    def score(
        self, buffers: Buffers, first_token: tl.Value, first_row: tl.Value, start: tl.Operand, stop: tl.Value
    ) -> tuple[tl.Value, tl.Value]:
        """Scores what the tokens' ranges cover of `start` to `stop`, and returns that part's bounds."""
        tokens, size = self.tokens_from(buffers, first_token), buffers["scores"].size(1)
        rows = [first_row + index for index in range(self.tokens)]
        ranges = [range_of(buffers, token, size) for token in tokens]
        return self.score_ranges(buffers, tokens, rows, ranges, start, stop, partial(_key_tile, buffers))

    def tokens_from(self, buffers: Buffers, first: tl.Value) -> list[tl.Value]:
        return [tl.minimum(first + index, buffers["q"].size(0) - 1) for index in range(self.tokens)]

    def score_ranges(
        self,
        buffers: Buffers,
        tokens: Sequence[tl.Value],
        rows: Sequence[tl.Value],
        ranges: Sequence[Range],
        start: tl.Operand,
        stop: tl.Value,
        key_tile: Callable[[tl.Span, tl.Span], KeyTile],
    ) -> tuple[tl.Value, tl.Value]:
        q, dtype = buffers["q"], self.target.operand_dtype(buffers["q"].dtype)
        start, stop = self.covered(ranges, start, stop)
        heads, depth = tl.Span(0, self.heads), tl.Span(0, self.depth)
        with tl.when(start < stop):
            queries = tl.smem("queries", (self.tokens * self.heads, self.depth), dtype)
            for token, part in zip(tokens, self.parts, strict=True):
                tl.copy(q[token, heads, depth], queries[part, :])
            epilogue = Epilogue(self, buffers, tokens, rows, ranges)
            for first in tl.loop(start, stop, self.keys):
                keys, key_scales = key_tile(tl.Span(first, self.keys), depth)
                scales = 1 if key_scales is None else key_scales.load().T.to(f32)
                qk = tl.mma(tl.staged("keys", keys, dtype), queries.T)
                epilogue.store(epilogue.weigh(qk), scales, first)
        return start, stop

    def covered(self, ranges: Sequence[Range], start: tl.Operand, stop: tl.Value) -> Range:
        """The whole tiles of keys from `start` to `stop` that the ranges reach."""
        starts, stops = zip(*ranges, strict=True)
        start = tl.clamp(reduce(tl.minimum, starts) // self.keys * self.keys, start, stop)
        return start, tl.clamp(ceil_div(reduce(tl.maximum, stops), self.keys) * self.keys, start, stop)

    def mask(self, buffers: Buffers, first_row: tl.Value, *gaps: Range) -> None:
        """Fills what no range reaches."""
        for first, end in gaps if self.op.options.get("masks") else ():
            for at in tl.loop(first, end, MASKED_TOGETHER):
                for index in range(self.tokens):
                    buffers["scores"][first_row + index, tl.Span(at, MASKED_TOGETHER, end), 0].store(-inf)


class Epilogue:
    """From K Q' to the scores of some tokens, which go to `rows`."""

    def __init__(
        self,
        schedule: Scoring[Any],
        buffers: Buffers,
        tokens: Sequence[tl.Value],
        rows: Sequence[tl.Value],
        ranges: Sequence[Range],
    ) -> None:
        self.schedule, self.scores, self.rows, self.ranges = schedule, buffers["scores"], rows, ranges
        self.weights = [
            buffers["weights"][token, tl.Span(0, schedule.heads)].load().to(f32) for token in tokens
        ]

    def weigh(self, qk: tl.Value) -> list[tl.Value]:
        """For each token, sums over the heads that a thread holds: in order, so as multiply-adds."""
        target, heads, sums = self.schedule.target, self.schedule.heads, []
        step = target.mma_instruction(f32).n if target.is_gpu else heads
        for part, weights in zip(self.schedule.parts, self.weights, strict=True):
            terms = tl.maximum(qk[:, part], 0.0) * weights
            sums.append(reduce(add, (terms[:, first : first + step] for first in range(0, heads, step))))
        return sums

    def store(self, sums: Sequence[tl.Value], scales: tl.Operand, first: tl.Value) -> None:
        count, totals = sums[0].shape[tl.ROWS], [tl.reduce("sum", each, tl.COLUMNS) for each in sums]
        for total, row, (least, end) in zip(totals, self.rows, self.ranges, strict=True):
            scores = total * scales
            if self.schedule.op.options.get("masks"):
                positions = tl.iota(count, tl.ROWS) + first
                scores = tl.where((positions >= least) & (positions < end), scores, -inf)
            self.scores[row, tl.Span(first, count), 0].store(scores)


class PortableScores(Scoring[IndexerScores]):
    def blocks(self) -> Size:
        rows, columns, _ = self.types["scores"].shape
        return ceil_div(rows, self.tokens) * ceil_div(columns, BLOCK_KEYS)

    def program(self, **buffers: tl.Buffer) -> None:
        groups = ceil_div(buffers["scores"].size(0), self.tokens)
        token, start = tl.block_id() % groups * self.tokens, tl.block_id() // groups * BLOCK_KEYS
        stop = start + BLOCK_KEYS
        scored_start, scored_stop = self.score(buffers, token, token, start, stop)
        self.mask(buffers, token, (start, scored_start), (scored_stop, stop))


class PortableScoreAndSelect(Scoring[ScoreAndSelect]):
    @property
    def warps(self) -> int:  # type: ignore[override]
        """On a CPU, it only sets the length of top-k's chunks."""
        return 4 if self.target.is_gpu else 64

    def blocks(self) -> Size:
        return persistent_blocks(self.types["scores"].shape[0] // self.tokens, per_sm=self.occupancy)

    def program(self, **buffers: tl.Buffer) -> None:
        scores, positions, first_row = buffers["scores"], buffers["positions"], tl.block_id() * self.tokens
        tokens = positions.size(0)
        for number, _ in round_robin(ceil_div(tokens, self.tokens)):
            first = number * self.tokens
            self.score(buffers, first, first_row, 0, scores.size(1))
            for token in tl.loop(first, tl.minimum(first + self.tokens, tokens)):
                row = Row(scores, token - first + first_row, *range_of(buffers, token, scores.size(1)), self)
                threshold = Threshold(*row.threshold(positions.extent(1)), tl.as_value(0), tl.as_value(0))
                for chosen in row.chosen(row.start, row.stop, threshold):
                    positions[token, chosen.places].store(chosen.positions)
                row.fill_up(positions, token)


register_schedules(ScoreAndSelect, PortableScoreAndSelect)
