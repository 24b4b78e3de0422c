"""Sparse attention on Hopper: one role gathers, and two trade a softmax back and forth.

64 heads by 512 outputs are too many registers for one warpgroup, so the "even" role keeps the
left half of the output and the "odd" role the right half. Each round takes two blocks of slots.
A role scores one of them and hands its peak and its odds to the other, so that one's softmax
overlaps the other's products.
"""

from dataclasses import dataclass

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import DType, f32
from tilegate.dialect.sizes import Size, ceil_div
from tilegate.passes.schedules import softmax
from tilegate.passes.schedules.schedule import why_not_hopper
from tilegate.passes.schedules.sparse_mla.common import MlaBuffers, MlaSchedule, Query, score_mask

HEADS = SLOTS = 64
VALUE_WIDTH = 512
HALF = VALUE_WIDTH // 2
KEY_WIDTHS = (512, 576)


class Half:
    """The left or right columns of a block's rows. Each is refilled as soon as it is used up."""

    def __init__(self, label: str, rows: tl.Matrix, first: int, width: int) -> None:
        self.channel, self.columns = tl.Channel(label), tl.Span(first, width)
        self.keys, self.values = rows[:, first : first + width], rows[:, first : first + HALF]
        self.part = slice(first, first + width)


class Block:
    """A block of gathered kv rows, and what the role that scores it tells the other."""

    def __init__(self, label: str, key_width: int, dtype: DType, *, spare_columns: bool) -> None:
        rows = tl.shared(f"{label} rows", (SLOTS, key_width), dtype)
        self.left = Half(f"{label} left", rows, 0, HALF)
        self.right = Half(f"{label} right", rows, HALF, key_width - HALF)
        self.mask = tl.shared(f"{label} mask", (1, SLOTS), f32)
        self.peak, self.mass = (tl.shared(f"{label} {name}", (1, HEADS), f32).T for name in ("peak", "mass"))
        # Key columns past the values are dead once scored, and shared memory is otherwise full.
        self.odds = (
            rows[:, VALUE_WIDTH:] if spare_columns else tl.shared(f"{label} odds", (HEADS, SLOTS), dtype)
        )
        self.has_peak, self.has_odds = tl.Channel(f"{label} peak"), tl.Channel(f"{label} odds")


@dataclass(frozen=True, eq=False)
class Stage:
    """What the three roles share."""

    query: Query
    rounds: tl.Value
    queries: tl.Matrix
    has_queries: tl.Channel
    even: Block
    odd: Block
    has_masses: tl.Channel

    def score(self, half: Half, round: tl.Operand, products: tl.Value | None = None) -> tl.Value:
        half.channel.wait(round)
        return tl.mma(self.queries[:, half.part], half.keys.T, products, is_async=True)


