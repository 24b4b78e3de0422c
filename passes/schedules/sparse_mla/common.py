"""What the sparse attention schedules share: which rows a query sees, and its statistics."""

from dataclasses import dataclass
from math import inf

from tilegate.dialect import language as tl
from tilegate.dialect.dtypes import f32
from tilegate.dialect.kernels import SparseMla
from tilegate.dialect.sizes import ceil_div
from tilegate.passes.schedules import softmax
from tilegate.passes.schedules.schedule import LOG2_E, Schedule


@dataclass(frozen=True)
class MlaBuffers:
    q: tl.Buffer
    kv: tl.Buffer
    indices: tl.Buffer
    out: tl.Buffer
    max_logits: tl.Buffer
    lse: tl.Buffer
    attn_sink: tl.Buffer | None = None
    topk_length: tl.Buffer | None = None


class Query:
    """One token with some of its heads, which all attend to the same rows of kv."""

    def __init__(self, buffers: MlaBuffers, token: tl.Value, heads: tl.Span) -> None:
        self.buffers, self.token, self.heads = buffers, token, heads
        self.length = tl.as_value(buffers.indices.extent(2))
        if buffers.topk_length:
            self.length = tl.clamp(tl.as_index(buffers.topk_length.read(token)), 0, self.length)

    def kv_rows(self, first_slot: tl.Value, slots: int) -> tl.Value:
        """A column with the kv row of each slot, or -1, which gathers zeros, for an invalid one."""
        rows = tl.as_index(self.buffers.indices[self.token, 0, tl.Span(first_slot, slots)].load().T)
        is_listed = tl.iota(slots, tl.ROWS) + first_slot < self.length
        return tl.where(is_listed & (rows < self.buffers.kv.size(0)), rows, -1)

    def normalizer(self, peak: tl.Value, mass: tl.Value) -> tl.Value:
        sinks = self.buffers.attn_sink
        return softmax.normalizer(peak, mass, sinks[self.heads].load().T.to(f32) if sinks else None)

    def store_statistics(self, peak: tl.Value, mass: tl.Value) -> None:
        largest, log_sum = softmax.statistics(peak, mass)
        self.buffers.max_logits[self.token, self.heads].store(largest.T)
        self.buffers.lse[self.token, self.heads].store(log_sum.T)


def score_mask(kv_rows: tl.Value) -> tl.Value:
    """A row to add to the scores. Invalid slots gathered zeros, so it cannot meet a NaN."""
    return tl.where(kv_rows.T >= 0, 0.0, -inf)


class MlaSchedule(Schedule[SparseMla]):
    heads: int
    slots: int

    @property
    def head_groups(self) -> int:
        return ceil_div(self.types["q"].extent(1), self.heads)

    def query(self, buffers: MlaBuffers, number: tl.Value) -> Query:
        """A token's groups of heads are neighbours, so that they share its rows in the cache."""
        first_head = number % self.head_groups * self.heads
        return Query(buffers, number // self.head_groups, tl.Span(first_head, self.heads))

    def scores(self, products: tl.Value, mask: tl.Value) -> tl.Value:
        return products * (self.op.sm_scale * LOG2_E) + mask
