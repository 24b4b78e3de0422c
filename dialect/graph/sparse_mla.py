"""Sparse multi-head latent attention, its paged caches, and the indexer that chooses its rows."""

from tilegate.dialect.graph.arguments import FLOATS, INDICES, Axes, Inputs, Options, Results, integer, number
from tilegate.dialect.ir.dtypes import DType, bf16, e4m3, f32, i8, i32
from tilegate.dialect.ir.ops import ArrayOp, Attribute, Promise, require
from tilegate.dialect.ir.sizes import ceil_div

FP8_ROW_BYTES = {576: 656, 512: 584}
"""What a row of each width takes in an FP8 cache."""
MOST_SELECTED = 2**24
WIDEST_ROW = 4096
LARGEST_INDEXER = 1024
"""In heads, and in their width."""


class SparseMla(ArrayOp, name="tg.sparse_mla"):
    """q, kv, indices, [attn_sink, topk_length] -> out, max_logits, lse."""

    is_primitive = True
    sm_scale = Attribute[float]()
    d_v = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["s_q", "s_kv", "topk"])
        dtype = axes.match("q", "s_q h_q d_qk", FLOATS)
        axes.match("kv", "s_kv 1 d_qk", "q")
        axes.match("indices", "s_q 1 topk", INDICES)
        axes.optional("topk_length", "s_q", INDICES)
        _match_softmax(axes, options)
        statistic = axes.array("s_q h_q", f32)
        return {"out": axes.array("s_q h_q d_v", dtype), "max_logits": statistic, "lse": statistic}


class SparseMlaDecode(ArrayOp, name="tg.sparse_mla_decode"):
    """q, cache, indices, [attn_sink, topk_length] -> out, lse. Options: sm_scale, d_v.

    extra_cache, extra_indices and [extra_topk_length] add a second list to the same softmax.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["b", "pages", "extra_pages"])
        dtype = axes.match("q", "b s_q h_q d_qk", FLOATS)
        for prefix in ("", "extra_") if any(name.startswith("extra_") for name in inputs) else ("",):
            if _match_cache(axes, options, prefix, "q").bits == 8:
                require(dtype == bf16, f"q: got {inputs['q']}; expected bf16, as {prefix}cache is FP8")
            axes.match(f"{prefix}indices", f"b s_q {prefix}topk", INDICES)
            axes.optional(f"{prefix}topk_length", "b", INDICES)
        _match_softmax(axes, options)
        return {"out": axes.array("b s_q h_q d_v", dtype), "lse": axes.array("b h_q s_q", f32)}


class WriteMlaCache(ArrayOp, name="tg.write_mla_cache"):
    """cache, rows, slots -> cache, updated in place."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T", "pages"])
        axes.match("rows", "T d_qk", FLOATS)
        axes.limit("d_qk", WIDEST_ROW)
        axes.match("slots", "T", INDICES)
        _match_cache(axes, options, "", "rows")
        return {"cache": inputs["cache"]}

    def promises(self) -> list[Promise]:
        pages, page_size = self.input_types["cache"].shape[:2]
        return [
            Promise("distinct", self.inputs["slots"], pages * (self.options.get("page_size") or page_size))
        ]


class TopKIndices(ArrayOp, name="tg.top_k_indices"):
    """scores, [lengths, starts] -> positions. Options: k."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T", "S"])
        axes.match("scores", "T S", FLOATS)
        _match_ranges(axes)
        axes.define("k", integer(options, "k", 1, MOST_SELECTED), "k")
        return {"positions": axes.array("T k", i32)}


class LightningScores(ArrayOp, name="tg.lightning_scores"):
    """q, keys, weights, [key_scales, key_rows, lengths, starts] -> scores."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"scores": _match_indexer(inputs).array("T S", f32)}