class HopperMla(MlaSchedule):
    name = "hopper"

    def why_it_cannot_run(self) -> str | None:
        q = self.types["q"]
        if reason := why_not_hopper(self.target, q.dtype.bits):
            return reason
        if q.extent(2) not in KEY_WIDTHS or self.op.d_v != VALUE_WIDTH:
            return f"it needs d_qk 512 or 576 and d_v 512, not {q.extent(2)} and {self.op.d_v}"
        return None

    def tiling(self) -> dict[str, int]:
        return {"heads": HEADS, "slots": SLOTS}

    def blocks(self) -> Size:
        return self.types["q"].shape[0] * self.head_groups

    def program(self, **arguments: tl.Buffer) -> None:
        buffers = MlaBuffers(**arguments)
        dtype, key_width = buffers.q.dtype, buffers.q.extent(2)
        query = self.query(buffers, tl.block_id())
        stage = Stage(
            query,
            rounds=tl.maximum(ceil_div(query.length, 2 * SLOTS), 1),
            queries=tl.shared("queries", (HEADS, key_width), dtype),
            has_queries=tl.Channel("queries"),
            even=Block("even", key_width, dtype, spare_columns=key_width > VALUE_WIDTH),
            odd=Block("odd", key_width, dtype, spare_columns=False),
            has_masses=tl.Channel("masses"),
        )
        with tl.role("even", warps=4):
            self.attend_even(stage)
        with tl.role("odd", warps=4):
            self.attend_odd(stage)
        with tl.role("gather", warps=4):
            self.gather(stage)

    def gather(self, stage: Stage) -> None:
        query, even, odd = stage.query, stage.even, stage.odd
        whole_row = tl.Span(0, stage.queries.shape[tl.COLUMNS])
        stage.has_queries.copy(0, query.buffers.q[query.token, query.heads, whole_row], stage.queries)
        stage.has_queries.commit(0)
        for round in tl.loop(0, stage.rounds):
            rows = {
                block: query.kv_rows((2 * round + i) * SLOTS, SLOTS) for i, block in enumerate((even, odd))
            }
            # The halves are refilled in the order in which they come free.
            for block, half in ((even, even.left), (odd, odd.right), (even, even.right), (odd, odd.left)):
                with half.channel.filling(round):
                    half.channel.copy(round, query.buffers.kv[rows[block], 0, half.columns], half.keys)
                    if half is block.right:
                        block.mask.store(score_mask(rows[block]))

    def attend_even(self, stage: Stage) -> None:
        even, odd = stage.even, stage.odd
        peak, mass, total = softmax.start(HEADS, HALF)
        stage.has_queries.wait(0)
        products = tl.Variable(*tl.finish(stage.score(even.right, 0, stage.score(even.left, 0))))

        def attend(round: tl.Value) -> tl.Value:
            scores = self.scores(products, even.mask.load())
            own_peak = softmax.raise_peak(peak, scores)
            even.peak.store(own_peak)
            even.has_peak.commit(round)
            fade, odds = tl.exp2(peak - own_peak), tl.exp2(scores - own_peak)
            own_mass = softmax.add_mass(mass, fade, odds)
            partial = tl.mma(odds, even.left.values, total * fade)
            even.left.channel.release(round)

            odd.has_peak.wait(round)
            peak.set(odd.peak.load())
            fade = tl.exp2(own_peak - peak)
            even.odds.store(odds * fade)
            even.has_odds.commit(round)
            mass.set(own_mass * fade)
            faded = partial * fade
            odd.has_odds.wait(round)
            return tl.mma(odd.odds, odd.left.values, faded, is_async=True)

        last = stage.rounds - 1
        for round in tl.loop(0, last, carrying=[peak, mass, total, products]):
            attended = attend(round)
            left_products = stage.score(even.left, round + 1)
            total.set(*tl.finish(attended, pending=1))
            odd.left.channel.release(round)
            products.set(*tl.finish(stage.score(even.right, round + 1, left_products)))
        total.set(*tl.finish(attend(last)))
        self.write_output(stage, even, odd, even.left, peak, mass, total)

    def attend_odd(self, stage: Stage) -> None:
        even, odd = stage.even, stage.odd
        peak, mass, total = softmax.start(HEADS, HALF)
        stage.has_queries.wait(0)
        for round in tl.loop(0, stage.rounds, carrying=[peak, mass, total]):
            (products,) = tl.finish(stage.score(odd.left, round, stage.score(odd.right, round)))
            scores = self.scores(products, odd.mask.load())
            even.has_peak.wait(round)
            new_peak = softmax.raise_peak(even.peak.load(), scores)
            odd.peak.store(new_peak)
            odd.has_peak.commit(round)
            fade, odds = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
            rounded_odds = odds.to(odd.odds.dtype)
            partial = tl.mma(rounded_odds, odd.right.values, total * fade, is_async=True)
            odd.odds.store(rounded_odds)
            odd.has_odds.commit(round)
            mass.set(softmax.add_mass(mass, fade, odds))
            peak.set(new_peak)

            even.has_odds.wait(round)
            attended = tl.mma(even.odds, even.right.values, partial, is_async=True)
            tl.finish(pending=1)
            odd.right.channel.release(round)
            total.set(*tl.finish(attended))
            even.right.channel.release(round)
        self.write_output(stage, odd, even, odd.right, peak, mass, total)

    def write_output(
        self,
        stage: Stage,
        own: Block,
        other: Block,
        half: Half,
        peak: tl.Value,
        mass: tl.Value,
        total: tl.Value,
    ) -> None:
        query = stage.query
        own.mass.store(mass)
        stage.has_masses.commit(0)
        stage.has_masses.wait(0)
        mass = mass + other.mass.load()
        # Both roles are past their last scores, so the queries' memory is free.
        staging = stage.queries[:, half.part][:, :HALF]
        staging.store(total * query.normalizer(peak, mass))
        tl.copy(staging, query.buffers.out[query.token, query.heads, tl.Span(half.columns.start, HALF)])
        if own is stage.odd:
            query.store_statistics(peak, mass)
