"""Matrix-vector products, for decoding: each warp streams whole rows of weights through its registers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import or_

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.gemm import Gemv, RoutingGemv
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.epilogue import epilogue, epilogue_arguments
from tilegate.passes.schedules.gemm.prefetching import prefetch_weights
from tilegate.passes.schedules.gemm.prologue import Prologue, folded_views
from tilegate.passes.schedules.gemm.tiles import WorkTile
from tilegate.passes.schedules.gemm.tiling import SM_THREADS
from tilegate.passes.schedules.quantization.decoding import Decoder
from tilegate.passes.schedules.quantization.operands import Operand
from tilegate.passes.schedules.routing.router import Choice
from tilegate.passes.schedules.schedule import Buffers, table_row
from tilegate.passes.schedules.tiling import Rule, Rules, halving, power_of_two_above
from tilegate.passes.work import Work

LOADS_IN_FLIGHT = 8
"""Vectors of weights that a lane asks for before it needs the first."""
DECODING_THREADS = 768
"""Of an SM, for weights that are slow to decode. As two blocks, they spread a small layer over more SMs."""
LEAST_RUN = 8
"""The quantised weights that a lane loads at once."""

KTiles = Callable[[tl.Value], tl.Value]
"""Gives a K tile of the row of x, by its number."""
RowsOfX = Callable[[tl.Operand, tl.Operand], tl.Value]
"""The same for one of a block's rows."""
Loads = tuple[tl.Value, dict[str, tl.Value]]
"""A K tile of weights as it is stored, and its scales."""


