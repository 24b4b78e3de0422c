"""Linear attention, one token at a time."""

from itertools import pairwise
from typing import Any

import numpy as np

from tilegate.reference.arrays import as_array

__all__ = ["linear_attention"]


def linear_attention(
    q: Any,
    k: Any,
    v: Any,
    log_gate: Any = None,
    beta: Any = None,
    delta: bool = False,
    cu_seqlens: Any = None,
    initial_state: Any = None,
    scale: float | None = None,
    l2norm: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """The recurrence, one token at a time: decay the state, write to it, read from it.

    Tokens outside every sequence of `cu_seqlens` give zeros.
    """
    q, k, v = as_array(q), as_array(k), as_array(v)
    tokens, heads, dk, dv = len(q), max(q.shape[1], v.shape[1]), q.shape[2], v.shape[2]
    if l2norm:
        q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k, v = (np.repeat(x, heads // x.shape[1], axis=1) for x in (q, k, v))
    decay = np.atleast_3d(np.ones((tokens, heads)) if log_gate is None else np.exp(as_array(log_gate)))
    strength = np.ones((tokens, heads)) if beta is None else as_array(beta)
    bounds = [0, tokens] if cu_seqlens is None else as_array(cu_seqlens, np.int64).tolist()

    states = np.zeros((len(bounds) - 1, heads, dk, dv))
    if initial_state is not None:
        states[:] = as_array(initial_state)
    o = np.zeros((tokens, heads, dv))
    for state, (start, stop) in zip(states, pairwise(bounds), strict=True):
        for t in range(start, stop):
            state *= decay[t, :, :, None]
            remembered = (k[t, :, None, :] @ state)[:, 0] if delta else 0
            update = strength[t, :, None] * (v[t] - remembered)
            state += k[t, :, :, None] * update[:, None, :]
            o[t] = (q[t, :, None, :] @ state)[:, 0]
    return (dk**-0.5 if scale is None else scale) * o, states
