"""Causal attention over a paged cache."""

from itertools import pairwise
from typing import Any

import numpy as np

from tilegate.reference.arrays import as_array
from tilegate.reference.dense_attention import attention


def paged_attention(
    q: Any,
    k: Any,
    v: Any,
    k_cache: Any,
    v_cache: Any,
    block_table: Any,
    cu_seqlens: Any,
    seq_lens: Any,
    *,
    window: int | None = None,
    chunked: bool = False,
    value_width: int | None = None,
    cos: Any = None,
    sin: Any = None,
    q_norm: Any = None,
    k_norm: Any = None,
    norm_eps: float = 1e-6,
    **softmax: Any,
) -> tuple[np.ndarray, ...]:
    """The result, and copies of the caches with the new tokens in them."""
    q, tokens = as_array(q), [as_array(x) for x in (k, v) if x is not None]
    if q_norm is not None:
        q, tokens[0] = (
            x * as_array(weights) / np.sqrt(np.mean(x * x, axis=2, keepdims=True) + norm_eps)
            for x, weights in ((q, q_norm), (tokens[0], k_norm))
        )
    if cos is not None:
        first = q.shape[2] - cos.shape[1] if value_width else 0
        q, tokens[0] = (_rotated(x, as_array(cos), as_array(sin), first) for x in (q, tokens[0]))
    caches = [as_array(cache).copy() for cache in (k_cache, v_cache) if cache is not None]
    block_table, seq_lens = as_array(block_table, np.int64), as_array(seq_lens, np.int64)
    out = np.zeros((*q.shape[:2], value_width or caches[-1].shape[3]))
    bounds = pairwise(as_array(cu_seqlens, np.int64))
    for pages, length, (start, stop) in zip(block_table, seq_lens, bounds, strict=True):
        if start == stop:
            continue
        old = length - (stop - start)
        first = 0 if not window else old - old % window if chunked else max(old + 1 - window, 0)
        entries, rows = np.divmod(np.arange(first, length), caches[0].shape[1])
        for cache, new in zip(caches, tokens, strict=True):
            cache[pages[entries[old - first :]], rows[old - first :]] = new[start:stop]
        keys, values = (cache[None, pages[entries], rows] for cache in (caches[0], caches[-1]))
        values = values[..., :value_width]
        out[start:stop] = attention(
            q[None, start:stop], keys, values, causal=True, window=window, chunked=chunked, **softmax
        )
    return out, *caches


def _rotated(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, first: int) -> np.ndarray:
    before, part, after = np.split(x, [first, first + cos.shape[1]], axis=2)
    low, high = np.split(part, 2, axis=2)
    part = part * cos[:, None] + np.concatenate([-high, low], axis=2) * sin[:, None]
    return np.concatenate([before, part, after], axis=2)
