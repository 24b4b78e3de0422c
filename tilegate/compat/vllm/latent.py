"""What a layer of sparse MLA does between its projections, on vLLM's paged caches."""

from functools import partial

import numpy as np

from tilegate.compat.vllm.compiled import compiled
from tilegate.dialect.graph import builders
from tilegate.frontend.dispatch import Array
from tilegate.frontend.operators.sparse_mla import paged_indexer, sparse_mla_decode, write_mla_cache

LARGEST_E4M3, LEAST_AMAX = 448.0, 1e-4
_PER_TOKEN = dict.fromkeys(("q", "positions", "slots", "owners", "lengths", "chosen"), "T")


@compiled(strided=("keys", "scales"), projected="T", keys="S", scales="S", block_table="N P", **_PER_TOKEN)
def choose_positions(
    chosen: Array,
    q: Array,
    projected: Array,
    positions: Array,
    keys: Array,
    scales: Array,
    slots: Array,
    block_table: Array,
    owners: Array,
    lengths: Array,
    cos_sin: Array,
    norm_weight: Array,
    norm_bias: Array,
    *,
    eps: float,
    is_interleaved: bool,
) -> tuple[Array, ...]:
    """Caches the indexer's keys, and fills `chosen`. `projected` has the key, then the heads' weights.

    The model's positive factor on all scores changes no choice, and is left out.
    """
    width, angles = keys.shape[2], _take(cos_sin, positions)
    k = projected[:, :width].astype("f32")
    k = (k - k.mean(-1, keepdims=True)) / np.sqrt(k.var(-1, keepdims=True) + eps) * norm_weight + norm_bias
    k, k_scales = _quantized(_rotated(k[:, None], angles, is_interleaved)[:, 0])
    q, q_scales = _quantized(_rotated(q, angles, is_interleaved))
    keys, scales = (
        pool.build(builders.write_rows, pool, slots, new) for pool, new in ((keys, k), (scales, k_scales))
    )
    weights = projected[:, width:] * q_scales
    chosen[...] = paged_indexer(
        q, keys, weights, chosen.shape[1], block_table, owners, lengths, key_scales=scales
    )
    return chosen, keys, scales


@compiled(strided=("cache",), query="T", projected="T", cache="S", **_PER_TOKEN)
def cache_and_query(
    query: Array,
    q: Array,
    projected: Array,
    positions: Array,
    cache: Array,
    slots: Array,
    cos_sin: Array,
    norm_weight: Array,
    *,
    eps: float,
) -> tuple[Array, ...]:
    """Caches the rows that end `projected`, and ends each head of `query` with that of q, rotated."""
    rank, rotary, angles = norm_weight.shape[0], cos_sin.shape[1], _take(cos_sin, positions)
    latent = projected[:, -rank - rotary : -rotary].astype("f32")
    latent = latent / np.sqrt((latent * latent).mean(-1, keepdims=True) + eps) * norm_weight
    rows = np.concatenate([latent, _rotated(projected[:, None, -rotary:], angles, True)[:, 0]], 1)
    query[:, :, rank:] = _rotated(q[:, :, -rotary:], angles, True)
    return query, write_mla_cache(cache, rows.astype(q.dtype), slots)


@compiled(strided=("cache",), cache="S", block_table="N P", **_PER_TOKEN)
def attend(
    q: Array,
    cache: Array,
    chosen: Array,
    block_table: Array,
    owners: Array,
    lengths: Array,
    *,
    scale: float,
    rank: int,
) -> Array:
    """`chosen` has positions within each token's own sequence, and then -1."""
    page_size = cache.shape[1]
    pages = _take(block_table.reshape(-1), owners[:, None] * block_table.shape[1] + chosen // page_size)
    rows = np.where(chosen >= 0, pages * page_size + chosen % page_size, -1)
    out, _ = sparse_mla_decode(q[:, None], cache, rows[:, None], scale, rank, topk_length=lengths)
    return out.reshape(q.shape[0], q.shape[1], rank)


def _take(table: Array, rows: Array) -> Array:
    """Clamped, since the check of `table[rows]` would have the host wait."""
    return table.build(lambda source, indices: builders.take(source, 0, indices), table, rows)


def _rotated(x: Array, angles: Array, is_interleaved: bool) -> Array:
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


def _quantized(x: Array) -> tuple[Array, Array]:
    """In e4m3, with a power of two as the scale of each row."""
    scales = np.exp2(np.ceil(np.log2(np.maximum(abs(x).max(-1), LEAST_AMAX) / LARGEST_E4M3)))
    return x.build(partial(builders.elementwise, "to_e4m3"), x / scales[..., None]), scales
