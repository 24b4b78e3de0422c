"""Sampling without a sort. Greedy rows need only the summaries of their chunks.

For the others, top-k and top-p each find their threshold by bisection, and the draw is the Gumbel-max trick.
A block reads its row from L2 once for each question, but for the chunks whose best score is already out.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from tilegate.dialect.graph.sampling import SETTINGS
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.kernels.sampling import CHUNK, SampleKernel, SummarizeLogits
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import LOG2_E, Buffers, Schedule, register_schedules
from tilegate.passes.schedules.tiling import Rules, one_of, power_of_two_above

LOWEST = -1e30
"""Stands for -inf, from which no bisection could start."""
MOST_BISECTIONS = 256
"""Enough to halve the range from `LOWEST` down to the least difference of two f32."""
MOST_THREADS, LANE_COLUMNS, CPU_COLUMNS = 1024, 4, 64
LOADS_IN_FLIGHT = 4
Launch = TypeVar("Launch", bound=KernelOp)


@dataclass(frozen=True, eq=False)
class Part:
    """Some neighbouring tokens of a row."""

    tokens: tl.Value
    logits: tl.Value
    scores: tl.Value
    """The logits after the repetition penalty."""


class Row:
    def __init__(self, buffers: Buffers, number: tl.Value, columns: int) -> None:
        self.buffers, self.number, self.columns = buffers, number, columns
        self.vocabulary, self.slot = buffers["logits"].extent(1), buffers["slots"].read(number)
        self.penalty = self.setting("repetition_penalty")

    def setting(self, name: str) -> tl.Value:
        return self.buffers["settings"].read(self.number, SETTINGS.index(name))

    def chunk(self, chunk: tl.Value) -> Iterator[Part]:
        logits, seen = self.buffers["logits"], self.buffers["seen"]
        loads = min(LOADS_IN_FLIGHT, ceil_div(self.vocabulary, self.columns))
        penalised_slot = tl.where(self.penalty != 1, self.slot, -1)
        for first in tl.loop(0, min(CHUNK, self.vocabulary), loads * self.columns):
            spans = [
                tl.Span(chunk * CHUNK + first + load * self.columns, self.columns) for load in range(loads)
            ]
            loaded = [(logits[self.number, s].load(), seen[penalised_slot, s].load()) for s in spans]
            for span, (raw, is_seen) in zip(spans, loaded, strict=True):
                tokens = tl.iota(self.columns, tl.COLUMNS) + span.start
                own = tl.where((tokens >= self.vocabulary) | (raw.to(f32) < LOWEST), LOWEST, raw.to(f32))
                penalised = own * tl.where(own < 0, self.penalty, 1.0 / self.penalty)
                yield Part(tokens, own, tl.where((is_seen != 0) & (own > LOWEST), penalised, own))

    def reaching(self, least: tl.Value) -> Iterator[Part]:
        """One pass over the chunks that have a score of at least `least`."""
        for chunk in tl.loop(0, ceil_div(self.vocabulary, CHUNK)):
            with tl.when(self.buffers["best_scores"].read(self.number, chunk) >= least):
                yield from self.chunk(chunk)

    def variable(self, start: float) -> tl.Variable:
        return tl.Variable(tl.full((1, self.columns), start))

    def sum(self, parts: Iterator[Part], term: Callable[[Part], tl.Value]) -> tl.Value:
        total = self.variable(0.0)
        for part in parts:
            total.set(total + term(part))
        return _across("sum", total)

    def argmax(self, parts: Iterator[Part], key: Callable[[Part], tl.Value]) -> tuple[tl.Value, tl.Value]:
        keys, tokens = self.variable(LOWEST), self.variable(0)
        for part in parts:
            tokens.set(tl.where((own := key(part)) > keys, part.tokens, tokens))
            keys.set(tl.maximum(keys, own))
        return self.first_highest(keys, tokens)

    def first_highest(self, keys: tl.Value, tokens: tl.Value) -> tuple[tl.Value, tl.Value]:
        """The first token with the highest key, and that key."""
        highest = _across("max", keys)
        return _across("min", tl.where(keys == highest, tokens, self.vocabulary - 1)), highest

    def threshold(
        self, weight: Callable[[Part], tl.Operand], wanted: tl.Value, least: tl.Value, most: tl.Value
    ) -> tl.Value:
        """The highest score such that the tokens which reach it weigh `wanted`.

        Each bound moves on to the nearest real score, so they meet after about log2 of the range over a gap.
        """
        low, high = tl.Variable(least), tl.Variable(most)
        for _ in tl.loop(0, MOST_BISECTIONS):
            with tl.when(low < high):
                middle = low * 0.5 + high * 0.5
                pivot = tl.where(middle > low, middle, high)
                total, above, below = self.variable(0.0), self.variable(-LOWEST), self.variable(LOWEST)
                for part in self.reaching(low):
                    reaches = part.scores >= pivot
                    total.set(total + tl.where(reaches, weight(part), 0.0))
                    above.set(tl.minimum(above, tl.where(reaches, part.scores, -LOWEST)))
                    below.set(tl.maximum(below, tl.where(reaches, LOWEST, part.scores)))
                is_enough = _across("sum", total) >= wanted
                low.set(tl.where(is_enough, _across("min", above), low))
                high.set(tl.where(is_enough, high, _across("max", below)))
        return low.get()


class RowSchedule(Schedule[Launch]):
    columns: int

    def rules(self) -> Rules:
        if not self.target.is_gpu:
            return {"columns": one_of([CPU_COLUMNS], "a few vectors hide the latency of a maximum")}
        lanes, vocabulary = self.target.lanes, self.types["logits"].extent(1)
        needed = power_of_two_above(ceil_div(vocabulary, lanes * LANE_COLUMNS * LOADS_IN_FLIGHT))
        return {
            "warps": one_of([min(needed, MOST_THREADS // lanes)], "a block loads a whole chunk at once"),
            "columns": lambda warps: one_of([warps * lanes * LANE_COLUMNS], "a lane loads one vector")(),
        }


class PortableSummary(RowSchedule[SummarizeLogits]):
    def blocks(self) -> Size:
        return self.types["sums"].shape[0] * self.types["sums"].extent(1)

    def program(self, **buffers: tl.Buffer) -> None:
        chunks = buffers["sums"].extent(1)
        row, chunk = Row(buffers, tl.block_id() // chunks, self.columns), tl.block_id() % chunks
        token, best = row.argmax(row.chunk(chunk), lambda part: part.scores)
        largest = tl.Variable(best)
        with tl.when(row.penalty != 1):
            largest.set(row.argmax(row.chunk(chunk), lambda part: part.logits)[1])
        total = row.sum(row.chunk(chunk), lambda part: tl.exp2((part.logits - largest) * LOG2_E))
        for name, value in zip(self.op.output_types, (best, token, largest.get(), total), strict=True):
            buffers[name][row.number, tl.Span(chunk, 1)].store(value)


class PortableSample(RowSchedule[SampleKernel]):
    def blocks(self) -> Size:
        return self.types["logits"].shape[0]

    def program(self, **buffers: tl.Buffer) -> None:
        row, count = Row(buffers, tl.block_id(), self.columns), buffers["sums"].extent(1)

        def of_chunks(name: str, beyond: float) -> tl.Value:
            loaded = buffers[name][row.number, tl.Span(0, power_of_two_above(count))].load()
            return tl.where(tl.iota(loaded.shape[1], tl.COLUMNS) < count, loaded, beyond)

        greedy, best = row.first_highest(of_chunks("best_scores", LOWEST), of_chunks("best_tokens", 0))
        maxima = of_chunks("maxima", LOWEST)
        row_max = _across("max", maxima)
        row_sum = _across("sum", of_chunks("sums", 0.0) * tl.exp2((maxima - row_max) * LOG2_E))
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
    temperature, top_k, top_p = map(row.setting, ("temperature", "top_k", "top_p"))
    least = tl.Variable(tl.as_value(LOWEST))

    def exponent(part: Part) -> tl.Value:
        return (part.scores - best) * (LOG2_E / temperature)

    def weight(part: Part) -> tl.Value:
        return tl.exp2(exponent(part))

    with tl.when(top_k < row.vocabulary):
        least.set(row.threshold(lambda _: 1.0, top_k, least, best))
    with tl.when(top_p < 1):
        kept = row.sum(row.reaching(least), lambda part: tl.where(part.scores >= least, weight(part), 0.0))
        least.set(row.threshold(weight, top_p * kept, least, best))
    seed = [row.buffers["seeds"].read(row.number, word) for word in range(2)]

    def noisy(part: Part) -> tl.Value:
        is_kept = (part.scores >= least) & (part.scores > LOWEST)
        return tl.where(is_kept, exponent(part) + _gumbel(part.tokens, *seed), LOWEST)

    return row.argmax(row.reaching(least), noisy)[0]


def _across(kind: str, tile: tl.Value) -> tl.Value:
    return tl.scalar(tl.reduce(kind, tile, tl.COLUMNS))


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
