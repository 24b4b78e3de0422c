"""Dense attention as launches."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, cast

from iree.compiler import ir

from tilegate.dialect.graph.attention import Attention
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.ops import parent_of
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import (
    CPU_SPLIT_ROWS,
    GPU_SPLIT_ROWS,
    WIDEST_PART,
    AttentionKernel,
    CombineAttention,
    SplitKvAttention,
)
from tilegate.dialect.targets import Chip, Target
from tilegate.passes.kernels.decompose.rules import launches
from tilegate.passes.kernels.splits import best_split
from tilegate.passes.kernels.winners import keeps_old_launches
from tilegate.passes.work import Work

SHORTEST_SPLIT = 128
FEWEST_KEYS = 512
"""Only so many pay for a tile's start, and for the combine kernel where that has many queries."""
CONTEXTS = (1000, 3000, 9000, 30000)
TRIP_KEYS = 100
"""Measured on Hopper with heads of 128."""


class SplitHeads(NamedTuple):
    """What the cost model needs to know of one token's heads."""

    tiles: int
    key_bytes: int
    """What a tile loads for each key."""
    state_bytes: int
    """What it stores for each split."""

    @classmethod
    def of(cls, kv_heads: int, group: int, key_width: int, value_width: int, dtype: DType) -> "SplitHeads":
        columns = min(value_width, WIDEST_PART)
        tiles = kv_heads * ceil_div(value_width, WIDEST_PART)
        return cls(tiles, (key_width + columns) * dtype.bytes, group * columns * f32.bytes)

    def launches(
        self, sequences: int, keys: int, splits: int, trip_keys: int, resident: int = 1
    ) -> list[Work]:
        """A block takes `trip_keys` in the time of one load."""
        tiles, own = sequences * self.tiles, ceil_div(keys, splits)
        read, trips = tiles * keys * self.key_bytes, ceil_div(own, trip_keys) + 1
        attend = Work("", tiles * splits, read, own * self.key_bytes, 0, round_trips=trips, resident=resident)
        combine = Work("", tiles, 0, splits * self.state_bytes, 0, resident=tiles)
        return [attend, combine] if splits > 1 else [attend]


@launches.register
def _attention(op: Attention, target: Target) -> Sequence[ir.Value]:
    """A few queries cannot fill the device, so split-KV shares out their keys. The sizes of a call decide."""
    splits, is_split, why = _splits(op, target)
    if is_split == 0 or keeps_old_launches(parent_of(parent_of(op))):
        return AttentionKernel.apply(op.inputs, **op.options).results
    whole = AttentionKernel.apply(op.inputs, **op.options, only_if=str(1 - is_split))
    given, guard = op.inputs, str(is_split)
    sinks = given.pop("sinks", None)
    split = SplitKvAttention.apply(given, **op.options, splits=str(splits * is_split), only_if=guard, why=why)
    states = dict(zip(split.output_types, split.results, strict=True))
    return CombineAttention.apply(states | {"sinks": sinks, "out": whole.result}, only_if=guard).results


def _splits(op: Attention, target: Target) -> tuple[Size, Size, list[str] | None]:
    """How many runs each query's keys are cut into, the guard under which they are, and the reason."""
    q, k, v = (op.input_types[name] for name in "qkv")
    group, tile_rows = q.extent(2) // k.extent(2), GPU_SPLIT_ROWS if target.is_gpu else CPU_SPLIT_ROWS
    heads = SplitHeads.of(k.extent(2), group, k.extent(3), v.extent(3), k.dtype)
    tiles = sizes.maximum(q.shape[0] * ceil_div(q.shape[1] * group, tile_rows) * heads.tiles, 1)
    keys = sizes.minimum(k.shape[1], op.window) if op.window else k.shape[1]
    is_decoding = sizes.at_most(q.shape[1] * group, tile_rows)
    if not target.is_gpu:
        # A core multiplies a tile's padding too, so short tiles gain even if they get just one split.
        return sizes.maximum(_split_count(0, tiles, keys, sizes.CORES), 1), is_decoding, None
    if isinstance(bound := op.window or keys, int) and bound < FEWEST_KEYS:
        return 1, 0, None
    waves, why = _waves(heads, target)
    splits = _split_count(is_decoding * waves, tiles, keys, sizes.CORES)
    is_long = sizes.at_most((1 - is_decoding) * FEWEST_KEYS, keys)
    return splits, is_long and is_long * sizes.at_most(2, splits), why


def _split_count(waves: Size, tiles: Size, keys: Size, cores: Size) -> Size:
    """As many as fill the SMs. Where the tiles are too many for that, several `waves` even out the shares."""
    filling = sizes.minimum(ceil_div(keys, SHORTEST_SPLIT), cores // tiles)
    if waves == 0:
        return filling
    finer = sizes.minimum(keys // FEWEST_KEYS, cores * waves // tiles)
    return sizes.maximum(filling, sizes.at_most(cores // tiles, 1) * finer)


@cache
def _waves(heads: SplitHeads, target: Target) -> tuple[int, list[str] | None]:
    def decoding(waves: int, sequences: int, keys: int, chip: Chip) -> list[Work]:
        splits = _split_count(waves, sequences * heads.tiles, keys, chip.cores)
        return heads.launches(sequences, keys, max(cast(int, splits), 1), TRIP_KEYS)

    return best_split("waves of splits", (5, 4, 3, 2, 1), CONTEXTS, decoding, target)
