"""The indexer on paged keys. A tile of keys lies within one page."""

from functools import partial

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.indexer import PagedScoreAndSelect, PagedScores
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.indexer.scores import KeyTile, PortableScoreAndSelect, PortableScores, Scoring
from tilegate.passes.schedules.indexer.top_k import range_of
from tilegate.passes.schedules.schedule import MMA_STEP, Buffers, OpT, register_schedules
from tilegate.passes.schedules.sequences import entry
from tilegate.passes.schedules.tiling import Rules, one_of

BLOCKS_PER_SM = 8
"""A block waits for each tile of keys, so it takes many to keep memory busy."""


class OnPages(Scoring[OpT]):
    @property
    def is_decoding(self) -> bool:
        return self.op.options.get("is_decoding", False)

    def rules(self) -> Rules:
        tiles = [size for size in (64, MMA_STEP) if self.types["keys"].extent(1) % size == 0]
        rules = {**super().rules(), "keys": one_of(tiles, "they are the rows of an MMA, and divide a page")}
        if self.is_decoding:
            rules["tokens"] = one_of([1], "each token has keys of its own")
        return rules

    def score(
        self, buffers: Buffers, first_token: tl.Value, first_row: tl.Value, start: tl.Operand, stop: tl.Value
    ) -> tuple[tl.Value, tl.Value]:
        """Once for each run of tokens that have one owner. Mostly there is just one."""
        tokens, size = self.tokens_from(buffers, first_token), buffers["scores"].size(1)
        owners = [entry(buffers["owners"], token) for token in tokens]
        for lead in tl.loop(first_token, tl.minimum(first_token + self.tokens, buffers["q"].size(0))):
            owner = entry(buffers["owners"], lead)
            with tl.when((lead == first_token) | (owner != entry(buffers["owners"], lead - 1))):
                rows, ranges = [], []
                for index, (token, own) in enumerate(zip(tokens, owners, strict=True)):
                    least, end = range_of(buffers, token, size)
                    rows.append(tl.where(own == owner, first_row + index, -1))
                    ranges.append((least, tl.where(own == owner, end, least)))
                key_tile = partial(_key_tile, buffers, owner)
                self.score_ranges(buffers, tokens, rows, ranges, start, stop, key_tile)
        return tl.as_value(start), stop


def _key_tile(buffers: Buffers, owner: tl.Value, span: tl.Span, depth: tl.Span) -> KeyTile:
    page_size, scales = buffers["keys"].extent(1), buffers.get("key_scales")
    page = entry(buffers["block_table"], owner, span.start // page_size)
    rows = tl.Span(span.start % page_size, span.size)
    return buffers["keys"][page, rows, depth], scales[page, rows] if scales else None


class PortablePagedScores(OnPages, PortableScores):
    """While decoding, the grid follows the device, as the table may be far wider than any sequence."""

    def blocks(self) -> Size:
        if not self.is_decoding:
            return super().blocks()
        tokens = self.types["scores"].shape[0]
        return tokens * ceil_div(sizes.CORES * BLOCKS_PER_SM, sizes.maximum(tokens, 1))

    def program(self, **buffers: tl.Buffer) -> None:
        if not self.is_decoding:
            return super().program(**buffers)
        tokens, size = buffers["scores"].size(0), buffers["scores"].size(1)
        token, part, parts = tl.block_id() % tokens, tl.block_id() // tokens, tl.block_count() // tokens
        length = tl.unsigned(range_of(buffers, token, size)[1])
        share = ceil_div(length, parts * self.keys) * self.keys
        self.score(buffers, token, token, part * share, (part + 1) * share)
        return None


class PortablePagedScoreAndSelect(OnPages, PortableScoreAndSelect):
    pass


register_schedules(PagedScores, PortablePagedScores)
register_schedules(PagedScoreAndSelect, PortablePagedScoreAndSelect)
