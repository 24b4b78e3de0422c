"""The router: each token's best experts, and their weights."""

from collections.abc import Callable
from math import inf
from typing import TypeAlias

from tilegate.dialect.graph.moe import Route
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.gemm import RoutingGemv
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.activations import sigmoid
from tilegate.passes.schedules.schedule import (
    LOG2_E,
    Schedule,
    register_schedules,
)
from tilegate.passes.schedules.tiling import Rules, halving, one_of, power_of_two_above

Router: TypeAlias = Route | RoutingGemv

WIDEST_HELD_ROW = 2048
"""A warp holds 64 of its logits in each lane."""
HIGHEST_KEY = 2**31 - 1
LARGEST_FLOAT = (2 - 2**-23) * 2**127


def _row_sum(values: tl.Value, is_counted: tl.Value) -> tl.Value:
    return tl.reduce("sum", tl.where(is_counted, values, 0.0), tl.COLUMNS)


def _softmax(logits: tl.Value, is_counted: tl.Value) -> tl.Value:
    probs = tl.exp2((logits - tl.reduce("max", logits, tl.COLUMNS)) * LOG2_E)
    return probs / _row_sum(probs, is_counted)


WEIGHTS: dict[str, Callable[[tl.Value, tl.Value], tl.Value]] = {
    "softmax": lambda logits, _: _softmax(logits, logits != -inf),
    "renormalize": _softmax,
    "deepseek_v3": lambda logits, is_chosen: sigmoid(logits) / (_row_sum(sigmoid(logits), is_chosen) + 1e-20),
    "llama4": lambda logits, _: sigmoid(logits),
}
"""Each expert's weight, were it chosen, from the logits and the mask of the chosen."""


def _scores(op: Router, logits: tl.Value, bias: tl.Buffer | None, experts: tl.Span) -> tl.Value:
    """What the experts are ranked by."""
    if op.method != "deepseek_v3":
        return tl.where(logits == logits, tl.minimum(logits, LARGEST_FLOAT), inf) if op.nan_first else logits
    return sigmoid(logits) + (bias[experts].load().to(f32) if bias else 0)


def _as_keys(scores: tl.Value) -> tl.Value:
    """Integers in the same order, which a warp compares in one instruction. NaN is as low as -inf."""
    bits = tl.maximum(scores, -inf).bitcast(i32)
    return tl.where(bits < 0, -(bits & HIGHEST_KEY), bits)


def ranks(scores: tl.Value, owner: tl.Value, count: int) -> tl.Value:
    """Each owner's place among the `count` best; `count` for the others. NaN is last; ties go by owner."""
    keys, rank = tl.Variable(_as_keys(scores)), tl.Variable(tl.full(scores.shape, count))
    for place in tl.loop(0, count):
        is_best = keys == tl.reduce("max", keys, tl.COLUMNS)
        chosen = tl.reduce("min", tl.where(is_best, owner, scores.shape[tl.COLUMNS]), tl.COLUMNS)
        rank.set(tl.where(owner == chosen, place, rank))
        keys.set(tl.where(owner == chosen, -HIGHEST_KEY, keys))
    return rank


