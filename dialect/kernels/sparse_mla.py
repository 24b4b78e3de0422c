"""The launches of sparse attention's decoding, which is split-KV, and of its cache."""

from math import gcd

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.sparse_mla import FP8_ROW_BYTES
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import DType, bf16, e4m3, f32, i32
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp

ROPE_CHANNELS = 64
"""An FP8 row's last so many channels are its rotary part, kept in bf16."""
SCALE_BYTES = 8
"""Of a token of 584 bytes, whose scales follow the page's rows."""


def fp8_cache_views(width: int, page_bytes: int) -> dict[str, tuple[DType, int]]:
    """The type, and the bytes to a row, of each matrix as which a cache of `width` channels is gathered."""
    if width == 576:
        dtypes = {"kv": e4m3, "kv_scales": f32, "kv_rope": bf16}
        return {name: (dtype, FP8_ROW_BYTES[width]) for name, dtype in dtypes.items()}
    # These tokens are not evenly spaced, so they are gathered in units that divide every distance.
    unit = gcd(page_bytes, ROPE_CHANNELS)
    return {"kv": (e4m3, unit), "kv_scales": (i32, SCALE_BYTES), "kv_rope": (bf16, unit)}


class PlanSplits(KernelOp, name="kernel.plan_splits"):
    """Splits the tokens' lists, so that `partitions` blocks have like amounts to do.

    A row of `splits` is a token, its first slot, its stop, and a row of the partial results, or
    -1 for a whole list. A row of `split_tokens` is a token whose list is split, its first partial
    result, and how many it has. `live` counts the rows of both. A partition has the splits from its
    entry of `first_splits` to the next.
    """

    partitions = Attribute[str]()
    drafts = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        tokens, partitions = inputs["indices"].shape[0], sizes.parse(options["partitions"])
        return {
            "splits": ArrayType((tokens + partitions, 4), i32),
            "first_splits": ArrayType((partitions + 1, 1), i32),
            "live": ArrayType((2,), i32),
            "split_tokens": ArrayType((tokens, 3), i32),
        }


class SparseMlaSplitKv(KernelOp, name="kernel.sparse_mla_split_kv"):
    """Attention over planned splits. A whole list gives `out` and `lse`, and a part of one a partial result.

    An FP8 cache comes as its `fp8_cache_views`, with the options `page_size` and `page_bytes`.
    The extra list's names all start with `extra_`.
    """

    sm_scale = Attribute[float]()
    d_v = Attribute[int]()
    partitions = Attribute[str]()
    drafts = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        q, partitions, d_v = inputs["q"], sizes.parse(options["partitions"]), options["d_v"]
        tokens, heads, _ = q.shape
        return {
            "out": ArrayType((tokens, heads, d_v), q.dtype),
            "lse": ArrayType((sizes.parse(options["requests"]), heads, options["drafts"]), f32),
            "partial_out": ArrayType((2 * partitions, heads, d_v), f32),
            "partial_lse": ArrayType((2 * partitions, heads), f32),
        }


class CombineSplits(KernelOp, name="kernel.combine_splits"):
    """Fills in `out` and `lse` for the tokens whose lists were split."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"out": inputs["out"], "lse": inputs["lse"]}


class WriteCache(KernelOp, name="kernel.write_cache"):
    """`cache` has a row for each page."""

    page_size = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"cache": inputs["cache"]}
