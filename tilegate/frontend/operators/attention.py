"""Softmax attention, over whole arrays of keys and over a paged cache."""

from tilegate.frontend.dispatch import Array, as_flag, as_integer, as_real, call
from tilegate.runtime.arrays import mask_as_bytes


def attention(
    q: Array,
    k: Array,
    v: Array,
    key_mask: Array | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    chunked: bool = False,
) -> Array:
    """Softmax attention of q [B, Tq, Hq, d] over k [B, Tk, Hkv, d] and v [B, Tk, Hkv, dv].

    Keys at which key_mask [B, Tk] is 0 are padding. If `causal`, the last query stands at the last
    key, and each sees the keys up to its own, or the last `window` of those. If `chunked`, the keys are
    cut into windows, and it sees only into its own. sinks [Hq] take a share of each head's attention,
    and `softcap` bounds the logits. A query that sees no key gives zeros.
    """
    return call(
        "Attention",
        {"q": q, "k": k, "v": v},
        {"key_mask": mask_as_bytes(key_mask), "sinks": sinks},
        {"q": "B Tq", "k": "B Tk", "v": "B Tk", "key_mask": "B Tk"},
        scale=as_real(scale),
        causal=as_flag(causal),
        window=as_integer(window),
        chunked=as_flag(chunked) or None,
        softcap=as_real(softcap),
    )


def paged_attention(
    q: Array,
    k: Array,
    v: Array | None,
    k_cache: Array,
    v_cache: Array | None,
    block_table: Array,
    cu_seqlens: Array,
    seq_lens: Array,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    chunked: bool = False,
    value_width: int | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    norm_eps: float = 1e-6,
) -> tuple[Array, ...]:
    """Appends new tokens to paged caches, and attends causally: out [T, Hq, dv], k_cache and v_cache.

    q [T, Hq, d], k [T, Hkv, d] and v [T, Hkv, dv] hold the new tokens of N sequences, which start at
    cu_seqlens [N + 1]. Any other token is padding, and gives zeros. Sequence i is seq_lens[i] long with
    its new tokens, and lies in the pages block_table[i] of k_cache [P, page, Hkv, d] and v_cache, which
    are updated in place.

    With `value_width`, v and v_cache are None, the values are the keys' first so many columns, and only
    out and k_cache are returned. cos and sin [T, r] apply RoPE to the first r columns of q and k, as
    Transformers does, or with `value_width` to the last. q_norm and k_norm [d] are the weights of an RMS
    norm of each head before that. The other options are those of `attention`.
    """
    tables = {"block_table": block_table, "cu_seqlens": cu_seqlens, "seq_lens": seq_lens}
    dynamic = dict.fromkeys(("q", "k", "v", "cos", "sin"), "T") | {"k_cache": "P", "v_cache": "P"}
    return call(
        "PagedAttention",
        {"q": q, "k": k, "k_cache": k_cache, **tables},
        {
            "v": v,
            "v_cache": v_cache,
            "sinks": sinks,
            "cos": cos,
            "sin": sin,
            "q_norm": q_norm,
            "k_norm": k_norm,
        },
        dynamic | {"block_table": "N M", "cu_seqlens": "N+1", "seq_lens": "N"},
        scale=as_real(scale),
        window=as_integer(window),
        chunked=as_flag(chunked) or None,
        softcap=as_real(softcap),
        norm_eps=None if q_norm is None else as_real(norm_eps),
        value_width=as_integer(value_width),
    )
