"""Sampling without a sort. A block takes a row, and reads it from L2 once for each question that it asks.

Top-k and top-p each find their threshold by bisection, and the draw is the Gumbel-max trick.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilegate.dialect.graph.sampling import SETTINGS, Sample
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import LOG2_E, Schedule, register_schedules
from tilegate.passes.schedules.tiling import Rules, one_of, power_of_two_above

LOWEST = -1e30
"""Stands for -inf, from which no bisection could start."""
MOST_BISECTIONS = 256
"""Enough to halve the range from `LOWEST` down to the least difference of two f32."""
MOST_THREADS, LANE_COLUMNS, CPU_COLUMNS = 1024, 4, 64
LOADS_IN_FLIGHT = 4


@dataclass(frozen=True, eq=False)
class Part:
    """Some neighbouring tokens of a row."""

    tokens: tl.Value
    logits: tl.Value
    scores: tl.Value
    """The logits after the repetition penalty."""


@dataclass(frozen=True, eq=False)
class Row:
    logits: tl.Buffer
    seen: tl.Buffer
    slot: tl.Value
    penalty: tl.Value
    columns: int

    def parts(self) -> Iterator[Part]:
        """One pass over the row."""
        vocabulary = self.logits.extent(1)
        loads = min(LOADS_IN_FLIGHT, ceil_div(vocabulary, self.columns))
        penalised_slot = tl.where(self.penalty != 1, self.slot, -1)
        for first in tl.loop(0, vocabulary, loads * self.columns):
            spans = [tl.Span(first + load * self.columns, self.columns) for load in range(loads)]
            loaded = [
                (self.logits[tl.block_id(), s].load(), self.seen[penalised_slot, s].load()) for s in spans
            ]
            for span, (raw, seen) in zip(spans, loaded, strict=True):
                tokens = tl.iota(self.columns, tl.COLUMNS) + span.start
                logits = tl.where((tokens >= vocabulary) | (raw.to(f32) < LOWEST), LOWEST, raw.to(f32))
                penalised = logits * tl.where(logits < 0, self.penalty, 1.0 / self.penalty)
                yield Part(tokens, logits, tl.where((seen != 0) & (logits > LOWEST), penalised, logits))

    def variable(self, start: float) -> tl.Variable:
        return tl.Variable(tl.full((1, self.columns), start))

    def sum(self, term: Callable[[Part], tl.Value]) -> tl.Value:
        total = self.variable(0.0)
        for part in self.parts():
            total.set(total + term(part))
        return _across("sum", total)

    def argmax(self, key: Callable[[Part], tl.Value]) -> tuple[tl.Value, tl.Value]:
        """The first token with the highest key, and that key."""
        keys, tokens = self.variable(LOWEST), self.variable(0)
        for part in self.parts():
            tokens.set(tl.where((own := key(part)) > keys, part.tokens, tokens))
            keys.set(tl.maximum(keys, own))
        highest = _across("max", keys)
        return _across("min", tl.where(keys == highest, tokens, self.logits.extent(1) - 1)), highest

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
                for part in self.parts():
                    reaches = part.scores >= pivot
                    total.set(total + tl.where(reaches, weight(part), 0.0))
                    above.set(tl.minimum(above, tl.where(reaches, part.scores, -LOWEST)))
                    below.set(tl.maximum(below, tl.where(reaches, LOWEST, part.scores)))
                is_enough = _across("sum", total) >= wanted
                low.set(tl.where(is_enough, _across("min", above), low))
                high.set(tl.where(is_enough, high, _across("max", below)))
        return low.get()


class PortableSample(Schedule[Sample]):
    columns: int

    def rules(self) -> Rules:
        if not self.target.is_gpu:
            return {"columns": one_of([CPU_COLUMNS], "a few vectors hide the latency of a maximum")}
        lanes, vocabulary = self.target.lanes, self.types["logits"].extent(1)
        needed = power_of_two_above(ceil_div(vocabulary, lanes * LANE_COLUMNS * LOADS_IN_FLIGHT))
        return {
            "warps": one_of([min(needed, MOST_THREADS // lanes)], "one block reads a whole row"),
            "columns": lambda warps: one_of([warps * lanes * LANE_COLUMNS], "a lane loads one vector")(),
        }

    def blocks(self) -> Size:
        return self.types["logits"].shape[0]

    def program(self, **buffers: tl.Buffer) -> None:
        number, logits, seen = tl.block_id(), buffers["logits"], buffers["seen"]
        temperature, top_k, top_p, penalty = (
            buffers["settings"].read(number, i) for i in range(len(SETTINGS))
        )
        row = Row(logits, seen, buffers["slots"].read(number), penalty, self.columns)
        greedy, best = row.argmax(lambda part: part.scores)
        token, row_max = tl.Variable(greedy), tl.Variable(best)

        def exponent(part: Part) -> tl.Value:
            return (part.scores - best) * (LOG2_E / temperature)

        with tl.when(temperature > 0):
            least = tl.Variable(tl.as_value(LOWEST))
            with tl.when(top_k < logits.extent(1)):
                least.set(row.threshold(lambda _: 1.0, top_k, least, best))
            with tl.when(top_p < 1):
                kept = row.sum(lambda part: tl.where(part.scores >= least, tl.exp2(exponent(part)), 0.0))
                least.set(row.threshold(lambda part: tl.exp2(exponent(part)), top_p * kept, least, best))
            seed = buffers["seeds"].read(number, 0), buffers["seeds"].read(number, 1)

            def noisy(part: Part) -> tl.Value:
                is_kept = (part.scores >= least) & (part.scores > LOWEST)
                return tl.where(is_kept, exponent(part) + _gumbel(part.tokens, *seed), LOWEST)

            token.set(row.argmax(noisy)[0])
        with tl.when(penalty != 1):
            row_max.set(row.argmax(lambda part: part.logits)[1])
        row_sum = row.sum(lambda part: tl.exp2((part.logits - row_max) * LOG2_E))
        logprob = logits.read(number, token).to(f32) - row_max - tl.log2(row_sum) * (1 / LOG2_E)

        buffers["tokens"][tl.Span(number, 1)].store(tl.where(row_sum > 0, token, -1))
        buffers["logprobs"][tl.Span(number, 1)].store(logprob)
        buffers["latest"][tl.Span(row.slot, 1)].store(token)
        seen[row.slot, tl.Span(token, 1)].store(1)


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


register_schedules(Sample, PortableSample)
