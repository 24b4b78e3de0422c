"""Sparse multi-head latent attention."""

from tilegate.operators.calls import Array, as_integer, as_real, call

__all__ = ["sparse_mla"]


def sparse_mla(
    q: Array,
    kv: Array,
    indices: Array,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Attention over chosen rows of a latent cache: out [s_q, h_q, d_v], max_logits and lse.

    q is [s_q, h_q, d_qk], kv [s_kv, 1, d_qk] and indices [s_q, 1, topk]. A row of kv is a key,
    and its first `d_v` entries are the value. Indices out of range, or past a token's
    topk_length [s_q], are skipped. attn_sink [h_q] takes a share of each head's attention.
    """
    return call(
        "SparseMla",
        {"q": q, "kv": kv, "indices": indices},
        {"attn_sink": attn_sink, "topk_length": topk_length},
        {"q": "s_q", "kv": "s_kv", "indices": "s_q", "topk_length": "s_q"},
        sm_scale=as_real(sm_scale),
        d_v=as_integer(d_v),
    )
