"""What a layer of sparse MLA does between its projections, on vLLM's paged caches.

`projected` ends with a token's row of the latent cache. `index_projected` has the indexer's key, and then its
heads' weights. A layer without an indexer has None for all that is the indexer's.
"""

from functools import partial

import numpy as np

from tilegate.compat.vllm.compiled import compiled
from tilegate.dialect.graph import builders
from tilegate.frontend.dispatch import Array
from tilegate.frontend.operators.sparse_mla import paged_indexer, sparse_mla_decode, write_mla_cache

PAGE_SIZE = 64
LARGEST_E4M3, LEAST_AMAX = 448.0, 1e-4
KEY_NORM_EPS = 1e-6
_POOLS = ("cache", "keys", "scales")
_PER_TOKEN = "positions slots owners lengths chosen rows query q projected index_q index_projected rotary"
_SIZES = dict.fromkeys(_PER_TOKEN.split(), "T") | dict.fromkeys(_POOLS, "S") | {"block_table": "N P"}


@compiled(cu_seqlens="N+1", seq_lens="N", **_SIZES)
def locate(owners: Array, lengths: Array, cu_seqlens: Array, seq_lens: Array) -> tuple[Array, ...]:
    """Fills in each token's request, and how many positions it sees."""
    ends, tokens = cu_seqlens[1:], owners.build(lambda _: builders.iota(owners.shape[0]), owners)
    earlier = (ends <= tokens[:, None]).astype("i32").sum(1)
    owners[...] = np.minimum(earlier, ends.shape[0] - 1)
    lengths[...] = np.where(earlier < ends.shape[0], _take(seq_lens - ends, earlier) + tokens + 1, 0)
    return owners, lengths


@compiled(strided=_POOLS, **_SIZES)
def write_caches(
    cache: Array,
    keys: Array | None,
    scales: Array | None,
    slots: Array,
    positions: Array,
    cos_sin: Array,
    projected: Array,
    norm_weight: Array,
    index_projected: Array | None,
    key_weight: Array | None,
    key_bias: Array | None,
    *,
    eps: float,
    is_interleaved: bool,
) -> tuple[Array, ...]:
    """Returns the new rows of the latent cache, and the pools."""
    rank, rotary, angles = norm_weight.shape[0], cos_sin.shape[1], _take(cos_sin, positions)
    latent = projected[:, -rank - rotary : -rotary].astype("f32")
    latent = latent / np.sqrt((latent * latent).mean(-1, keepdims=True) + eps) * norm_weight
    rows = np.concatenate([latent, _rotated(projected[:, None, -rotary:], angles)[:, 0]], 1)
    rows, pools = rows.astype(projected.dtype), []
    if index_projected is not None and keys is not None:
        k = index_projected[:, None, : keys.shape[2]].astype("f32")
        k = (k - k.mean(-1, keepdims=True)) / np.sqrt(k.var(-1, keepdims=True) + KEY_NORM_EPS)
        k, k_scales = _rotated_in_e4m3(k * key_weight + key_bias, angles, is_interleaved)
        pools = [_with_rows(keys, slots, k[:, 0]), _with_rows(scales, slots, k_scales[:, 0])]
    return rows, write_mla_cache(cache, rows, slots), *pools


@compiled(strided=_POOLS, **_SIZES)
def choose(
    chosen: Array,
    block_table: Array,
    owners: Array,
    lengths: Array,
    keys: Array,
    scales: Array,
    positions: Array,
    cos_sin: Array,
    index_q: Array,
    index_projected: Array,
    *,
    is_interleaved: bool,
) -> tuple[Array, Array]:
    """Fills in the positions that the indexer has `chosen`, and returns their rows of the cache.

    The model's positive factor on its scores would change no choice.
    """
    index_q, q_scales = _rotated_in_e4m3(index_q, _take(cos_sin, positions), is_interleaved)
    weights, tables = index_projected[:, keys.shape[2] :] * q_scales, (block_table, owners, lengths)
    chosen[...] = best = paged_indexer(index_q, keys, weights, chosen.shape[1], *tables, key_scales=scales)
    return _rows_of(best, block_table, owners), chosen