class Choice:
    """The experts of some tokens, ranked in registers."""

    def __init__(self, op: Router, logits: tl.Buffer, bias: tl.Buffer | None, tokens: tl.Span) -> None:
        experts = tl.Span(0, power_of_two_above(logits.extent(1)))
        self.op, self.expert = op, tl.iota(experts.size, tl.COLUMNS)
        is_expert = self.expert < logits.extent(1)
        self.logits = scores = tl.where(is_expert, logits[tokens, experts].load().to(f32), -inf)
        if op.method == "deepseek_v3" or op.nan_first:
            scores = tl.where(is_expert, _scores(op, self.logits, bias, experts), -inf)
        if op.top_groups < op.groups:
            scores = self._within_best_groups(scores, logits.extent(1) // op.groups)
        self.rank = ranks(scores, self.expert, op.top_k)

    def _within_best_groups(self, scores: tl.Value, size: int) -> tl.Value:
        """A group's score is the sum of its two best scores."""
        group, group_score = self.expert // size, tl.Variable(tl.full(scores.shape, -inf))
        for number in tl.loop(0, self.op.groups):
            own = tl.where(group == number, scores, -inf)
            is_best = ranks(own, self.expert, min(2, size)) < min(2, size)
            group_score.set(
                tl.where(group == number, _row_sum(scores, is_best & (group == number)), group_score)
            )
        return tl.where(ranks(group_score, group, self.op.top_groups) < self.op.top_groups, scores, -inf)

    def all_weights(self) -> tl.Value:
        return WEIGHTS[self.op.method](self.logits, self.rank < self.op.top_k) * self.op.scale

    def at(self, place: tl.Operand, values: tl.Value) -> tl.Value:
        """For each token, which of the i32 or f32 `values` belongs to its expert in that place."""
        bits = tl.where(self.rank == place, values.bitcast(i32), 0)
        return tl.reduce("sum", bits, tl.COLUMNS).bitcast(values.dtype)


class PortableRoute(Schedule[Route]):
    tokens: int

    @property
    def width(self) -> int:
        return power_of_two_above(self.types["logits"].extent(1))

    def rules(self) -> Rules:
        because = "each warp takes whole rows of logits, and a block about 1024 at most"
        most = max(self.warps, 1024 // self.width)
        return {"tokens": one_of(halving(most, max(self.warps, most // 2)), because)}

    def blocks(self) -> Size:
        return ceil_div(self.types["logits"].shape[0], self.tokens)

    def program(
        self, logits: tl.Buffer, ids: tl.Buffer, weights: tl.Buffer, bias: tl.Buffer | None = None
    ) -> None:
        tokens = tl.Span(tl.block_id() * self.tokens, self.tokens)
        choice = Choice(self.op, logits, bias, tokens)
        all_weights = choice.all_weights()
        for place in tl.loop(0, self.op.top_k):
            ids[tokens, place].store(choice.at(place, choice.expert))
            weights[tokens, place].store(choice.at(place, all_weights))


class StreamingRoute(Schedule[Route]):
    """For rows as wide as a vocabulary. A block sweeps one token's row once for each place."""

    name = "streaming"
    warps = 8
    SWEEP = 2048

    def why_it_cannot_run(self) -> str | None:
        return "it does not rank groups" if self.op.top_groups < self.op.groups else None

    def why_it_should_not_run(self) -> str | None:
        return "a row fits into registers" if self.types["logits"].extent(1) <= WIDEST_HELD_ROW else None

    def blocks(self) -> Size:
        return self.types["logits"].shape[0]

    def program(
        self, logits: tl.Buffer, ids: tl.Buffer, weights: tl.Buffer, bias: tl.Buffer | None = None
    ) -> None:
        token, count, top_k = tl.block_id(), logits.extent(1), self.op.top_k
        places = tl.iota(power_of_two_above(top_k), tl.COLUMNS)
        chosen_logits = tl.Variable(tl.full(places.shape, -inf))
        score, expert = tl.Variable(inf), tl.Variable(-1)
        for place in tl.loop(0, top_k):
            next_score, next_expert = self._best_after(score, expert, logits, bias)
            ids[token, place].store(next_expert)
            chosen_logits.set(
                tl.where(places == place, logits.read(token, next_expert).to(f32), chosen_logits)
            )
            score.set(next_score)
            expert.set(next_expert)

        if self.op.method == "softmax":
            row_max = tl.scalar(tl.reduce("max", chosen_logits, tl.COLUMNS))
            sums = tl.Variable(tl.zeros((1, self.SWEEP)))
            for first in tl.loop(0, count, self.SWEEP):
                given = logits[token, tl.Span(first, self.SWEEP)].load().to(f32)
                is_expert = tl.iota(self.SWEEP, tl.COLUMNS) + first < count
                sums += tl.where(is_expert, tl.exp2((given - row_max) * LOG2_E), 0.0)
            shares = tl.exp2((chosen_logits - row_max) * LOG2_E) / tl.scalar(
                tl.reduce("sum", sums, tl.COLUMNS)
            )
        else:
            shares = WEIGHTS[self.op.method](chosen_logits, places < top_k)
        weights[token, tl.Span(0, places.shape[tl.COLUMNS])].store(shares * self.op.scale)

    def _best_after(
        self, score: tl.Value, expert: tl.Value, logits: tl.Buffer, bias: tl.Buffer | None
    ) -> tuple[tl.Value, tl.Value]:
        """The score and the expert that follow these in the order of `ranks`."""
        count, shape = logits.extent(1), (1, self.SWEEP)
        best, owner = tl.Variable(tl.full(shape, -inf)), tl.Variable(tl.full(shape, count))
        for first in tl.loop(0, count, self.SWEEP):
            some, experts = tl.Span(first, self.SWEEP), tl.iota(self.SWEEP, tl.COLUMNS) + first
            given = logits[tl.block_id(), some].load().to(f32)
            keys = tl.maximum(_scores(self.op, given, bias, some), -inf)
            is_open = (experts < count) & ((keys < score) | ((keys == score) & (experts > expert)))
            is_better = is_open & ((keys > best) | (owner == count))
            best.set(tl.where(is_better, keys, best))
            owner.set(tl.where(is_better, experts, owner))
        top = tl.scalar(tl.reduce("max", best, tl.COLUMNS))
        return top, tl.scalar(tl.reduce("min", tl.where(best == top, owner, count), tl.COLUMNS))


register_schedules(Route, StreamingRoute, PortableRoute)
