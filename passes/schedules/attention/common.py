"""What the attention schedules share: which queries make a tile, and which keys they see.

The heads that share a kv head form a group. A tile's rows run through a group's heads and then on
to the next token, so that even one token's heads read their keys once (packed GQA).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Self

from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.kernels.attention import WIDEST_PART, AttentionKernel
from tilegate.dialect.kernels.paged_attention import CombinePaged
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.activations import STEPS
from tilegate.passes.schedules.attention.rope import Heads
from tilegate.passes.schedules.fused.functions import tanh
from tilegate.passes.schedules.pipeline import Stage
from tilegate.passes.schedules.schedule import LOG2_E, Buffers, Schedule
from tilegate.passes.schedules.softmax import OnlineSoftmax
from tilegate.passes.schedules.tile_scheduler import serpentine
from tilegate.passes.work import CONTEXT, PROMPT, Work

NEVER = 2**31 - 1
"""The position of a key that no query sees."""


@dataclass(frozen=True, eq=False)
class Queries(ABC):
    """`rows` of the queries that share one kv head of one sequence, from `first` on."""

    op: AttentionKernel
    buffers: Buffers
    heads: int
    group: int
    sequence: tl.Value
    kv_head: tl.Value
    first: tl.Value
    rows: int
    column: tl.Operand
    """The first of the values' columns that this block takes."""

    @property
    @abstractmethod
    def key_count(self) -> tl.Value: ...

    @abstractmethod
    def position(self, number: tl.Value) -> tl.Value:
        """Where among the keys a query stands."""

    @abstractmethod
    def window(self, name: str, columns: tl.Span) -> tl.Matrix:
        """Their rows of q or out."""

    @abstractmethod
    def key_rows(self, name: str, keys: tl.Span, columns: tl.Span) -> tl.Matrix:
        """Some rows of their k or v."""

    @property
    def q(self) -> Heads:
        return Heads(self.op, self.buffers, "q", partial(self.window, "q"), self._tokens)

    def stage(self, q: tl.Matrix) -> None:
        self.q.copy_to(q)

    def out(self, width: int) -> tl.Matrix:
        return self.window("out", tl.Span(self.column, width))

    def key_window(self, name: str, keys: tl.Span, width: int, first: tl.Operand = 0) -> tl.Matrix:
        return self.key_rows(name, keys, tl.Span(self.column if name == "v" else first, width))

    def staged(self, name: str, keys: tl.Span, width: int, dtype: DType, first: int = 0) -> tl.Matrix:
        """A copy of their `key_window` in new shared memory."""
        return tl.staged(
            "keys" if name == "k" else "values", self.key_window(name, keys, width, first), dtype
        )

    def load(self, stage: Stage, name: str, keys: tl.Span) -> None:
        """Starts to copy their `key_window` into a pipeline."""
        stage.copy(self.key_window(name, keys, stage[name].shape[tl.COLUMNS]), name)

    def store(self, softmax: OnlineSoftmax, acc: tl.Value) -> None:
        """Writes their output, or under split-KV leaves the state of their softmax to the combine kernel."""
        if "out" in self.buffers:
            return self.out(acc.shape[tl.COLUMNS]).store(acc * self.normalizer(softmax))
        self.buffers["partial_out"][*self._state, tl.Span(self.column, acc.shape[1])].store(acc)
        with tl.when(tl.as_value(self.column) == 0):
            self.buffers["row_max"][self._state].store(softmax.row_max)
            self.buffers["row_sum"][self._state].store(softmax.row_sum)

    def part(self, index: tl.Operand, rows: int) -> Self:
        return replace(self, first=self.first + index * rows, rows=rows)

    def key_range(self, tile_keys: int) -> tuple[tl.Value, tl.Value]:
        """No query sees a key outside this."""
        start, stop = tl.as_value(0), self.key_count
        if self.op.causal:
            stop = tl.clamp(self.position(self.first + (self.rows - 1)) + 1, 0, stop)
        return first_seen(self.position(self.first), self.op) if self.op.window else start, stop

    def update(self, softmax: OnlineSoftmax, qk: tl.Value, keys: tl.Span) -> tuple[tl.Value, tl.Value]:
        """`softmax.update` by the keys that each query sees. Most tiles hide none, and skip the mask."""
        q, cap = self.buffers["q"], self.op.softcap
        scale = self.op.input_types["q"].extent(-1) ** -0.5 if self.op.scale is None else self.op.scale
        if cap:
            qk, scale = (tanh if q.dtype == f32 else STEPS["tanh"])(qk * (scale / cap)), cap
        scale *= LOG2_E
        if scale <= 0:
            qk, scale = qk * scale, 1.0
        masked = tl.Variable(qk)
        with tl.when(self._may_hide_one_of(keys)):
            masked.set(tl.where(self.sees(keys), masked, -inf))
        return softmax.update_scaled(masked, scale)

    def normalizer(self, softmax: OnlineSoftmax) -> tl.Value:
        sinks = self.buffers.get("sinks")
        return softmax.normalizer(sinks[self._head_numbers].load().to(f32) if sinks else None)

    def sees(self, keys: tl.Span) -> tl.Value:
        positions = self._key_positions(keys)
        last = self.position(self._numbers) if self.op.causal else self.key_count - 1
        is_visible = positions <= last
        if self.op.chunked:
            return is_visible & (positions >= first_seen(last, self.op))
        return is_visible & (positions > last - self.op.window) if self.op.window else is_visible

    def _key_positions(self, keys: tl.Span) -> tl.Value:
        return tl.iota(keys.size, tl.COLUMNS) + keys.start

    def _may_hide_one_of(self, keys: tl.Span) -> tl.Value:
        stop = self.position(self.first) + 1 if self.op.causal else self.key_count
        may_hide = keys.start + keys.size > stop
        if self.op.window:
            may_hide |= first_seen(self.position(self.first + (self.rows - 1)), self.op) > keys.start
        return may_hide

    @property
    def _tokens(self) -> tl.Value:
        """Their rows of `cos` and `sin`."""
        return self._numbers // self.group

    @property
    def _state(self) -> tuple[tl.Value, ...]:
        """Under split-KV, their place in `row_max` and `row_sum`."""
        raise NotImplementedError

    @property
    def _rows(self) -> tl.Value:
        """Among the heads of all the sequence's tokens."""
        return self._numbers // self.group * self.heads + self._head_numbers

    @property
    def _numbers(self) -> tl.Value:
        return tl.iota(self.rows, tl.ROWS) + self.first

    @property
    def _head_numbers(self) -> tl.Value:
        return self._numbers % self.group + self.kv_head * self.group