class LightningIndexer(ArrayOp, name="tg.lightning_indexer"):
    """q, keys, weights, [key_scales, key_rows, lengths, starts] -> indices. Options: k."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = _match_indexer(inputs)
        axes.define("k", integer(options, "k", 1, MOST_SELECTED), "k")
        return {"indices": axes.array("T 1 k", i32)}


class BlockMaxima(ArrayOp, name="tg.block_maxima"):
    """q, keys, key_rows, owners, lengths -> maxima."""

    is_primitive = True
    block = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T", "R", "N", "S"])
        axes.match("q", "T heads d", FLOATS)
        axes.limit("d", LARGEST_INDEXER)
        axes.match("keys", "R d", "q")
        axes.match("key_rows", "N S", INDICES)
        axes.match("owners", "T", INDICES)
        axes.match("lengths", "T", INDICES)
        axes.define("blocks", ceil_div(axes.sizes["S"], integer(options, "block", 1, MOST_SELECTED)), "block")
        return {"maxima": axes.array("T heads blocks", f32)}


class PagedIndexer(ArrayOp, name="tg.paged_indexer"):
    """q, keys, weights, block_table, owners, lengths, [key_scales] -> positions. Options: k."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T", "pages", "N", "P"])
        _match_queries(axes)
        axes.match("keys", "pages page_size d", "q")
        require(
            axes["page_size"] % 16 == 0,
            f"keys: got {inputs['keys']}; expected pages of 16 keys or a multiple",
        )
        axes.optional("key_scales", "pages page_size", FLOATS)
        axes.match("block_table", "N P", INDICES)
        axes.match("owners", "T", INDICES)
        axes.match("lengths", "T", INDICES)
        axes.define("k", integer(options, "k", 1, MOST_SELECTED), "k")
        return {"positions": axes.array("T k", i32)}


def _match_softmax(axes: Axes, options: Options) -> None:
    axes.limit("d_qk", WIDEST_ROW)
    axes.optional("attn_sink", "h_q", FLOATS)
    number(options, "sm_scale")
    axes.define("d_v", integer(options, "d_v", 1, axes["d_qk"], ", the width of a row"), "d_v")


def _match_cache(axes: Axes, options: Options, prefix: str, partner: str) -> DType:
    """A cache holds rows in the type of `partner`, or as bytes.

    With the option `page_size`, it is a matrix of padded pages of 584-byte rows.
    """
    name, pages = f"{prefix}cache", f"{prefix}pages {prefix}page_size 1"
    if name not in axes.inputs or axes.inputs[name].dtype.bits != 8:
        return axes.match(name, f"{pages} d_qk", partner)
    problem = f"{partner}: got {axes.inputs[partner]}; expected rows of 576 or 512, as {name} is FP8"
    require(axes["d_qk"] in FP8_ROW_BYTES, problem)
    if f"{prefix}page_size" in options:
        dtype = axes.match(name, f"{prefix}pages {prefix}page_bytes", (i8, e4m3))
        page_bytes = axes[f"{prefix}page_bytes"]
        integer(options, f"{prefix}page_size", 1, page_bytes // FP8_ROW_BYTES[512])
        require(page_bytes % 8 == 0, f"{name}: got pages of {page_bytes} bytes; expected a multiple of 8")
        require(
            axes["d_qk"] == 512, f"{name}: got rows of 584 bytes; expected 656, from the width of {partner}"
        )
        return dtype
    axes.define("row_bytes", FP8_ROW_BYTES[axes["d_qk"]], f"the width of {partner}")
    return axes.match(name, f"{pages} row_bytes", (i8, e4m3))


def _match_ranges(axes: Axes) -> None:
    axes.optional("lengths", "T", INDICES)
    axes.optional("starts", "T", INDICES)


def _match_queries(axes: Axes) -> None:
    axes.match("q", "T heads d", (*FLOATS, e4m3))
    axes.limit("heads", LARGEST_INDEXER)
    axes.limit("d", LARGEST_INDEXER)
    axes.match("weights", "T heads", FLOATS)


def _match_indexer(inputs: Inputs) -> Axes:
    axes = Axes(inputs, dynamic=["T", "S", "R"])
    _match_queries(axes)
    axes.match("keys", "R d" if "key_rows" in inputs else "S d", "q")
    axes.optional("key_rows", "S", INDICES)
    axes.optional("key_scales", "S", FLOATS)
    _match_ranges(axes)
    return axes
