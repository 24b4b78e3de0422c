"""Sparse multi-head latent attention."""

from typing import Any

import numpy as np

from tilegate.reference.arrays import as_array, sigmoid, softmax

__all__ = ["sparse_mla"]


def sparse_mla(
    q: Any,
    kv: Any,
    indices: Any,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Any = None,
    topk_length: Any = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Softmax attention of each token over the valid rows in its list: out, max_logits and lse.

    A token with no valid row gives 0, -inf and +inf. The sink changes `out` alone.
    """
    q, indices = as_array(q), as_array(indices, np.int64)[:, 0]
    tokens, heads, _ = q.shape
    lengths = np.full(tokens, indices.shape[1]) if topk_length is None else as_array(topk_length, np.int64)
    sink = np.full(heads, -np.inf) if attn_sink is None else as_array(attn_sink)

    out = np.zeros((tokens, heads, d_v))
    max_logits, lse = np.full((tokens, heads), -np.inf), np.full((tokens, heads), np.inf)
    for t in range(tokens):
        listed = indices[t, : max(lengths[t], 0)]
        valid = listed[(listed >= 0) & (listed < len(kv))]
        if len(valid) == 0:
            continue
        rows = as_array(kv[valid])[:, 0]
        logits = sm_scale * q[t] @ rows.T
        max_logits[t] = logits.max(axis=-1)
        lse[t] = max_logits[t] + np.log(np.exp(logits - max_logits[t, :, None]).sum(axis=-1))
        out[t] = sigmoid(lse[t] - sink)[:, None] * (softmax(logits) @ rows[:, :d_v])
    return out, max_logits, lse
