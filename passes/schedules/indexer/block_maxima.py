"""The indexer that ranks blocks of keys. A tile's rows run through a token's heads, and on to the next."""

from collections.abc import Mapping
from math import inf

from tilegate.dialect.graph.sparse_mla import BlockMaxima
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import MMA_STEP, Schedule, register_schedules
from tilegate.passes.schedules.sequences import entry
from tilegate.passes.schedules.tiling import Rules, one_of

KEYS_PER_LOAD_OF_QUERIES = 128


class PortableBlockMaxima(Schedule[BlockMaxima]):
    may_not_fit = True
    rows: int
    keys: int

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        shapes = {name: self.types[name].shape for name in ("q", "maxima")}
        return {name: (tokens * heads, width) for name, (tokens, heads, width) in shapes.items()}

    def rules(self) -> Rules:
        keys = [keys for keys in (64, 32, 16) if keys <= round_up(self.op.block, MMA_STEP)]
        return {
            "rows": one_of([64, 32, 16], "each of up to four warps takes 16 queries"),
            "keys": one_of(keys, "a tile of them lies within one block"),
        }

    @property
    def columns(self) -> int:
        return ceil_div(KEYS_PER_LOAD_OF_QUERIES, self.op.block)

    def blocks(self) -> Size:
        rows, columns = self.types["maxima"].shape
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)

    def program(
        self,
        q: tl.Buffer,
        keys: tl.Buffer,
        key_rows: tl.Buffer,
        owners: tl.Buffer,
        lengths: tl.Buffer,
        maxima: tl.Buffer,
    ) -> None:
        tiles, dtype = ceil_div(q.size(0), self.rows), self.target.operand_dtype(q.dtype)
        first_row, first_column = tl.block_id() % tiles * self.rows, tl.block_id() // tiles * self.columns
        rows, depth = tl.Span(first_row, self.rows), tl.Span(0, round_up(q.extent(1), MMA_STEP))
        tokens = (tl.iota(self.rows, tl.ROWS) + first_row) // self.op.input_types["q"].extent(1)
        owner, length = entry(owners, tokens), tl.minimum(entry(lengths, tokens), key_rows.size(1))
        length = tl.where((owner >= 0) & (owner < key_rows.size(0)), length, 0)
        queries = tl.staged("queries", q[rows, depth], dtype)

        for column in tl.loop(first_column, tl.minimum(first_column + self.columns, maxima.size(1))):
            start = column * self.op.block
            stop, best = tl.minimum(length, start + self.op.block), tl.Variable(tl.full((self.rows, 1), -inf))
            least = -tl.scalar(tl.reduce("max", -tl.where(stop > start, owner, key_rows.size(0)), tl.ROWS))
            last = tl.scalar(tl.reduce("max", tl.where(stop > start, owner, -1), tl.ROWS))
            for sequence in tl.loop(least, last + 1):
                for first in tl.loop(start, start + self.op.block, self.keys):
                    gathered = keys[entry(key_rows, sequence, tl.iota(self.keys, tl.ROWS) + first), depth]
                    qk = tl.mma(queries, tl.staged("keys", gathered, dtype).T)
                    places = tl.as_index(key_rows[sequence, tl.Span(first, self.keys)].load())
                    is_seen = tl.iota(self.keys, tl.COLUMNS) + first < tl.where(owner == sequence, stop, 0)
                    is_seen &= (places >= 0) & (places < keys.size(0))
                    best.set(tl.maximum(best, tl.reduce("max", tl.where(is_seen, qk, -inf), tl.COLUMNS)))
            maxima[rows, tl.Span(column, 1)].store(best)


register_schedules(BlockMaxima, PortableBlockMaxima)
