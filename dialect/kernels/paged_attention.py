"""The launches of paged attention: two for chunks of many tokens, and the two of split-KV for decoding."""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.attention import caches_among
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.attention import AttentionKernel, CombineAttention
from tilegate.dialect.kernels.kernel import KernelOp

UNIT = 64
"""Cached keys are dealt out in runs of this many. A token's new keys count as one more unit, its last."""


class AppendKv(KernelOp, name="kernel.append_kv"):
    """Writes the new tokens into the caches. It also starts `out`, with zeros for the padding.

    And it lists the `tiles` of so many queries of a kv head: a row with their count, and then for each
    its sequence and its number in that.
    """

    heads = Attribute[int]()
    value_width = Attribute[int]()
    tile_rows = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        k, heads = inputs["k"], options["heads"]
        tiles = k.shape[0] * (heads // k.extent(1)) // options["tile_rows"] + inputs["seq_lens"].shape[0]
        return {
            "out": ArrayType((k.shape[0], heads, options["value_width"]), k.dtype),
            "tiles": ArrayType((tiles + 1, 2), i32),
            **caches_among(inputs),
        }


class PagedPrefill(AttentionKernel, name="kernel.paged_prefill"):
    """Fills in `out` for the sequences' tokens, from caches that hold them already."""

    tile_rows = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"out": inputs["out"]}


class PagedDecode(AttentionKernel, name="kernel.paged_decode"):
    """The online softmax's state after each split of each token's keys, with room for `splits` in all.

    The lengths decide how those are shared among the tokens, and `ranges` has the start and stop of each
    one's. New keys and values are taken from k and v, so this launch can write them into the caches.
    """

    splits = Attribute[str]()
    value_width = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        states = inputs["q"].extent(1), sizes.parse(options["splits"])
        return {
            "partial_out": ArrayType((*states, options["value_width"]), f32),
            **dict.fromkeys(("row_max", "row_sum"), ArrayType(states, f32)),
            "ranges": ArrayType((inputs["q"].shape[0], 2), i32),
            **caches_among(inputs),
        }


class CombinePaged(CombineAttention, name="kernel.combine_paged"):
    """Fills in all of `out`, from the states of each token's splits in their order."""

    window = Attribute[int | None](None)
    chunked = Attribute[bool](False)
    page_size = Attribute[int]()
