"""Decoding's plan of pieces, and the merge of their partial results."""

from functools import reduce
from math import inf
from operator import mul

from tilegate.dialect import kernels
from tilegate.dialect import language as tl
from tilegate.dialect.sizes import Size, ceil_div
from tilegate.passes.schedules import softmax
from tilegate.passes.schedules.schedule import Schedule, power_of_two_above
from tilegate.passes.schedules.sparse_mla.common import STRETCH, Buffers, list_prefixes, sinks


class PlanPieces(Schedule[kernels.PlanPieces]):
    """Each token gets the whole shares that are its part of all the work, and at least one piece."""

    warps = 1
    tokens: int

    def tiling(self) -> dict[str, int]:
        return {"tokens": 64}

    def blocks(self) -> Size:
        return 1

    def stretches(self, buffers: Buffers, first: tl.Value) -> tl.Value:
        """The work of the tokens from `first` on; none for those past the last."""
        tokens, total = tl.iota(self.tokens, tl.ROWS) + first, tl.full((self.tokens, 1), 0)
        for prefix in list_prefixes(buffers):
            topk, lengths = buffers[f"{prefix}indices"].extent(2), buffers.get(f"{prefix}topk_length")
            length = tl.as_index(lengths[tokens // self.op.drafts].load()) if lengths else topk
            total = tl.maximum(total + ceil_div(tl.clamp(length, 0, topk), STRETCH), 1)
        return tl.where(tokens < buffers["indices"].size(0), total, 0)

    def program(self, pieces: tl.Buffer, live: tl.Buffer, cuts: tl.Buffer, **lists: tl.Buffer) -> None:
        tokens = cuts.size(0)
        shares = pieces.size(0) - tokens
        longest = sum(
            ceil_div(lists[f"{prefix}indices"].extent(2), STRETCH) for prefix in list_prefixes(lists)
        )
        all_work, planned, partials = (tl.Variable(tl.full((1, 1), 0)) for _ in range(3))
        for first in tl.loop(0, tokens, self.tokens, carrying=[all_work]):
            all_work.set(all_work + tl.reduce("sum", self.stretches(lists, first), tl.ROWS))

        for first in tl.loop(0, tokens, self.tokens, carrying=[planned, partials]):
            work, token = self.stretches(lists, first), tl.iota(self.tokens, tl.ROWS) + first
            count = tl.clamp(work * shares // all_work, 1, work)
            cut = tl.where(count > 1, count, 0)
            first_piece, first_partial = _take(planned, count), _take(partials, cut)
            for column, field in enumerate((first_partial, cut)):
                cuts[token, column].store(field)
            for index in tl.loop(0, tl.minimum(shares, longest)):
                start, stop = (work * i // tl.maximum(count, 1) * STRETCH for i in (index, index + 1))
                row = tl.where(index < count, first_piece + index, -1)
                partial = tl.where(count > 1, first_partial + index, -1)
                for column, field in enumerate((token, start, stop, partial)):
                    pieces[row, column].store(field)
        live[tl.Span(0, 1)].store(planned)


def _take(taken: tl.Variable, counts: tl.Value) -> tl.Value:
    """Deals out consecutive numbers, and returns the first that each row gets."""
    firsts = tl.scan(counts, tl.ROWS) - counts + taken
    taken.set(taken + tl.reduce("sum", counts, tl.ROWS))
    return firsts


class MergePieces(Schedule[kernels.MergePieces]):
    """A softmax over the pieces, whose scores are their log-sums and whose values are their outputs."""

    heads: int
    columns: int
    pieces: int
    """How many are loaded at once."""

    def tiling(self) -> dict[str, int]:
        return {"heads": 4, "pieces": 4, "columns": power_of_two_above(self.types["out"].extent(2))}

    @property
    def head_groups(self) -> int:
        return ceil_div(self.types["out"].extent(1), self.heads)

    def blocks(self) -> Size:
        return self.types["out"].shape[0] * self.head_groups

    def program(self, cuts: tl.Buffer, out: tl.Buffer, lse: tl.Buffer, **buffers: tl.Buffer) -> None:
        token, drafts = tl.block_id() // self.head_groups, lse.extent(2)
        heads, columns = (
            tl.Span(tl.block_id() % self.head_groups * self.heads, self.heads),
            tl.Span(0, self.columns),
        )
        partial_out, partial_lse = buffers["partial_out"], buffers["partial_lse"]
        first, count = cuts.read(token, 0), cuts.read(token, 1)
        with tl.when(count > 0):
            peak, mass, total = softmax.start(self.heads, self.columns)
            for done in tl.loop(0, count, self.pieces, carrying=[peak, mass, total]):
                some = [tl.where(done + i < count, first + done + i, -1) for i in range(self.pieces)]
                scores = [tl.where(piece < 0, -inf, partial_lse[piece, heads].load().T) for piece in some]
                values = [partial_out[piece, heads, columns].load() for piece in some]
                new_peak = reduce(tl.maximum, scores, peak.get())
                fade, odds = tl.exp2(peak - new_peak), [tl.exp2(score - new_peak) for score in scores]
                total.set(sum(map(mul, values, odds), total * fade))
                mass.set(sum(odds, mass * fade))
                peak.set(new_peak)
            out[token, heads, columns].store(total * softmax.normalizer(peak, mass, sinks(buffers, heads)))
            lse[token // drafts, heads, token % drafts].store(softmax.statistics(peak, mass)[1])
