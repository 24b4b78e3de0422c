"""The second GEMV of an MoE layer, which also sums each token's experts."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial, reduce
from operator import add
from typing import NamedTuple

from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import ceil_div, round_up
from tilegate.dialect.kernels.regions import PRODUCT
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.epilogue import epilogue_arguments, scale_and_shift
from tilegate.passes.schedules.gemm.gemv import KTiles, PortableGemv
from tilegate.passes.schedules.gemm.tiling import SM_THREADS
from tilegate.passes.schedules.regions import apply_epilogue
from tilegate.passes.schedules.routing.combine import shared_term
from tilegate.passes.schedules.schedule import Buffers
from tilegate.passes.schedules.tiling import Rule, Rules, one_of
from tilegate.passes.work import Work

BATCH_LOADS = 12
"""Vectors of weights that a lane asks for at once, over a batch of a token's experts."""
MOST_WARPGROUPS, MOST_WARPS = 12, 24
"""Each warpgroup needs a named barrier, and each thread 72 registers."""
MOST_WEIGHTS = 12 * 2**20
"""Of an expert's matrix. With more, the portable schedule is the faster."""
TOTALS = 2
"""The tiles whose totals can wait to be added up."""
LATENCY_WARPS = 12
"""So many decode a tile in the time that its loads take."""


class Chosen(NamedTuple):
    """One of a token's experts."""

    group: tl.Value
    pair: tl.Value
    share: tl.Value | None


