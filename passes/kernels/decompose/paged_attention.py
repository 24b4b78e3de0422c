"""Paged attention as launches."""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect.graph.attention import PagedAttention
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import GPU_SPLIT_ROWS, WIDEST_PART
from tilegate.dialect.kernels.paged_attention import (
    FEW_SPLITS,
    AppendKv,
    CombinePaged,
    PagedDecode,
    PagedPrefill,
)
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches

TABLES = ("block_table", "cu_seqlens", "seq_lens")
QUERIES, KEYS, ROPE, CACHES = ("q", "q_norm"), ("k", "k_norm", "v"), ("cos", "sin"), ("k_cache", "v_cache")
STATES = ("partial_out", "row_max", "row_sum")
COLUMNS_IN_FLIGHT, MOST_BLOCKS_PER_CORE = 512, 4
"""A block loads one tile of keys and values at a time, so narrow ones take several to keep memory busy."""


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
    launch(AppendKv, 1 - is_decoding, *KEYS, *ROPE, *CACHES, heads=heads, value_width=width, **eps)
    if is_decoding != 1:
        launch(PagedPrefill, 1 - is_decoding, *QUERIES, *ROPE, *CACHES, "sinks", "out", **softmax)
    if is_decoding != 0:
        partitions = _partitions(op)
        room = {"splits": str((partitions + tokens - 1) * is_decoding), "value_width": width}
        launch(PagedDecode, is_decoding, *QUERIES, *KEYS, *ROPE, *CACHES, **room, **softmax)
        plan = reach | {"page_size": types["k_cache"].extent(1)}
        are_few = sizes.at_most(partitions // (FEW_SPLITS + 1) + 1, tokens) if target.is_gpu else 1
        for guard, kind in (1 - are_few, None), (are_few, True):
            if guard != 0:
                launch(
                    CombinePaged, is_decoding * guard, *STATES, "sinks", "out", **plan, has_few_splits=kind
                )
    return [arrays[name] for name in op.output_types]


def _partitions(op: PagedAttention) -> Size:
    """The splits of all tokens that fill the device."""
    kv_heads, key_width = map(op.input_types["k"].extent, (1, 2))
    heads, width = map(op.output_types["out"].extent, (1, 2))
    blocks = kv_heads * ceil_div(heads // kv_heads, GPU_SPLIT_ROWS) * ceil_div(width, WIDEST_PART)
    per_core = min(max(COLUMNS_IN_FLIGHT // (key_width + width), 1), MOST_BLOCKS_PER_CORE)
    return sizes.maximum(sizes.CORES * per_core // blocks, 1)