class PortableGemv(GemmSchedule):
    """Persistent blocks, each of which stays with one row."""

    op: Gemv
    rows = 1
    is_swapped = True
    per_sm: int

    def rules(self) -> Rules:
        return {
            "warps": self._warps,
            "columns": self._columns,
            "depth": self._depth,
            "per_sm": self._per_sm,
        }

    def _warps(self) -> Rule:
        """Blocks that usually find nothing to do should be small. Others share a prologue, and are large."""
        usual = [DECODING_THREADS // 2, DECODING_THREADS] * self.is_slow_to_decode + [512, 256]
        threads = [128, 256] if "overflows" in self.types else usual
        return Rule([size // self.target.lanes for size in threads], "a block has 128 to 768 threads")

    @property
    def is_slow_to_decode(self) -> bool:
        """Whether more warps gain, and have the registers: none hold a prologue, or several experts."""
        is_plain = type(self.op) is Gemv and not self.op.prologue and self.parts == 2
        return is_plain and self.decoder is not None and self.decoder.format.element == "e2m1"

    def _columns(self, warps: int) -> Rule:
        legal = sorted([2 * warps, warps], key=self.rows_of_sm) if self.pairs_rows else [warps, 2 * warps]
        return Rule(legal, "a warp takes one or two rows of each matrix")

    @property
    def pairs_rows(self) -> bool:
        """Whether a warp should have two rows of one matrix, which then share the instructions for x."""
        if self.decoder is None or self.parts == 2:
            return False
        return self.decoder.format.per_byte == 2 or self.full_depth <= LEAST_RUN * self.target.lanes

    def rows_of_sm(self, columns: int) -> int:
        """The most rows of weights that any has, for one token."""
        return ceil_div(self.column_tiles(columns), self.cores) * columns

    def _per_sm(self, warps: int, **_: int) -> Rule:
        usual = DECODING_THREADS if self.is_slow_to_decode else SM_THREADS
        threads = 2 * SM_THREADS if "overflows" in self.types else usual
        return Rule(
            [max(threads // (warps * self.target.lanes), 1)], "an SM has registers for so many blocks"
        )

    @cached_property
    def decoder(self) -> Decoder | None:
        """To 16 bits, which `tl.dot` need not widen; or beside a quantised x to f32, to round nothing."""
        x, format = self.dtype if self.op.prologue else self.types["x"].dtype, self.format_of("w")
        if format and self.op.x_format:
            return Decoder(format, f32)
        return Decoder(format, x, is_shuffled=True) if format and x.bits == 16 else None

    @property
    def run(self) -> int:
        """The columns that a lane loads with one instruction."""
        return self.step // self.target.lanes

    @property
    def step(self) -> int:
        """Those of one row that a warp does; fewer than it could, if it would decode much padding."""
        lanes, vector = self.target.lanes, self.target.vector_bytes
        if self.decoder is None:
            return lanes * vector // self.dtype.bytes
        steps = halving(lanes * vector * self.decoder.format.per_byte, self.least_step)
        return next((step for step in steps if -self.full_depth % step <= self.full_depth // 8), steps[-1])

    @property
    def least_step(self) -> int:
        return LEAST_RUN * self.target.lanes

    def _depth(self, warps: int, columns: int, **_: int) -> Rule:
        step = self.step
        most = LOADS_IN_FLIGHT * self.run * self.target.lanes * warps // (columns * self.parts)
        best = round_up(ceil_div(self.full_depth, ceil_div(self.full_depth, most)), step)
        if any(best % block for block in self.scale_blocks if block < self.full_depth):
            best = power_of_two_above(best)
        others = [depth for depth in (most // 2, most, 2 * most) if depth != best and depth >= step]
        return Rule([best, *others], f"each lane loads whole vectors, about {LOADS_IN_FLIGHT} at a time")

    def work_at(self, rows: int) -> Work:
        """It has no MMAs, and its loads never pause."""
        return super().work_at(rows)._replace(flops=0, round_trips=0)

    def blocks(self) -> Size:
        rows = self.types["y"].shape[0]
        share = sizes.maximum(sizes.CORES * self.per_sm // sizes.maximum(rows, 1), 1)
        return rows * sizes.minimum(self.column_tiles(self.columns), share)

    def reads(self) -> Mapping[str, tuple[str, ArrayType]]:
        return {**super().reads(), **(folded_views(self, region) if (region := self.op.prologue) else {})}

    def place(self, buffers: Buffers) -> tuple[tl.Value, tl.Value, tl.Value]:
        """This block's row of y, its first tile, and the blocks that share that row."""
        blocks = tl.block_count() // tl.maximum(buffers["y"].size(0), 1)
        return tl.block_id() // blocks, tl.block_id() % blocks, blocks

    def own_columns(self, buffers: Buffers) -> Iterator[tuple[tl.Value, tl.Value]]:
        """A loop over where this block's tiles start, each with whether it is the last."""
        row, first, blocks = self.place(buffers)
        count: tl.Operand = self.column_tiles(self.columns)
        if overflows := buffers.get("overflows"):
            count = tl.where(reduce(or_, table_row(overflows, row // self.op.top_k)) > 0, count, 0)
        for tile in tl.loop(first, count, blocks):
            yield tile * self.columns, tile + blocks >= count

    def prefetch(self, buffers: Buffers, group: tl.Value) -> None:
        if "overflows" not in buffers:
            row, first, _ = self.place(buffers)
            prefetch_weights(self, buffers, self.tile(group, row, first * self.columns))

    def program(self, **buffers: tl.Buffer) -> None:
        row, region, is_routed = self.place(buffers)[0], self.op.prologue, "ids" in buffers
        for name in region.arguments if region else ():
            if self.types[name].shape[0] == 1:
                tl.prefetch(buffers[name][0, tl.Span(0, self.types[name].extent(1))])
        if not is_routed:
            self.prefetch(buffers, tl.as_value(0))
        prologue = region and Prologue(self, region, buffers, row // self.op.top_k)
        group = self.group(buffers, row)
        if is_routed and prologue:
            self.prefetch(buffers, group)
        token = row // self.op.top_k
        x = self.staged(prologue.finish()) if prologue else self.rows_of_x(buffers, token, 1)
        for column, is_last in self.own_columns(buffers):
            for own, work in self.products(buffers, self.tile(group, row, column)):
                arguments, weights = epilogue_arguments(self, own, work), self.weights(own, work)
                sums = self.row_sums(weights, [partial(x, 0)] * len(weights), is_last)
                self.output(own, work).store(epilogue(self, own, work, sums, arguments))

    def tile(self, group: tl.Value, row: tl.Value, column: tl.Value) -> WorkTile:
        return WorkTile(group, row, row + 1, column, 1, self.columns)

    def group(self, buffers: Buffers, row: tl.Value) -> tl.Value:
        return self.matrix_of(buffers["ids"].read(row)) if "ids" in buffers else tl.as_value(0)

    def matrix_of(self, expert: tl.Value) -> tl.Value:
        """Or -1, where there are only zeros."""
        given, offset = tl.as_index(expert), self.op.expert_offset
        return tl.where((given >= offset) & (given < offset + self.types["w"].extent(0)), given - offset, -1)

    def row_sums(self, weights: list[Operand], rows: list[KTiles], is_last: tl.Value) -> list[tl.Value]:
        """For each of `weights`, the products of its rows with one of `rows`, side by side."""
        sums = [tl.Variable(tl.zeros((self.columns, 1))) for _ in weights]
        for k_tile in tl.loop(0, self.k_tiles):
            loads = [self.start_loads(w, k_tile) for w in weights]
            # Here it also keeps ptxas from putting off some loads until the first have been decoded.
            with tl.when(is_last & (k_tile == self.k_tiles - 1)):
                tl.launch_dependents()
            values = {x: x(k_tile) for x in dict.fromkeys(rows)}
            parts, units = zip(*map(partial(self.numbers, k_tile), weights, loads), strict=True)
            products = self.dots(parts, [values[x] for x in rows])
            for total, product, unit in zip(sums, products, units, strict=True):
                total += product if unit is None else product * unit
        return [total.T for total in sums]

    def start_loads(self, w: Operand, k_tile: tl.Value) -> Loads:
        window = w.window(k_tile, self.depth)
        if w.format is None:
            return window.load().to(f32), {}
        stored = window.load(run=self.run * window.shape[tl.COLUMNS] // self.depth)
        blocks, run = w.block_windows(k_tile, self.depth), 1 if self.folder else None
        return stored, {name: each.load(run=run) for name, each in blocks.items()}

    @cached_property
    def folder(self) -> Decoder | None:
        """One that folds scales, if it can, and each lane loads a block."""
        decoder = self.decoder and replace(self.decoder, may_fold=self.scale_blocks[:1] == [self.run])
        return decoder if decoder and decoder.is_folded else None

    def numbers(self, k_tile: tl.Value, w: Operand, loads: Loads) -> tuple[tl.Value, tl.Value | None]:
        """And each row's unit, if they lack one."""
        stored, blocks = loads
        if w.format is None:
            return stored, None
        blocks = self.folder.folded(blocks["scales"]) if self.folder else blocks
        units, decoder = blocks.pop("units", None), self.folder or self.decoder or Decoder(w.format, f32)
        return w.decoded(stored, k_tile, decoder, blocks), units

    def dots(self, parts: Sequence[tl.Value], vectors: list[tl.Value]) -> list[tl.Value]:
        pairs = zip(parts, vectors, strict=True)
        if not self.decoder:
            return [tl.reduce("sum", part * x.to(f32), tl.COLUMNS) for part, x in pairs]
        if self.parts == 1:
            return [tl.dot(part, x) for part, x in pairs]
        both = tl.dot(tl.concatenate(parts, tl.ROWS), vectors[0])
        return [both[: self.columns, :], both[self.columns :, :]]

    def rows_of_x(self, buffers: Buffers, first: tl.Value, count: int) -> RowsOfX:
        def load(row: tl.Operand, k_tile: tl.Operand) -> tl.Value:
            x = Operand.of(self.op, buffers, "x", rows=tl.Span(first + row, 1))
            stored = x.window(k_tile, self.depth).load()
            return x.decoded(stored, k_tile, Decoder(x.format, f32)) if x.format else stored

        if self.decoder:
            return self.staged([load(row, k_tile) for row in range(count) for k_tile in range(self.k_tiles)])
        return load

    def staged(self, k_tiles: list[tl.Value]) -> RowsOfX:
        """In shared memory, and in the order in which the weights' columns are decoded."""
        ring = tl.Ring("x", len(k_tiles), (1, self.depth), self.decoder.dtype if self.decoder else self.dtype)
        for slot, values in enumerate(k_tiles):
            ring[slot].store(self.decoder.ordered(values) if self.decoder else values)
        return lambda row, k_tile: ring[row * self.k_tiles + k_tile].load()


class PortableRoutingGemv(PortableGemv):
    """Every warp ranks its token's experts, and the first block of each pair writes that choice down."""

    op: RoutingGemv

    def group(self, buffers: Buffers, row: tl.Value) -> tl.Value:
        token, place = tl.Span(row // self.op.top_k, 1), row % self.op.top_k
        choice = Choice(self.op, buffers["logits"], buffers.get("router_bias"), token)
        expert = choice.at(place, choice.expert)
        with tl.when(self.place(buffers)[1] == 0):
            buffers["ids"][token, place].store(expert)
            buffers["weights"][token, place].store(choice.at(place, choice.all_weights()))
        return self.matrix_of(tl.scalar(expert))
