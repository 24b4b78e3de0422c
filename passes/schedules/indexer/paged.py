"""The indexer on paged keys."""

from collections.abc import Iterator
from functools import partial
from typing import cast

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.indexer import PagedScoreAndSelect, PagedScores
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.indexer.hopper import CONSUMERS, HopperScores, WorkTile
from tilegate.passes.schedules.indexer.scores import KeyTile, PortableScoreAndSelect, PortableScores, Scoring
from tilegate.passes.schedules.indexer.top_k import range_of
from tilegate.passes.schedules.schedule import MMA_STEP, WGMMA_ROWS, Buffers, OpT, register_schedules
from tilegate.passes.schedules.sequences import entry
from tilegate.passes.schedules.tiling import Rules, one_of

BLOCKS_PER_SM = 8
"""A block waits for each tile of keys, so it takes many to keep memory busy."""
Place = tuple[tl.Value, tl.Span]
"""A page, and some of its rows."""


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
        tokens, size = self.tokens_from(buffers, first_token), buffers["scores"].size(1)
        owners = [entry(buffers["owners"], token) for token in tokens]
        for owner in _owners_among(buffers, first_token, self.tokens):
            rows, ranges = [], []
            for index, (token, own) in enumerate(zip(tokens, owners, strict=True)):
                least, end = range_of(buffers, token, size)
                rows.append(tl.where(own == owner, first_row + index, -1))
                ranges.append((least, tl.where(own == owner, end, least)))
            self.score_ranges(buffers, tokens, rows, ranges, start, stop, partial(_key_tile, buffers, owner))
        return tl.as_value(start), stop


def _owners_among(buffers: Buffers, first: tl.Value, count: int) -> Iterator[tl.Value]:
    """A loop over the runs of tokens that have one owner. Mostly there is just one."""
    for lead in tl.loop(first, tl.minimum(first + count, buffers["q"].size(0))):
        owner = entry(buffers["owners"], lead)
        with tl.when((lead == first) | (owner != entry(buffers["owners"], lead - 1))):
            yield owner


def _place(buffers: Buffers, owner: tl.Value, span: tl.Span) -> Place:
    page_size = buffers["keys"].extent(1)
    page = entry(buffers["block_table"], owner, span.start // page_size)
    return page, tl.Span(span.start % page_size, span.size)


def _key_tile(buffers: Buffers, owner: tl.Value, span: tl.Span, depth: tl.Span) -> KeyTile:
    place, scales = _place(buffers, owner, span), buffers.get("key_scales")
    return buffers["keys"][*place, depth], scales[place] if scales else None


class HopperPagedScores(HopperScores):
    """A work tile is repeated for each owner of its tokens, and stores the scores of that one's."""

    def why_it_cannot_run(self) -> str | None:
        if (page_size := self.types["keys"].extent(1)) % WGMMA_ROWS:
            return f"it copies {WGMMA_ROWS} keys at a time, and a page has {page_size}"
        return super().why_it_cannot_run()

    def why_it_should_not_run(self) -> str | None:
        return "no two tokens would share their keys" if self.op.options["is_decoding"] else None

    def own_tiles(self, buffers: Buffers) -> Iterator[WorkTile]:
        iteration = tl.Variable(0)
        for work in super().own_tiles(buffers):
            with tl.when(work.scored_start < work.scored_stop):
                for owner in _owners_among(buffers, work.first_token, CONSUMERS * self.tokens):
                    yield work._replace(iteration=iteration.get(), owner=owner)
                    iteration += 1

    def rows_of(self, buffers: Buffers, work: WorkTile, tokens: list[tl.Value]) -> list[tl.Value]:
        return [tl.where(entry(buffers["owners"], token) == work.owner, token, -1) for token in tokens]

    def key_tiles(self, buffers: Buffers, work: WorkTile, depth: tl.Span) -> Iterator[list[tl.Matrix]]:
        for first in tl.loop(work.scored_start, work.scored_stop, self.keys):
            yield [buffers["keys"][*place, depth] for place in self._places(buffers, work, first)]

    def key_scales(self, buffers: Buffers, work: WorkTile, first: tl.Value) -> tl.Value:
        parts = [buffers["key_scales"][place].load() for place in self._places(buffers, work, first)]
        return tl.concatenate(parts, tl.COLUMNS)

    def _places(self, buffers: Buffers, work: WorkTile, first: tl.Value) -> list[Place]:
        spans = (tl.Span(first + at, WGMMA_ROWS) for at in range(0, self.keys, WGMMA_ROWS))
        return [_place(buffers, cast(tl.Value, work.owner), span) for span in spans]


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


register_schedules(PagedScores, HopperPagedScores, PortablePagedScores)
register_schedules(PagedScoreAndSelect, PortablePagedScoreAndSelect)
