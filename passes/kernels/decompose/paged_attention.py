"""Paged attention as launches."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph.attention import PagedAttention
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import DType, f32
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import GPU_SPLIT_ROWS, WIDEST_PART, most_rows
from tilegate.dialect.kernels.paged_attention import (
    UNIT,
    AppendKv,
    CombinePaged,
    PagedDecode,
    PagedPrefill,
)
from tilegate.dialect.targets import Chip, Target
from tilegate.passes.kernels.decompose.attention import combine_variants
from tilegate.passes.kernels.decompose.rules import launches
from tilegate.passes.kernels.splits import Split, best_split
from tilegate.passes.work import Work

TABLES = ("block_table", "cu_seqlens", "seq_lens")
QUERIES, KEYS, ROPE, CACHES = ("q", "q_norm"), ("k", "k_norm", "v"), ("cos", "sin"), ("k_cache", "v_cache")
STATES = ("partial_out", "row_max", "row_sum", "ranges")
CONTEXTS = (1000, 3000, 9000, 30000)
RESIDENT_KEY_BYTES, MOST_RESIDENT = 1024, 4
"""An SM has room for the tiles of blocks whose keys and values add up to this, and registers for so many."""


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

    def launches(self, sequences: int, keys: int, splits: int, resident: int) -> list[Work]:
        """A block takes a unit of keys in the time of one load."""
        tiles, own = sequences * self.tiles, ceil_div(keys, splits)
        read, trips = tiles * keys * self.key_bytes, ceil_div(own, UNIT) + 1
        attend = Work("", tiles * splits, read, own * self.key_bytes, 0, round_trips=trips, resident=resident)
        combine = Work("", tiles, 0, splits * self.state_bytes, 0, resident=tiles)
        return [attend, combine] if splits > 1 else [attend]


@launches.register
def _paged_attention(op: PagedAttention, target: Target) -> Sequence[ir.Value]:
    """Either pair of launches is right for any input. With a token to a sequence, split-KV is the faster."""
    arrays, types = op.inputs, op.input_types
    tokens, heads, width = types["q"].shape[0], types["q"].extent(1), op.output_types["out"].extent(2)
    eps = {"norm_eps": op.options.get("norm_eps")}
    reach = {name: op.options.get(name) for name in ("window", "chunked")}
    softmax = {name: op.options.get(name) for name in ("scale", "softcap")} | {"causal": True} | reach | eps

    def launch(kind: type[ArrayOp], guard: Size, *names: str, **options: object) -> None:
        kernel = kind.apply(
            {name: arrays.get(name) for name in (*names, *TABLES)}, only_if=str(guard), **options
        )
        arrays.update(zip(kernel.output_types, kernel.results, strict=True))

    is_decoding = sizes.at_most(tokens, types["seq_lens"].shape[0])
    tiles = {"tile_rows": most_rows(types["q"].extent(2), width)}
    launch(AppendKv, 1 - is_decoding, *KEYS, *ROPE, *CACHES, heads=heads, value_width=width, **tiles, **eps)
    if is_decoding != 1:
        launch(
            PagedPrefill,
            1 - is_decoding,
            *QUERIES,
            *ROPE,
            *CACHES,
            "sinks",
            "tiles",
            "out",
            **tiles,
            **softmax,
        )
    if is_decoding != 0:
        runs, per_core = _runs(op, target)
        room = {"splits": str((runs + tokens - 1) * is_decoding), "value_width": width}
        launch(
            PagedDecode, is_decoding, *QUERIES, *KEYS, *ROPE, *CACHES, **room, **softmax, **per_core.options
        )
        plan = reach | {"page_size": types["k_cache"].extent(1)}
        for guard, kind in combine_variants(runs, tokens, target):
            launch(CombinePaged, is_decoding * guard, *STATES, "sinks", "out", **plan, has_few_splits=kind)
    return [arrays[name] for name in op.output_types]


def _runs(op: PagedAttention, target: Target) -> tuple[Size, Split]:
    """The runs of all tokens' keys that fill the device, and the blocks to an SM that this takes."""
    k, out = op.input_types["k"], op.output_types["out"]
    group = out.extent(1) // k.extent(1)
    heads = SplitHeads.of(
        k.extent(1) * ceil_div(group, GPU_SPLIT_ROWS), group, k.extent(2), out.extent(2), k.dtype
    )
    per_core = _blocks_per_core(heads, target).tuned()
    most, tokens = sizes.maximum(sizes.CORES * per_core.best // heads.tiles, 1), sizes.maximum(k.shape[0], 1)
    # With as many runs for each token, like lengths give every block a single split.
    even = most // tokens * tokens
    return sizes.maximum(even, most * sizes.at_most(even * 8, most * 7)), per_core


@cache
def _blocks_per_core(heads: SplitHeads, target: Target) -> Split:
    """A block loads one tile of keys and values at a time, so it takes several to keep memory busy."""
    resident = min(max(RESIDENT_KEY_BYTES // heads.key_bytes, 1), MOST_RESIDENT)

    def decoding(per_core: int, sequences: int, keys: int, chip: Chip) -> list[Work]:
        splits = min(chip.cores * per_core // (sequences * heads.tiles), ceil_div(keys, UNIT))
        return heads.launches(sequences, keys, max(splits, 1), resident)

    return best_split("blocks to an SM", range(resident, 0, -1), CONTEXTS, decoding, target)
