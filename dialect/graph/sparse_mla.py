"""Sparse multi-head latent attention."""

from tilegate.dialect.arguments import FLOATS, INDICES, Axes, Inputs, Options, Results, integer, number
from tilegate.dialect.core import ArrayOp
from tilegate.dialect.dtypes import f32


class SparseMla(ArrayOp, name="tg.sparse_mla"):
    """q, kv, indices, [attn_sink, topk_length] -> out, max_logits, lse. Options: sm_scale, d_v."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["s_q", "s_kv"])
        dtype = axes.match("q", "s_q h_q d_qk", FLOATS)
        axes.match("kv", "s_kv 1 d_qk", "q")
        axes.match("indices", "s_q 1 topk", INDICES)
        axes.optional("attn_sink", "h_q", FLOATS)
        axes.optional("topk_length", "s_q", INDICES)
        number(options, "sm_scale")
        axes.define("d_v", integer(options, "d_v", 1, axes["d_qk"], ", the width of kv"), "d_v")
        statistic = axes.array("s_q h_q", f32)
        return {"out": axes.array("s_q h_q d_v", dtype), "max_logits": statistic, "lse": statistic}