def first_seen(position: tl.Value, op: AttentionKernel | CombinePaged) -> tl.Value:
    """The first key that a causal query at `position` sees."""
    if (window := op.window) and op.chunked:
        return tl.unsigned(tl.maximum(position, 0)) // window * window
    return tl.unsigned(tl.maximum(position + 1, window) - window) if window else position * 0


class AttentionSchedule(Schedule[AttentionKernel]):
    """A tile is `rows` queries by `keys` keys. One subclass says where those lie, and another what to do."""

    may_not_fit = True
    rows: int
    keys: int
    HEAD_STEP: int
    """The widths of heads are padded to a multiple of this."""
    tile_count: Callable[[Buffers], tl.Value]
    queries: Callable[[Buffers, tl.Value], Queries]
    """By a tile's number, for those that leave it to the program which tiles are a block's own."""

    @property
    @abstractmethod
    def most_tiles(self) -> Size: ...

    def own_queries(self, buffers: Buffers) -> Iterator[Queries]:
        for number in serpentine(self.tile_count(buffers)):
            yield self.queries(buffers, number)

    def typical_sizes(self) -> list[int]:
        """The sequences, queries and keys that an estimate is given for."""
        return [1, 1, CONTEXT] if self.has_few_queries else [1, PROMPT, PROMPT]

    def work(self) -> Work:
        """For one block to a tile, whose loop is double-buffered."""
        (sequences, queries, keys), dtype = self.typical_sizes(), self.types["q"].dtype
        rows = queries * self.heads // self.kv_heads
        tiles = sequences * self.kv_heads * ceil_div(rows, self.rows) * self.column_tiles
        seen = min(max(keys - queries // 2, 1) if self.op.causal else keys, self.op.window or keys)
        key_tiles = max(ceil_div(seen, self.keys), 1)
        splits = max(1, min(self.cores // max(tiles, 1), key_tiles)) if self.is_split else 1
        steps, width = ceil_div(key_tiles, splits), self.qk_width + self.v_width
        return Work(
            sizes=f"{sequences} x {queries} queries and {keys} keys",
            tiles=tiles * splits,
            memory_bytes=sequences * self.kv_heads * seen * sum(self.head_widths) * dtype.bytes,
            loaded_bytes=steps * self.keys * width * dtype.bytes,
            stored_bytes=min(rows, self.rows) * self.v_width * (f32 if self.is_split else dtype).bytes,
            flops=2 * self.rows * steps * self.keys * width,
            round_trips=steps,
        )

    @property
    def is_split(self) -> bool:
        return "partial_out" in self.types

    @property
    def has_few_queries(self) -> bool:
        return self.is_split or self.op.is_decoding

    @property
    def head_widths(self) -> tuple[int, int]:
        """Of the keys and of the values."""
        return self.types["q"].extent(-1), self.types["partial_out" if self.is_split else "out"].extent(-1)

    @property
    def qk_width(self) -> int:
        return round_up(self.head_widths[0], self.HEAD_STEP)

    @property
    def v_width(self) -> int:
        return round_up(ceil_div(self.head_widths[1], self.column_tiles), self.HEAD_STEP)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.head_widths[1], WIDEST_PART)

    @property
    def heads(self) -> int:
        return self.op.input_types["q"].extent(-2)

    @property
    def kv_heads(self) -> int:
        return self.op.input_types["k_cache" if "k_cache" in self.types else "k"].extent(2)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    def head_and_column(self, number: tl.Value) -> tuple[tl.Value, tl.Value, tl.Operand]:
        """Neighbouring tiles differ in these. It returns the rest of the tile's number before them."""
        column: tl.Operand = 0
        if self.column_tiles > 1:
            number, column = number // self.column_tiles, number % self.column_tiles * self.v_width
        return number // self.kv_heads, number % self.kv_heads, column