def _rows_of(chosen: Array, block_table: Array, owners: Array) -> Array:
    pages = _take(block_table.reshape(-1), owners[:, None] * block_table.shape[1] + chosen // PAGE_SIZE)
    return np.where(chosen >= 0, pages * PAGE_SIZE + chosen % PAGE_SIZE, -1)


rows_of = compiled(**_SIZES)(_rows_of)


@compiled(**_SIZES)
def end_with_rotary(query: Array, q: Array, positions: Array, cos_sin: Array) -> Array:
    """Ends each head of `query` with that of q, rotated."""
    rotary = cos_sin.shape[1]
    query[:, :, query.shape[2] - rotary :] = _rotated(q[:, :, -rotary:], _take(cos_sin, positions))
    return query


@compiled(strided=_POOLS, **_SIZES)
def attend(query: Array, cache: Array, rows: Array, lengths: Array, *, scale: float, rank: int) -> Array:
    out, _ = sparse_mla_decode(query[:, None], cache, rows[:, None], scale, rank, topk_length=lengths)
    return out.reshape(*query.shape[:2], rank)


@compiled(**_SIZES)
def dense_queries(q: Array, positions: Array, cos_sin: Array) -> Array:
    rotary = cos_sin.shape[1]
    rotated = _rotated(q[:, :, -rotary:], _take(cos_sin, positions))
    return np.concatenate([q[:, :, :-rotary], rotated.astype(q.dtype)], 2)


@compiled(strided=("rotary",), **_SIZES)
def dense_keys(projected: Array, rotary: Array, *, width: int) -> Array:
    """The first columns of each head, and then those that all heads share."""
    shared = rotary.build(lambda x: builders.expand(x, (*projected.shape[:2], rotary.shape[2])), rotary)
    return np.concatenate([projected[:, :, :width], shared], 2)


def _take(table: Array, rows: Array) -> Array:
    """Clamped, since the check of `table[rows]` would have the host wait."""
    return table.build(lambda source, indices: builders.take(source, 0, indices), table, rows)


def _with_rows(pool: Array, slots: Array, rows: Array) -> Array:
    return pool.build(builders.write_rows, pool, slots, rows)


def _rotated(x: Array, angles: Array, is_interleaved: bool = True) -> Array:
    """RoPE, in f32, of the first channels of x [T, heads, d]. `angles` has the cosines and then the sines."""
    (tokens, heads, width), half = x.shape, angles.shape[1] // 2
    x, cos, sin = x.astype("f32"), angles[:, None, :half], angles[:, None, half:]
    if is_interleaved:
        a, b = x[:, :, 0 : 2 * half : 2], x[:, :, 1 : 2 * half : 2]
    else:
        a, b = x[:, :, :half], x[:, :, half : 2 * half]
    turned = [a * cos - b * sin, b * cos + a * sin]
    if is_interleaved:
        turned = [np.concatenate([part[..., None] for part in turned], 3).reshape(tokens, heads, 2 * half)]
    return np.concatenate([*turned, x[:, :, 2 * half :]] if width > 2 * half else turned, 2)


def _rotated_in_e4m3(x: Array, angles: Array, is_interleaved: bool) -> tuple[Array, Array]:
    """Each head's scale is a power of two. It leaves room for the rotation, so need not wait for it."""
    amax = 2 * np.maximum(abs(x).max(-1).astype("f32"), LEAST_AMAX)
    scales = np.exp2(np.ceil(np.log2(amax / LARGEST_E4M3)))
    scaled = _rotated(x, angles, is_interleaved) / scales[..., None]
    return x.build(partial(builders.elementwise, "to_e4m3"), scaled), scales
