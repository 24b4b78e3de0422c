"""The short causal convolution."""

from itertools import pairwise
from typing import Any

import numpy as np

from tilegate.reference.arrays import as_array, sigmoid


def causal_conv(
    x: Any, weight: Any, bias: Any, cu_seqlens: Any, pool: Any, slots: Any, activation: str | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The result, and a copy of the pool with the new tails in it."""
    x, weight, pool = as_array(x), as_array(weight), as_array(pool).copy()
    y, bounds = np.zeros_like(x), pairwise(as_array(cu_seqlens, np.int64))
    for slot, (start, stop) in zip(as_array(slots, np.int64), bounds, strict=True):
        tail = pool[slot] if 0 <= slot < len(pool) else np.zeros(pool.shape[1:])
        history = np.concatenate([tail, x[start:stop]])
        terms = [history[tap : tap + stop - start] * taps for tap, taps in enumerate(weight.T)]
        total = np.sum(terms, axis=0) + (0 if bias is None else as_array(bias))
        y[start:stop] = total * sigmoid(total) if activation == "silu" else total
        tail[:] = history[stop - start :]
    return y, pool
