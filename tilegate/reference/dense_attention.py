"""Dense softmax attention."""

from typing import Any

import numpy as np

from tilegate.reference.arrays import as_array, softmax


def attention(
    q: Any,
    k: Any,
    v: Any,
    key_mask: Any = None,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Any = None,
    softcap: float | None = None,
    chunked: bool = False,
) -> np.ndarray:
    """Each query's average of the values that it sees. A sink is one more logit, whose value is 0."""
    q, k, v = as_array(q), as_array(k), as_array(v)
    (sequences, tokens, heads, width), (_, keys, kv_heads, _) = q.shape, k.shape
    scale = width**-0.5 if scale is None else scale
    sinks = np.full(heads, -np.inf) if sinks is None else as_array(sinks)
    is_kept = np.ones((sequences, keys), bool) if key_mask is None else as_array(key_mask) != 0
    positions = np.arange(keys - tokens, keys)[:, None]
    distance, reach = (
        positions - np.arange(keys),
        positions % window + 1 if window and chunked else window or keys,
    )
    is_in_reach = (distance >= 0) & (distance < reach) if causal else np.ones_like(distance, bool)

    out = np.zeros((sequences, tokens, heads, v.shape[3]))
    for b, h in np.ndindex(sequences, heads):
        is_visible, kv_head = is_in_reach & is_kept[b], h // (heads // kv_heads)
        sees_any = is_visible.any(axis=1)
        logits = scale * q[b, :, h] @ k[b, :, kv_head].T
        logits = softcap * np.tanh(logits / softcap) if softcap else logits
        logits = np.where(is_visible, logits, -np.inf)[sees_any]
        probs = softmax(np.append(logits, np.full((len(logits), 1), sinks[h]), axis=1))
        values = v[b, :, kv_head]
        is_finite = np.isfinite(values).all(axis=1)
        total = probs[:, :-1] @ np.where(is_finite[:, None], values, 0)
        for key in np.flatnonzero(~is_finite):
            sees = is_visible[sees_any, key]
            total[sees] += probs[sees, key, None] * values[key]
        out[b, sees_any, h] = total
    return out
