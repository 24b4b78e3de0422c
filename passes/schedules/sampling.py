"""Sampling without a sort. Greedy rows need only the summaries of their chunks.

For the others, top-k and top-p each find their threshold by bisection, and the draw is the Gumbel-max trick.
A pass over a row reads only its shortlist, where that has all the scores that still count.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from tilegate.dialect.graph.sampling import SETTINGS
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.kernels.sampling import CHUNK, LISTED, SampleKernel, SummarizeLogits, list_columns
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.fused.reductions import within_block, within_warp
from tilegate.passes.schedules.schedule import LOG2_E, Buffers, Schedule, register_schedules
from tilegate.passes.schedules.tiling import Rules, halving, one_of, power_of_two_above

LOWEST = -1e30
"""Stands for -inf, from which no bisection could start."""
MOST_BISECTIONS = 256
"""Enough to halve the range from `LOWEST` down to the least difference of two f32."""
LANE_COLUMNS, CPU_COLUMNS = 4, 256
LOADS_IN_FLIGHT = 4
CANDIDATES = 3
"""Of each column."""
Weight: TypeAlias = Callable[[tl.Value], tl.Operand]
Scores: TypeAlias = Callable[[tl.Value], Iterable[tl.Value]]
"""Tiles that hold at least those from a given score on."""
Launch = TypeVar("Launch", bound=KernelOp)


@dataclass(frozen=True, eq=False)
class Part:
    """Some neighbouring tokens of a row."""

    tokens: tl.Value
    logits: tl.Value
    scores: tl.Value
    """The logits after the repetition penalty."""


class Row:
    def __init__(
        self, buffers: Buffers, number: tl.Value, schedule: "RowSchedule[Any]", columns: int
    ) -> None:
        self.buffers, self.number, self.columns = buffers, number, columns
        self.threads = schedule.warps * schedule.target.lanes if schedule.target.is_gpu else 0
        self.vocabulary, self.slot = buffers["logits"].extent(1), buffers["slots"].read(number)
        self.penalty = self.setting("repetition_penalty")

    def setting(self, name: str) -> tl.Value:
        return self.buffers["settings"].read(self.number, SETTINGS.index(name))

    def chunk(self, chunk: tl.Value) -> Iterator[Part]:
        logits, seen = self.buffers["logits"], self.buffers["seen"]
        penalised_slot = tl.where(self.penalty != 1, self.slot, -1)
        for spans in self._spans(chunk * CHUNK, min(CHUNK, self.vocabulary)):
            loaded = [(logits[self.number, s].load(), seen[penalised_slot, s].load()) for s in spans]
            for span, (raw, is_seen) in zip(spans, loaded, strict=True):
                tokens = tl.iota(self.columns, tl.COLUMNS) + span.start
                own = tl.where((tokens >= self.vocabulary) | (raw.to(f32) < LOWEST), LOWEST, raw.to(f32))
                penalised = own * tl.where(own < 0, self.penalty, 1.0 / self.penalty)
                yield Part(tokens, own, tl.where((is_seen != 0) & (own > LOWEST), penalised, own))

    def shortlist(self) -> Iterator[Part]:
        scores, tokens = self.buffers["listed_scores"], self.buffers["listed_tokens"]
        for spans in self._spans(0, scores.extent(1)):
            loaded = [(scores[self.number, s].load(), tokens[self.number, s].load()) for s in spans]
            for span, (own, own_tokens) in zip(spans, loaded, strict=True):
                own = tl.where(tl.iota(self.columns, tl.COLUMNS) + span.start < scores.extent(1), own, LOWEST)
                yield Part(own_tokens, own, own)

    def reaching(self, least: tl.Value) -> Iterator[Part]:
        """One pass over at least the scores from `least` on."""
        with tl.when(is_listed := least > self.best_unlisted):
            yield from self.shortlist()
        for chunk in tl.loop(0, tl.where(is_listed, 0, ceil_div(self.vocabulary, CHUNK))):
            with tl.when(self.buffers["best_scores"].read(self.number, chunk) >= least):
                yield from self.chunk(chunk)

    def store_shortlist(self, chunk: tl.Value) -> None:
        kept = [(self.variable(LOWEST), self.variable(0)) for _ in range(LISTED)]
        unlisted = self.variable(LOWEST)
        for part in self.chunk(chunk):
            loser, losing_token = part.scores, part.tokens
            for best, token in kept:
                wins, old, old_token = loser > best, best.get(), token.get()
                best.set(tl.where(wins, loser, old))
                token.set(tl.where(wins, losing_token, old_token))
                loser, losing_token = tl.where(wins, old, loser), tl.where(wins, old_token, losing_token)
            unlisted.set(tl.maximum(unlisted, loser))
        self.buffers["best_unlisted"][self.number, tl.Span(chunk, 1)].store(self.across("max", unlisted))
        for place, (best, token) in enumerate(kept):
            span = tl.Span((chunk * LISTED + place) * self.columns, self.columns)
            self.buffers["listed_scores"][self.number, span].store(best)
            self.buffers["listed_tokens"][self.number, span].store(token)

    def of_chunks(self, name: str, beyond: float) -> tl.Value:
        count = self.buffers[name].extent(1)
        loaded = self.buffers[name][self.number, tl.Span(0, power_of_two_above(count))].load()
        return tl.where(tl.iota(loaded.shape[1], tl.COLUMNS) < count, loaded, beyond)

    @property
    def best_unlisted(self) -> tl.Value:
        return self.across("max", self.of_chunks("best_unlisted", LOWEST))

    def _spans(self, start: tl.Operand, length: int) -> Iterator[list[tl.Span]]:
        """A loop over those that are loaded together."""
        loads = min(LOADS_IN_FLIGHT, ceil_div(length, self.columns)) if self.threads else 1
        for first in tl.loop(0, length, loads * self.columns):
            yield [tl.Span(start + first + load * self.columns, self.columns) for load in range(loads)]

    def across(self, kind: str, tile: tl.Value) -> tl.Value:
        is_long = self.threads and tile.shape[tl.COLUMNS] % (self.threads * LANE_COLUMNS) == 0
        return tl.scalar(
            within_block(self.threads, LANE_COLUMNS, kind, tile) if is_long else within_warp(kind, tile)
        )

    def variable(self, start: float) -> tl.Variable:
        return tl.Variable(tl.full((1, self.columns), start))

    def sum(self, parts: Iterator[Part], term: Callable[[Part], tl.Value]) -> tl.Value:
        total = self.variable(0.0)
        for part in parts:
            total.set(total + term(part))
        return self.across("sum", total)

    def argmax(self, parts: Iterator[Part], key: Callable[[Part], tl.Value]) -> tuple[tl.Value, tl.Value]:
        keys, tokens = self.variable(LOWEST), self.variable(0)
        for part in parts:
            tokens.set(tl.where((own := key(part)) > keys, part.tokens, tokens))
            keys.set(tl.maximum(keys, own))
        return self.first_highest(keys, tokens)

    def first_highest(self, keys: tl.Value, tokens: tl.Value) -> tuple[tl.Value, tl.Value]:
        """The first token with the highest key, and that key."""
        highest = self.across("max", keys)
        return self.across("min", tl.where(keys == highest, tokens, self.vocabulary - 1)), highest

    def candidates(self) -> tuple[list[tl.Value], tl.Value]:
        """The best few scores of each column, and the best of all the others."""
        *kept, dropped = (self.variable(LOWEST) for _ in range(CANDIDATES + 1))
        for part in self.shortlist():
            loser = part.scores
            for best in (*kept, dropped):
                loser, winner = tl.minimum(best, loser), tl.maximum(best, loser)
                best.set(winner)
        return [best.get() for best in kept], tl.maximum(self.across("max", dropped), self.best_unlisted)

    def bisect(
        self, scores: Scores, weight: Weight, wanted: tl.Value, least: tl.Value, most: tl.Value
    ) -> tl.Value:
        """The highest score such that those which reach it weigh `wanted`.

        Each bound moves on to the nearest real score, so they meet after about log2 of the range over a gap.
        """
        low, high = tl.Variable(least), tl.Variable(most)
        for _ in tl.loop(0, tl.where(least < most, MOST_BISECTIONS, 0)):
            with tl.when(low < high):
                middle = low * 0.5 + high * 0.5
                pivot = tl.where(middle > low, middle, high)
                total, above, below = self.variable(0.0), self.variable(-LOWEST), self.variable(LOWEST)
                for some in scores(low):
                    total.set(total + tl.where(some >= pivot, weight(some), 0.0))
                    above.set(tl.minimum(above, tl.where(some >= pivot, some, -LOWEST)))
                    below.set(tl.maximum(below, tl.where(some >= pivot, LOWEST, some)))
                is_enough = self.across("sum", total) >= wanted
                nearest = self.across("max", tl.where(is_enough, -above, below))
                low.set(tl.where(is_enough, -nearest, low))
                high.set(tl.where(is_enough, high, nearest))
        return low.get()


class RowSchedule(Schedule[Launch]):
    MOST_THREADS = 512
    columns: int

    def rules(self) -> Rules:
        if not self.target.is_gpu:
            return {
                "columns": one_of(
                    [CPU_COLUMNS, 2 * CPU_COLUMNS], "a tile stays in L1, and has many candidates"
                )
            }
        lanes, vocabulary = self.target.lanes, self.types["logits"].extent(1)
        needed = power_of_two_above(ceil_div(vocabulary, lanes * LANE_COLUMNS * LOADS_IN_FLIGHT))
        warps = min(needed, self.MOST_THREADS // lanes)
        return {
            "warps": one_of(halving(warps, warps // 4), "many loads are under way"),
            "columns": lambda warps: one_of([warps * lanes * LANE_COLUMNS], "a lane loads one vector")(),
        }


class PortableSummary(RowSchedule[SummarizeLogits]):
    MOST_THREADS = 256

    def blocks(self) -> Size:
        return self.types["sums"].shape[0] * self.types["sums"].extent(1)

    def program(self, **buffers: tl.Buffer) -> None:
        chunks = buffers["sums"].extent(1)
        row, chunk = Row(buffers, tl.block_id() // chunks, self, self.columns), tl.block_id() % chunks
        token, best = row.argmax(row.chunk(chunk), lambda part: part.scores)
        largest = tl.Variable(best)
        with tl.when(row.penalty != 1):
            largest.set(row.argmax(row.chunk(chunk), lambda part: part.logits)[1])
        total = row.sum(row.chunk(chunk), lambda part: tl.exp2((part.logits - largest) * LOG2_E))
        summary = {"best_scores": best, "best_tokens": token, "maxima": largest.get(), "sums": total}
        for name, value in summary.items():
            buffers[name][row.number, tl.Span(chunk, 1)].store(value)
        with tl.when(row.setting("temperature") > 0):
            Row(buffers, row.number, self, list_columns(row.vocabulary)).store_shortlist(chunk)


class PortableSample(RowSchedule[SampleKernel]):
    def blocks(self) -> Size:
        return self.types["logits"].shape[0]

    def program(self, **buffers: tl.Buffer) -> None:
        row = Row(buffers, tl.block_id(), self, self.columns)
        greedy, best = row.first_highest(
            row.of_chunks("best_scores", LOWEST), row.of_chunks("best_tokens", 0)
        )
        maxima = row.of_chunks("maxima", LOWEST)
        row_max = row.across("max", maxima)
        row_sum = row.across("sum", row.of_chunks("sums", 0.0) * tl.exp2((maxima - row_max) * LOG2_E))
        token = tl.Variable(greedy)
        with tl.when(row.setting("temperature") > 0):
            token.set(_drawn(row, best))
        logprob = (
            buffers["logits"].read(row.number, token).to(f32) - row_max - tl.log2(row_sum) * (1 / LOG2_E)
        )

        buffers["tokens"][tl.Span(row.number, 1)].store(tl.where(row_sum > 0, token, -1))
        buffers["logprobs"][tl.Span(row.number, 1)].store(logprob)
        buffers["latest"][tl.Span(row.slot, 1)].store(token)
        buffers["seen"][row.slot, tl.Span(token, 1)].store(1)


def _drawn(row: Row, best: tl.Value) -> tl.Value:
    scale, least = LOG2_E / row.setting("temperature"), tl.Variable(tl.as_value(LOWEST))
    with tl.when((row.setting("top_k") < row.vocabulary) | (row.setting("top_p") < 1)):
        least.set(_least_kept(row, lambda scores: tl.exp2((scores - best) * scale), best))
    seed = [row.buffers["seeds"].read(row.number, word) for word in range(2)]

    def noisy(part: Part) -> tl.Value:
        is_kept = (part.scores >= least) & (part.scores > LOWEST)
        return tl.where(is_kept, (part.scores - best) * scale + _gumbel(part.tokens, *seed), LOWEST)

    return row.argmax(row.reaching(least), noisy)[0]


def _least_kept(row: Row, probability: Weight, best: tl.Value) -> tl.Value:
    """The candidates settle a threshold above all other scores. Only a lower one reads the row again."""
    top_k, top_p, least = row.setting("top_k"), row.setting("top_p"), tl.Variable(tl.as_value(LOWEST))
    candidates, best_other = row.candidates()

    def threshold(weight: Weight, wanted: tl.Value) -> tl.Value:
        low = row.bisect(lambda _: candidates, weight, wanted, least, best)
        return row.bisect(
            lambda low: (part.scores for part in row.reaching(low)), weight, wanted, low, best_other
        )

    with tl.when(top_k < row.vocabulary):
        least.set(threshold(lambda _: 1.0, top_k))
    with tl.when(top_p < 1):
        kept = row.sum(
            row.reaching(least), lambda part: tl.where(part.scores >= least, probability(part.scores), 0.0)
        )
        least.set(threshold(probability, top_p * kept))
    return least.get()


def _gumbel(tokens: tl.Value, first_word: tl.Value, second_word: tl.Value) -> tl.Value:
    """In base 2. The winners of a wide row come from the smallest uniforms, whose digits a series keeps."""
    bits = tl.unsigned(_scrambled(_scrambled(tokens ^ first_word) + second_word)) >> 1
    uniform = tl.minimum((bits.to(f32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = uniform * (1.0 + uniform * (0.5 + uniform * (1 / 3)))
    return -tl.log2(tl.where(uniform < 0.02, series, tl.log2(1.0 - uniform) * (-1 / LOG2_E)))


def _scrambled(bits: tl.Value) -> tl.Value:
    """MurmurHash3's finaliser."""
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = (bits ^ tl.unsigned(bits) >> shift) * (factor - 2**32)
    return bits ^ tl.unsigned(bits) >> 16


register_schedules(SummarizeLogits, PortableSummary)
register_schedules(SampleKernel, PortableSample)
