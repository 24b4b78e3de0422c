"""The grouped GEMM on Hopper: persistent, warp-specialised blocks, a TMA producer and a wgmma consumer."""

from collections.abc import Iterator
from math import gcd, inf, prod
from typing import ClassVar

from tilegate.dialect.ir.dtypes import DType
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.layout import Shape
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import DeferredStore, epilogue
from tilegate.passes.schedules.gemm.prefetching import prefetch_dense, prefetch_expert
from tilegate.passes.schedules.gemm.tile_queue import TileQueue
from tilegate.passes.schedules.gemm.tiles import Tiles, WorkTile
from tilegate.passes.schedules.pipeline import Pipeline, Stage
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.regions import argument_windows
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers, why_not_hopper
from tilegate.passes.schedules.tile_scheduler import persistent_blocks, round_robin
from tilegate.passes.schedules.tiling import Rule, Rules, Stages, one_of
from tilegate.passes.work import Work

SWIZZLE_BYTES = 128
STAGE_BYTES = 32 * 1024
MOST_ACCUMULATOR_COLUMNS = 256
MOST_STAGED = 192
"""A variant stages so many columns at once, as it has too few tiles to hide the waits between subtiles."""
FEW_TILES_ROWS = 256
"""Up to so many rows, prefetching what the epilogue reads would only hold up the first loads."""
PROMOTED_BYTES = 256 * 2**20
"""With more experts' weights, longer reads from DRAM gain more than keeping the activations in L2."""
FEW_ROW_TILES = 6
PADDING_COST = 2
"""Of a row that cp.async fills with zeros, in rows that it loads."""
TMA_SECONDS = 0.45e-6
"""For fetching tensor maps, and for the last tile's way out through shared memory."""


