"""Sparse attention's decoding and its cache as launches."""

from collections.abc import Sequence
from math import prod

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.sparse_mla import (
    SparseMlaDecode,
    WriteMlaCache,
)
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import i8
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.dialect.kernels.sparse_mla import (
    CombineSplits,
    PlanSplits,
    SparseMlaSplitKv,
    WriteCache,
    fp8_cache_views,
)
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches

PARTITION_HEADS = 64
"""The heads that each SM is expected to take. Any other number only leaves the splits less even."""


@launches.register
def _decode(op: SparseMlaDecode, target: Target) -> Sequence[ir.Value]:
    """A few tokens cannot fill the device, so split-KV shares out their lists."""
    given, types = op.inputs, op.input_types
    requests, drafts, heads, width = types["q"].shape[0], *map(types["q"].extent, (1, 2, 3))
    tokens, sink = requests * drafts, {"attn_sink": given.get("attn_sink")}
    prefixes = [prefix for prefix in ("", "extra_") if f"{prefix}cache" in given]
    lists: dict[str, ir.Value | None] = {}
    caches: dict[str, ir.Value] = {}
    options = op.options
    for prefix in prefixes:
        topk = types[f"{prefix}indices"].extent(2)
        lists[f"{prefix}indices"] = reshape(given[f"{prefix}indices"], (tokens, 1, topk))
        lists[f"{prefix}topk_length"] = given.get(f"{prefix}topk_length")
        page_size, page_bytes = _page(op, prefix)
        options |= {f"{prefix}page_size": page_size, f"{prefix}page_bytes": page_bytes}
        views = _views(given[f"{prefix}cache"], width, page_size, page_bytes)
        caches |= {prefix + name: view for name, view in views.items()}

    splitting = {
        "drafts": drafts,
        "partitions": str(sizes.maximum(sizes.CORES // sizes.ceil_div(heads, PARTITION_HEADS), 1)),
    }
    splits, first_splits, live, split_tokens = PlanSplits.apply(lists, **splitting).results
    q = reshape(given["q"], (tokens, heads, width))
    attention = SparseMlaSplitKv.apply(
        {"q": q, "splits": splits, "first_splits": first_splits, "live": live} | caches | lists | sink,
        requests=str(requests),
        **splitting,
        **options,
    )
    attended = dict(zip(attention.output_types, attention.results, strict=True))
    out, lse = CombineSplits.apply({"split_tokens": split_tokens, "live": live} | sink | attended).results
    return [reshape(out, op.output_types["out"].shape), lse]


def _page(op: ArrayOp, prefix: str = "") -> tuple[int, int]:
    """The rows and the bytes of a cache's page."""
    cache = op.input_types[f"{prefix}cache"]
    elements = prod(map(cache.extent, range(1, len(cache.shape))))
    return op.options.get(f"{prefix}page_size", cache.extent(1)), elements * cache.dtype.bytes


def _views(cache: ir.Value, width: int, page_size: int, page_bytes: int) -> dict[str, ir.Value]:
    pages = ArrayType.of(cache).shape[0]
    if dtype_of(cache).bits != 8:
        return {"kv": reshape(cache, (pages * page_size, 1, width))}
    return {
        name: reshape(cache, (pages * (page_bytes // row_bytes), row_bytes // dtype.bytes), dtype)
        for name, (dtype, row_bytes) in fp8_cache_views(width, page_bytes).items()
    }


@launches.register
def _write_cache(op: WriteMlaCache, target: Target) -> Sequence[ir.Value]:
    cache, (page_size, page_bytes) = op.input_types["cache"], _page(op)
    dtype = i8 if cache.dtype.bits == 8 else cache.dtype
    pages = reshape(op.inputs["cache"], (cache.shape[0], page_bytes // dtype.bytes), dtype)
    written = WriteCache.apply(op.inputs | {"cache": pages}, page_size=page_size)
    return [reshape(written.result, cache.shape, cache.dtype)]