class PortableCombiningGemv(PortableGemv):
    """A warp goes through all of a token's experts for its rows of their matrices."""

    together: int

    def work_at(self, rows: int) -> Work:
        work, top_k = super().work_at(rows), self.types["ids"].extent(1)
        return work._replace(memory_bytes=top_k * work.memory_bytes, loaded_bytes=top_k * work.loaded_bytes)

    def _warps(self) -> Rule:
        """One token's rows are all that there is to share out, so a block may be smaller than usual."""
        rule = super()._warps()
        if (rows := self.rows_of_warp) > 1:
            needed = ceil_div(self.width, self.cores * rows)
            warps = ceil_div(needed, ceil_div(needed, min(rule.values[0], SM_THREADS // self.target.lanes)))
            return rule._replace(values=list(dict.fromkeys([round_up(warps, 2), *rule.values])))
        most, fewer = rule.values[0], rule.values[0] * 3 // 4
        if self.pairs_rows and self.rows_of_sm(2 * fewer) < min(map(self.rows_of_sm, (most, 2 * most))):
            return rule._replace(values=[fewer, *rule.values])
        return rule

    @property
    def has_nibbles(self) -> bool:
        """Their rows are short, so lanes keep to whole vectors by taking several rows side by side."""
        decoder, is_dense = self.decoder, "w_metadata" not in self.types
        return decoder is not None and decoder.is_shuffled and decoder.format.per_byte == 2 and is_dense

    @property
    def run(self) -> int:
        return 2 * self.target.vector_bytes if self.has_nibbles else super().run

    @property
    def least_step(self) -> int:
        return 4 * self.run if self.has_nibbles else super().least_step

    @property
    def rows_of_warp(self) -> int:
        return self.run * self.target.lanes // self.step

    def _columns(self, warps: int) -> Rule:
        if (rows := self.rows_of_warp) > 1:
            return Rule([rows * warps], f"a warp takes {rows} rows side by side")
        return super()._columns(warps)

    def _per_sm(self, warps: int, **_: int) -> Rule:
        """Small blocks would pile up on the SMs that the launch before leaves first."""
        rule = super()._per_sm(warps)
        return rule._replace(values=[1]) if self.rows_of_warp > 1 and "overflows" not in self.types else rule

    @cached_property
    def choices(self) -> int:
        return self.types["ids"].extent(1)

    def rules(self) -> Rules:
        return {**super().rules(), "together": self._together}

    def _together(self, warps: int, columns: int, depth: int, **_: int) -> Rule:
        loads = depth * columns // (warps * self.run * self.target.lanes)
        counts = [count for count in (1, 2, 3, 4, 5) if self.choices % count == 0]
        counts.sort(key=lambda count: abs(count * loads - BATCH_LOADS))
        return Rule(counts, "a token's choices are loaded in equal batches")

    def program(self, **buffers: tl.Buffer) -> None:
        token = self.place(buffers)[0]
        self.prefetch_first_choice(buffers, token)
        x = self.rows_of_x(buffers, token * self.choices, self.choices)
        for column, is_last in self.own_columns(buffers):
            finish, total = self.finisher(buffers, token, column), tl.Variable(tl.zeros((1, self.columns)))
            for start in tl.loop(0, self.choices, self.together):
                batch = [self.chosen(buffers, token, start + offset) for offset in range(self.together)]
                rows: list[KTiles] = [partial(x, start + offset) for offset in range(self.together)]
                ends = is_last & (start + self.together == self.choices)
                for term in self.terms(buffers, batch, rows, column, ends):
                    total += term
            finish(total.get())

    def prefetch_first_choice(self, buffers: Buffers, token: tl.Value) -> None:
        self.prefetch(buffers, self.matrix_of(buffers["ids"].peeked.read(token, 0)))

    def chosen(self, buffers: Buffers, token: tl.Value, choice: tl.Value) -> Chosen:
        share = buffers["weights"].read(token, choice).to(f32) if "weights" in buffers else None
        return Chosen(
            self.matrix_of(buffers["ids"].read(token, choice)), token * self.choices + choice, share
        )

    def terms(
        self, buffers: Buffers, batch: list[Chosen], rows: list[KTiles], column: tl.Value, is_last: tl.Value
    ) -> Iterator[tl.Value]:
        """What each expert adds to a tile of y."""
        works = [self.tile(group, pair, column) for group, pair, _ in batch]
        weights = [self.weights(buffers, work)[0] for work in works]
        sums = self.row_sums(weights, rows, is_last)
        for (group, _, share), work, w, acc in zip(batch, works, weights, sums, strict=True):
            term = scale_and_shift(self, buffers, work, w, acc)
            yield tl.where(group >= 0, term if share is None else term * share, 0.0)

    def finisher(self, buffers: Buffers, token: tl.Value, column: tl.Value) -> Callable[[tl.Value], None]:
        """Starts the epilogue's loads. What it returns takes the sum of the experts' terms, and stores y."""
        columns = tl.Span(column, self.columns)
        arguments = epilogue_arguments(self, buffers, self.tile(tl.as_value(0), token, column))
        shared = shared_term(buffers, token, columns)

        def finish(total: tl.Value) -> None:
            y = total if shared is None else total + shared
            if region := self.op.epilogue:
                y = apply_epilogue(region, arguments | {PRODUCT: y})
            buffers["y"][token, columns].store(y)

        return finish


class HopperCombiningGemv(PortableCombiningGemv):
    """Each warpgroup takes `together` of a token's experts, and a role of its own adds up their totals."""

    name = "hopper"

    def why_it_cannot_run(self) -> str | None:
        if not self.target.warpgroup_warps:
            return f"{self.target.name} has no warpgroups"
        return (
            None if self._experts_each().values else f"a block has too few warps for {self.choices} experts"
        )

    def why_it_should_not_run(self) -> str | None:
        if self.width * self.full_depth > MOST_WEIGHTS:
            return "so large a matrix keeps enough warps busy by itself"
        if "w_zero_points" in self.types:
            return "its many warps would spill with zero points"
        is_wanted = self.has_nibbles and "overflows" not in self.types
        return None if is_wanted else "it is for nibbles, whose short rows alone would keep few warps busy"

    def rules(self) -> Rules:
        return {
            "together": self._experts_each,
            "warps": self._warps_each,
            "columns": self._columns,
            "depth": self._depth,
            "per_sm": one_of([1], "blocks would pile up on the SMs that the launch before leaves first"),
        }

    def _experts_each(self) -> Rule:
        counts = [n for n in (1, 2) if self.choices % n == 0 and self._legal_warps(self.choices // n)]
        return Rule(counts, "each warpgroup takes one or two experts")

    def _legal_warps(self, groups: int) -> list[int]:
        most = MOST_WARPS // groups if groups <= MOST_WARPGROUPS else 0
        return [warps for warps in range(most, 0, -1) if warps * groups % self.target.warpgroup_warps == 0]

    def _warps_each(self, together: int) -> Rule:
        groups = self.choices // together

        def time(warps: int) -> int:
            waves = ceil_div(self.column_tiles(2 * warps * self.rows_of_warp), self.cores)
            return waves * (LATENCY_WARPS + warps * groups)

        because = f"all experts together have at most {MOST_WARPS} warps, in fours"
        return Rule(sorted(self._legal_warps(groups), key=time), because)

    def _columns(self, warps: int, **_: int) -> Rule:
        legal = [rows * warps * self.rows_of_warp for rows in (2, 1)]
        return Rule(legal, "a lane takes two rows, which share the instructions for x, or one")

    def program(self, **buffers: tl.Buffer) -> None:
        token, groups = self.place(buffers)[0], self.choices // self.together
        self.prefetch_first_choice(buffers, token)
        totals = tl.Ring("totals", TOTALS * groups, (1, self.columns), f32)
        channel, combiners = tl.Channel("totals", TOTALS), self.target.warpgroup_warps
        registers = self.target.registers_each((groups * self.warps + combiners) * self.target.lanes)
        with tl.role("experts", self.warps, registers, warpgroups=groups) as own:
            batch = [self.chosen(buffers, token, own * self.together + n) for n in range(self.together)]
            x, item = self.rows_of_x(buffers, batch[0].pair, self.together), tl.Variable(0)
            rows: list[KTiles] = [partial(x, n) for n in range(self.together)]
            for column, is_last in self.own_columns(buffers):
                total = reduce(add, self.terms(buffers, batch, rows, column, is_last))
                with channel.filling(item):
                    totals[item * groups + own].store(total)
                item += 1
        with tl.role("combiner", combiners, registers):
            item = tl.Variable(0)
            for column, _ in self.own_columns(buffers):
                finish = self.finisher(buffers, token, column)
                channel.wait(item)
                finish(reduce(add, (totals[item * groups + n].load() for n in range(groups))))
                channel.release(item)
                item += 1
