"""Sparse multi-head latent attention, its paged caches, and the indexer that chooses its rows."""

from tilegate.frontend.dispatch import Array, as_integer, as_real, call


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


def sparse_mla_decode(
    q: Array,
    cache: Array,
    indices: Array,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
    *,
    extra_cache: Array | None = None,
    extra_indices: Array | None = None,
    extra_topk_length: Array | None = None,
) -> tuple[Array, Array]:
    """`sparse_mla` over a paged cache: out [b, s_q, h_q, d_v] and lse [b, h_q, s_q].

    q is [b, s_q, h_q, d_qk], indices [b, s_q, topk] and topk_length [b]. The cache is
    [pages, page_size, 1, d_qk] in the type of q, or FP8 rows of 656 or 584 bytes. An index is
    `page * page_size + offset`. The extra arguments add a second list to the same softmax.
    """
    (cache, page_size), (extra_cache, extra_page_size) = map(_with_padding, (cache, extra_cache))
    extra = {
        "extra_cache": extra_cache,
        "extra_indices": extra_indices,
        "extra_topk_length": extra_topk_length,
    }
    per_request = ("q", "indices", "topk_length", "extra_indices", "extra_topk_length")
    return call(
        "SparseMlaDecode",
        {"q": q, "cache": cache, "indices": indices},
        {"attn_sink": attn_sink, "topk_length": topk_length} | extra,
        dict.fromkeys(per_request, "b") | {"cache": "pages", "extra_cache": "extra_pages"},
        page_size=page_size,
        extra_page_size=extra_page_size,
        sm_scale=as_real(sm_scale),
        d_v=as_integer(d_v),
    )


def write_mla_cache(cache: Array, rows: Array, slots: Array) -> Array:
    """Writes rows [T, d_qk] into a cache of `sparse_mla_decode`, in place, and returns the cache.

    Rows are quantised if the cache is FP8. slots [T] are distinct indices into it; one that is
    out of range, such as -1, skips its row.
    """
    pages, page_size = _with_padding(cache)
    inputs, dynamic = (
        {"cache": pages, "rows": rows, "slots": slots},
        {"cache": "pages", "rows": "T", "slots": "T"},
    )
    written = call("WriteMlaCache", inputs, {}, dynamic, page_size=page_size)
    return written if pages is cache else cache


def _with_padding(cache: Array) -> tuple[Array, int | None]:
    """A torch cache of padded pages as a dense matrix, and its page size.

    FlashMLA pads each page of 584-byte rows to a multiple of 576 bytes. With that padding a page is
    read in the widest units, whatever its size. Any other cache stays as it is.
    """
    if not hasattr(cache, "as_strided") or cache.shape[2:] != (1, 584) or cache.itemsize != 1:
        return cache, None
    pages, page_size, stride = len(cache), cache.shape[1], cache.stride(0)
    is_padded = 0 < stride - page_size * 584 < 576 and stride % 8 == 0 and cache[:1].is_contiguous()
    if is_padded and cache.storage_offset() + pages * stride <= cache.untyped_storage().nbytes():
        return cache.as_strided((pages, stride), (stride, 1)), page_size
    return cache, None


def top_k_indices(
    scores: Array, k: int, lengths: Array | None = None, *, starts: Array | None = None
) -> Array:
    """Where each row of scores [T, S] has its `k` largest: int32 [T, k], ascending, filled up with -1.

    Only positions from starts [T] up to lengths [T] count. Ties go to the lower position, and
    NaN ranks as -inf.
    """
    ranges = {"lengths": lengths, "starts": starts}
    dynamic = {"scores": "T S", "lengths": "T", "starts": "T"}
    return call("TopKIndices", {"scores": scores}, ranges, dynamic, k=as_integer(k))


def lightning_scores(
    q: Array,
    keys: Array,
    weights: Array,
    lengths: Array | None = None,
    *,
    starts: Array | None = None,
    key_scales: Array | None = None,
    key_rows: Array | None = None,
) -> Array:
    """f32 [T, S]: `key_scales[s] * sum(weights[t, h] * max(0, q[t, h] @ keys[s]) for h)`.

    q is [T, heads, d] and keys [S, d], both e4m3 or both one wider type. Positions outside
    starts [T] to lengths [T] score -inf. With key_rows [S], position s has the key `keys[key_rows[s]]`.
    """
    optional = {"key_scales": key_scales, "key_rows": key_rows, "lengths": lengths, "starts": starts}
    return call(
        "LightningScores", {"q": q, "keys": keys, "weights": weights}, optional, _indexer_sizes(key_rows)
    )


def paged_indexer(
    q: Array,
    keys: Array,
    weights: Array,
    k: int,
    block_table: Array,
    owners: Array,
    lengths: Array,
    *,
    key_scales: Array | None = None,
) -> Array:
    """`lightning_indexer` on keys [pages, page_size, d]: int32 [T, k] positions in each token's sequence.

    Token t chooses among the first lengths[t] keys on the pages block_table[owners[t]].
    """
    required = {"q": q, "keys": keys, "weights": weights}
    required |= {"block_table": block_table, "owners": owners, "lengths": lengths}
    dynamic = dict.fromkeys(required, "T") | {"keys": "pages", "key_scales": "pages", "block_table": "N P"}
    return call("PagedIndexer", required, {"key_scales": key_scales}, dynamic, k=as_integer(k))


def lightning_indexer(
    q: Array,
    keys: Array,
    weights: Array,
    k: int,
    lengths: Array | None = None,
    *,
    starts: Array | None = None,
    key_scales: Array | None = None,
    key_rows: Array | None = None,
) -> Array:
    """`top_k_indices` of `lightning_scores`, as the indices [T, 1, k] that `sparse_mla` takes.

    The memory for scores is bounded, however many tokens there are.
    """
    optional = {"key_scales": key_scales, "key_rows": key_rows, "lengths": lengths, "starts": starts}
    required = {"q": q, "keys": keys, "weights": weights}
    return call("LightningIndexer", required, optional, _indexer_sizes(key_rows), k=as_integer(k))


def _indexer_sizes(key_rows: Array | None) -> dict[str, str]:
    of_keys = {"keys": "S" if key_rows is None else "R", "key_scales": "S", "key_rows": "S"}
    return dict.fromkeys(("q", "weights", "lengths", "starts"), "T") | of_keys


def block_maxima(q: Array, keys: Array, key_rows: Array, owners: Array, lengths: Array, block: int) -> Array:
    """f32 [T, heads, ceil(S / block)]: each head's largest product with the keys of each block, or -inf.

    q is [T, heads, d] and keys [R, d]. key_rows [N, S] lists the rows of each sequence's keys, and one that
    is out of range is skipped. Token t sees the first lengths[t] of those of sequence owners[t].
    """
    inputs = {"q": q, "keys": keys, "key_rows": key_rows, "owners": owners, "lengths": lengths}
    dynamic = dict.fromkeys(inputs, "T") | {"keys": "R", "key_rows": "N S"}
    return call("BlockMaxima", inputs, {}, dynamic, block=as_integer(block))