class HopperGemm(GemmSchedule):
    name = "hopper"
    may_not_fit = True
    ranked: ClassVar[tuple[str, ...]] = ("rows", "columns", "cluster")
    stages: int
    staged: int
    """Stored columns of the epilogue's subtile."""
    COLUMNS: tuple[int, ...] = (256, 192, 128, 64)
    DENSE_COLUMNS: tuple[int, ...] = (96, 48, 32, 16)
    """More widths, with which a variant for a known number of rows can give each SM one tile."""
    STAGED: tuple[int, ...] = (128, 64, 256)
    PRODUCER_REGISTERS: int | None = None

    def why_it_cannot_run(self) -> str | None:
        if reason := why_not_hopper(self.target, self.dtype.bits) or self.why_not_these_formats():
            return reason
        if not self.has_fixed_weights:
            return "rows of a dynamic length may not be multiples of 16 bytes"
        return self.why_not_this_shape()

    def why_not_this_shape(self) -> str | None:
        if self.wanted_rows % WGMMA_ROWS:
            return f"tiles of {self.wanted_rows} rows do not fill wgmma's {WGMMA_ROWS}"
        return self.why_not_these_rows()

    def why_not_these_rows(self) -> str | None:
        x, y = self.types["x"], self.types["y"]
        row_bytes = [x.extent(-1) * x.dtype.bytes, max([y.extent(-1), *self.widths[1:]]) * y.dtype.bytes]
        if any(size % 16 for size in row_bytes):
            return "rows of {} and {} bytes are not both multiples of 16".format(*row_bytes)
        return None

    def why_not_these_formats(self) -> str | None:
        return f"it does not decode {' and '.join(self.quantised)}" if self.quantised else None

    def rules(self) -> Rules:
        return {
            "rows": self._rows,
            "columns": self._columns,
            "depth": self._depth,
            "staged": self._staged,
            "cluster": one_of(
                [1, 2] if self.op.most_rows else [2, 1],
                "a block works alone, or shares weights with one other by multicast",
            ),
            "band": one_of(
                [16] if self.is_small_variant else [16, 8], "the operands of a band must stay in L2"
            ),
            "stages": lambda **_: Stages(),
        }

    def _rows(self) -> Rule:
        rule = self.row_rule()
        return rule._replace(values=[rows for rows in rule.values if rows % WGMMA_ROWS == 0])

    def _columns(self, **_: int) -> Rule:
        most = MOST_ACCUMULATOR_COLUMNS
        widths = self.COLUMNS + (self.DENSE_COLUMNS if self.is_small_variant else ())
        legal = [size for size in widths if size * self.parts <= most and size % self.output_block == 0]
        # Wide tiles load less for each MMA, unless they would mostly multiply padding.
        legal.sort(key=lambda size: self.column_tiles(size) * self.rows_read(size * self.parts))
        return Rule(
            legal, f"a warpgroup accumulates whole panels and blocks, of at most {most} rows of weights"
        )

    def _depth(self, rows: int, columns: int) -> Rule:
        """A small tile's MMAs are over so soon that it takes several swizzled rows between barriers."""
        depth = SWIZZLE_BYTES // self.types["x"].dtype.bytes
        if not self.is_small_variant:
            return Rule([depth], f"a K tile is one swizzled row of {SWIZZLE_BYTES} B")
        room = STAGE_BYTES // ((rows + self.parts * columns) * SWIZZLE_BYTES)
        counts = [
            count for count in (4, 2) if count <= room and count * depth * self.splits <= self.full_depth
        ]
        because = f"a K tile is whole swizzled rows of {SWIZZLE_BYTES} B, and a stage at most {STAGE_BYTES} B"
        return Rule([count * depth for count in (*counts, 1)], because)

    def rows_read(self, weight_rows: int) -> int:
        """From shared memory, by each warpgroup for each K tile."""
        return weight_rows + WGMMA_ROWS

    def _staged(self, columns: int, **_: int) -> Rule:
        """Staging a whole wide tile costs a stage of the mainloop."""
        stored = self.stored_columns(columns)
        legal = [size for size in self.STAGED if stored % size == 0]
        if self.is_small_variant:
            legal = list(dict.fromkeys([stored] * (stored <= MOST_STAGED) + legal)) or [gcd(stored, 32)]
        return Rule(
            legal or [stored], f"a tile's {stored} stored columns leave in equal subtiles of whole panels"
        )

    @property
    def stays_inside(self) -> bool:
        """TMA takes several times as long to fill a row with zeros as to load one."""
        return self.is_dense

    @property
    def streams_experts(self) -> bool:
        """Whether it is a grouped GEMM's variant for few rows, which reads most weights just once."""
        return self.op.most_rows is not None and not self.is_dense

    @property
    def starts_in_order(self) -> bool:
        """Whether the next launch waits for all blocks to end. Its own then go to the SMs in order, and L2
        merges the requests of neighbours, which gains more than an early start where tiles share weights.
        """
        return self.is_small_variant and not self.quantised and (self.op.most_rows or 0) > WGMMA_ROWS

    @property
    def pads_tokens(self) -> bool:
        """Whether most tiles have spare rows, which cp.async fills far sooner than TMA."""
        is_low = self.is_small_variant and not self.quantised and (self.op.most_rows or 0) <= WGMMA_ROWS
        return is_low or self.streams_experts

    def load_cost(self, waves: int) -> float:
        """Of a dense GEMM's bytes. L2 merges the loads of blocks that keep step, as in their first wave."""
        return 0.65 if waves == 1 else 0.85

    def strip(self, rows: tl.Value, height: tl.Operand) -> tl.Operand:
        """L2 merges the loads of neighbouring blocks, whose tiles should thus share both operands.

        With few rows, the weights from device memory matter most, and all who read them are neighbours.
        """
        width = self.parts * self.columns
        few_rows = min(160 + 4 * width, 544)  # where the two orders were timed alike
        is_plain = self.is_small_variant and not (self.quantised or self.is_brief) and self.splits == 1
        if not is_plain or self.cluster > 1 or (self.op.most_rows or 0) <= few_rows:
            return 1
        is_few = rows <= tl.maximum(FEW_ROW_TILES * height, few_rows)
        return tl.unsigned(tl.where(is_few, 1, 4 if width < 2 * WGMMA_ROWS else 2))

    @property
    def is_brief(self) -> bool:
        """Whether it is over too soon to repay a tensor map."""
        return False

    def pipelined_work(self, rows: int) -> Work:
        """A block has its SM alone, and its producer hides the latency of loads."""
        work = super().work_at(rows)._replace(round_trips=0, resident=1, cluster=self.cluster, has_roles=True)
        uses_tma = self.is_dense and not self.is_brief
        return work._replace(pause_seconds=uses_tma * TMA_SECONDS / max(ceil_div(work.tiles, self.cores), 1))

    @property
    def round_trips(self) -> float:
        """Each stage is refilled only after a wait for memory, so a short pipeline is slow."""
        staging = min(self.rows * self.columns * self.dtype.bytes, STAGE_BYTES)
        stage_bytes = sum(prod(shape) * dtype.bytes for shape, dtype in self.stage_buffers().values())
        return self.k_tiles / ((self.target.smem_bytes - staging) // stage_bytes)

    @property
    def edge_rows(self) -> int:
        """Of weights, which TMA fills with zeros in the last column of tiles."""
        return self.parts * (-self.width % self.columns)

    def work_at(self, rows: int) -> Work:
        work, weight_rows = self.pipelined_work(rows), self.parts * self.columns
        live_rows, read = min(rows, self.rows), self.rows_read(weight_rows)
        row_bytes = work.loaded_bytes / (weight_rows + live_rows)
        spare_rows = self.edge_rows / self.column_tiles(self.columns)
        loaded_bytes: float = work.loaded_bytes
        if self.is_dense:
            if self.pads_tokens:
                loaded_bytes += PADDING_COST * (self.rows - live_rows) * row_bytes
            else:
                spare_rows += self.rows - live_rows
            loaded_bytes *= self.load_cost(ceil_div(work.tiles, self.cores))
        # A narrow wgmma waits for its tokens from shared memory. Experts' tiles go by those reads alone.
        pace = max(1, read / weight_rows / 2) if self.is_dense else read / weight_rows
        return work._replace(
            flops=int(work.flops * pace) * self.types["x"].dtype.bytes // 2,  # FP8 runs twice as fast
            loaded_bytes=int(loaded_bytes),
            zero_bytes=int(spare_rows * row_bytes),
            round_trips=self.round_trips,
        )

    def blocks(self) -> Size:
        return persistent_blocks(self.most_tiles, cluster=self.cluster)

    def stage_buffers(self) -> dict[str, tuple[Shape, DType]]:
        weights = (self.parts * self.columns, self.depth)
        return {
            "tokens": ((self.rows, self.depth), self.types["x"].dtype),
            "weights": (weights[::-1] if self.op.transposed else weights, self.types["w"].dtype),
        }

    @property
    def consumer_warps(self) -> int:
        return self.rows // MMA_STEP

    def program(self, **buffers: tl.Buffer) -> None:
        operands = Pipeline("operands", self.stages, self.stage_buffers())
        queue = TileQueue(self.rows, self.columns)
        if self.is_small_variant and not self.op.transposed:
            prefetch_dense(self, buffers)
        elif self.streams_experts and not (self.op.transposed or "route_map" in buffers):
            prefetch_expert(self, buffers)
        with tl.role("producer", warps=4, registers=self.PRODUCER_REGISTERS):
            self.produce(buffers, operands, queue)
            if not self.starts_in_order:
                tl.launch_dependents()
        with tl.role("consumer", warps=self.consumer_warps):
            self.consume(buffers, operands, queue)
            if self.starts_in_order:
                tl.launch_dependents()

    def produce(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        tiles = self.tiles(buffers)
        for number, iteration in round_robin(tiles.count(), cluster=self.cluster):
            work = tiles[number]
            queue.put(iteration, work)
            self.prefetch_arguments(buffers, work)
            x = self.tokens(buffers, work)
            for multicast in self.sharing(tiles, number, work):
                self.load(buffers, work, x, operands, iteration, multicast)

    def prefetch_arguments(self, buffers: Buffers, work: WorkTile) -> None:
        """Those of a fused epilogue."""
        if (region := self.op.epilogue) and (self.op.most_rows or inf) > FEW_TILES_ROWS:
            for window in argument_windows(region, buffers, work.rows, work.columns).values():
                tl.prefetch(window)

    def sharing(self, tiles: Tiles, number: tl.Value, work: WorkTile) -> Iterator[bool]:
        """The two blocks of a cluster each fetch half of the weights, whenever they need the same."""
        if self.cluster == 1:
            yield False
            return
        peer = tiles[number ^ 1]
        is_shared = (peer.group == work.group) & (peer.column == work.column)
        with tl.when(is_shared):
            yield True
        with tl.when(~is_shared):
            yield False

    def consume(self, buffers: Buffers, operands: Pipeline, queue: TileQueue) -> None:
        output = DeferredStore(self, buffers, self.staged)
        for _, iteration in round_robin(self.tiles(buffers).count(), cluster=self.cluster):
            accumulators = self.mainloop(operands, queue, iteration, output)
            work = queue.take(iteration)
            output.hold(epilogue(self, buffers, work, accumulators), work)
            if not self.overlaps_store(output):
                output.store_all()
        if self.overlaps_store(output):
            output.store_all()

    def overlaps_store(self, output: DeferredStore) -> bool:
        """Whether a tile leaves during the next one's mainloop. Bytes would take a register each to keep."""
        is_worth_it = output.subtiles > 1 or not self.is_small_variant
        return is_worth_it and self.k_tiles > output.subtiles and output.y.dtype.bits == 16

    def load(
        self,
        buffers: Buffers,
        work: WorkTile,
        x: Operand,
        operands: Pipeline,
        iteration: tl.Value,
        multicast: bool,
    ) -> None:
        for own, place in self.products(buffers, work):
            for k_tile in tl.loop(0, self.k_tiles):
                with operands.produce(iteration * self.k_tiles + k_tile) as stage:
                    self.fill(stage, own, place, x, k_tile, multicast)

    def fill(
        self, stage: Stage, buffers: Buffers, work: WorkTile, x: Operand, k_tile: tl.Value, multicast: bool
    ) -> None:
        hints = {"multicast": multicast, "without_tma": self.is_brief} | self.cache_hints(work, multicast)
        for w, part in zip(self.weights(buffers, work), self.slices(self.columns), strict=True):
            stage.copy(w.window(k_tile, self.depth), w.k_major(w.k_major(stage["weights"])[part, :]), **hints)
        stage.copy(
            x.window(k_tile, self.depth),
            stage["tokens"][: work.height, :],
            without_tma=self.pads_tokens or self.is_brief,
        )

    def cache_hints(self, work: WorkTile, multicast: bool = False) -> dict[str, tl.Operand]:
        """For weights. Never both, as L2 would evict what promotion has fetched before it is read."""
        if self.streams_experts or not self.is_routed:
            return {"evict_first": self.streams_experts}
        w = self.types["w"]
        if w.is_fixed and prod(map(w.extent, range(3))) * w.dtype.bytes > PROMOTED_BYTES:
            return {"l2_promotion": not self.op.transposed}
        return {"evict_first": work.readers <= 1 + multicast}

    def mainloop(
        self, operands: Pipeline, queue: TileQueue, iteration: tl.Value, output: DeferredStore
    ) -> list[tl.Value]:
        first, leaving = iteration * self.k_tiles, output if self.overlaps_store(output) else None
        if leaving or self.cluster > 1:
            sums = self._accumulate_and_store(operands, first, leaving)
        else:
            sums = self.accumulate(operands, first, first + self.k_tiles)
        return [sums[:, part] for part in self.slices(self.columns)]

    def factors(self, stage: Stage) -> tuple[tl.Matrix, tl.Matrix]:
        return stage["tokens"], stage["weights"] if self.op.transposed else stage["weights"].T

    def accumulate(
        self, operands: Pipeline, start: tl.Value, stop: tl.Value, sums: tl.Value | None = None
    ) -> tl.Value:
        """Over some items. In just this form, and without multicast, the lowering overlaps its steps."""
        lhs, rhs = self.factors(operands[start])
        acc = tl.Variable(tl.zeros((lhs.shape[tl.ROWS], rhs.shape[tl.COLUMNS])) if sums is None else sums)
        for item in tl.loop(start, stop):
            with operands.consume(item) as stage:
                acc.set(tl.mma(*self.factors(stage), acc))
        return acc.get()

    def _accumulate_and_store(
        self, operands: Pipeline, first: tl.Value, leaving: DeferredStore | None
    ) -> tl.Value:
        """A stage is released as soon as an MMA of the next is under way."""
        head = self.depth // 4
        acc = tl.Variable(tl.mma(*self.factors(operands.wait(first)), is_async=True))
        for k_tile in tl.loop(1, self.k_tiles):
            a, b = self.factors(operands.wait(first + k_tile))
            acc.set(tl.mma(a[:, :head], b[:head, :], acc, is_async=True))
            tl.mma_wait(pending=1)
            operands.release(first + k_tile - 1)
            acc.set(tl.mma(a[:, head:], b[head:, :], acc, is_async=True))
            if leaving:
                for subtile in range(leaving.subtiles):
                    with tl.when(k_tile == 1 + subtile * ((self.k_tiles - 1) // leaving.subtiles)):
                        leaving.store(subtile)
        (sums,) = tl.mma_wait(acc)
        operands.release(first + self.k_tiles - 1)
        return sums

    def slices(self, size: int) -> list[slice]:
        """The rows of a stage of weights, `size` at a time."""
        return [slice(first, first + size) for first in range(0, self.parts * self.columns, size)]
