"""The `tg` dialect: operators on whole arrays, as the user wrote them."""

from tilegate.dialect.core import ArrayOp


class Route(ArrayOp, name="tg.route"):
    """logits -> ids, weights. Options: top_k, method."""


class Moe(ArrayOp, name="tg.moe"):
    """x, w_gate_up, w_down, ids, weights, [gate_up_bias, down_bias] -> y.

    Options: activation, [alpha, beta, limit], expert_offset.
    """


class GatedGemm(ArrayOp, name="tg.gated_gemm"):
    """x, w, group_sizes, [route_map, bias] -> h. Options: [activation]."""


class LinearAttention(ArrayOp, name="tg.linear_attention"):
    """q, k, v, [log_gate, beta, cu_seqlens, initial_state] -> o, state. Options: delta, scale, l2norm."""


class SparseMla(ArrayOp, name="tg.sparse_mla"):
    """q, kv, indices, [attn_sink, topk_length] -> out, max_logits, lse. Options: sm_scale, d_v."""


class Linear(ArrayOp, name="tg.linear"):
    """x [T, K], w [N, K] -> y = x @ w.T."""


class Elementwise(ArrayOp, name="tg.elementwise"):
    """a, b of one shape -> y. Options: kind, which is "add" or "multiply"."""


class Reshape(ArrayOp, name="tg.reshape"):
    """source -> the same memory under another shape. It stays in the IR until the host program."""
