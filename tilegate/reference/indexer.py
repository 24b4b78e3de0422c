"""The lightning indexer, which chooses the rows of sparse attention."""

from typing import Any

import numpy as np

from tilegate.reference.arrays import as_array


def top_k_indices(scores: Any, k: int, lengths: Any = None, *, starts: Any = None) -> np.ndarray:
    """The positions of each row's `k` best scores within its range, ascending, and then -1."""
    scores = as_array(scores)
    scores = np.where(np.isnan(scores), -np.inf, scores)
    chosen = np.full((len(scores), k), -1, np.int32)
    for row, counts in enumerate(_in_range(scores.shape, lengths, starts)):
        positions = np.flatnonzero(counts)
        best = positions[np.argsort(-scores[row, positions], kind="stable")[:k]]
        chosen[row, : len(best)] = np.sort(best)
    return chosen


def lightning_scores(
    q: Any,
    keys: Any,
    weights: Any,
    lengths: Any = None,
    *,
    starts: Any = None,
    key_scales: Any = None,
    key_rows: Any = None,
) -> np.ndarray:
    """Each head's rectified dot product with each key, weighted and summed; -inf out of range."""
    if key_rows is not None:
        keys = _gathered(keys, key_rows)[0]
    scores = np.einsum("th,ths->ts", as_array(weights), np.maximum(as_array(q) @ as_array(keys).T, 0))
    scaled = scores if key_scales is None else scores * as_array(key_scales)
    return np.where(_in_range(scores.shape, lengths, starts), scaled, -np.inf)


def lightning_indexer(
    q: Any,
    keys: Any,
    weights: Any,
    k: int,
    lengths: Any = None,
    *,
    starts: Any = None,
    key_scales: Any = None,
    key_rows: Any = None,
) -> np.ndarray:
    scores = lightning_scores(q, keys, weights, key_scales=key_scales, key_rows=key_rows)
    return top_k_indices(scores, k, lengths, starts=starts)[:, None]


def block_maxima(q: Any, keys: Any, key_rows: Any, owners: Any, lengths: Any, block: int) -> np.ndarray:
    q, (keys, is_key) = as_array(q), _gathered(keys, key_rows)
    blocks = -(-keys.shape[1] // block)
    scores = np.full((*q.shape[:2], blocks * block), -np.inf)
    for token, (owner, length) in enumerate(zip(as_array(owners, np.int64), as_array(lengths), strict=True)):
        if 0 <= owner < len(keys):
            seen = np.flatnonzero(is_key[owner] & (np.arange(keys.shape[1]) < length))
            scores[token][:, seen] = q[token] @ keys[owner, seen].T
    return scores.reshape(*q.shape[:2], blocks, block).max(axis=3)


def _gathered(keys: Any, rows: Any) -> tuple[np.ndarray, np.ndarray]:
    """With zeros for a row that is out of range, and which are not."""
    keys, rows = as_array(keys), as_array(rows, np.int64)
    is_key = (rows >= 0) & (rows < len(keys))
    return np.pad(keys, [(0, 1), (0, 0)])[np.where(is_key, rows, -1)], is_key


def paged_indexer(
    q: Any,
    keys: Any,
    weights: Any,
    k: int,
    block_table: Any,
    owners: Any,
    lengths: Any,
    *,
    key_scales: Any = None,
) -> np.ndarray:
    q, keys, weights, lengths = map(as_array, (q, keys, weights, lengths))
    scales = np.ones(keys.shape[:2]) if key_scales is None else as_array(key_scales)
    chosen = np.empty((len(q), k), np.int32)
    for token, pages in enumerate(as_array(block_table, np.int64)[as_array(owners, np.int64)]):
        pages, own = pages.clip(0, len(keys) - 1), slice(token, token + 1)
        in_order = keys[pages].reshape(-1, keys.shape[2])
        scores = lightning_scores(q[own], in_order, weights[own], key_scales=scales[pages].ravel())
        chosen[own] = top_k_indices(scores, k, lengths[own])
    return chosen


def _in_range(shape: tuple[int, ...], lengths: Any, starts: Any) -> np.ndarray:
    positions = np.broadcast_to(np.arange(shape[1]), shape)
    first = 0 if starts is None else as_array(starts, np.int64)[:, None]
    stop = shape[1] if lengths is None else as_array(lengths, np.int64)[:, None]
    return (positions >= first) & (positions < stop)
