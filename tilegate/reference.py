"""The operators in plain float64 NumPy, written from their definitions.

They take the arguments of their `tilegate` namesakes, as NumPy arrays or torch tensors, and return
float64 NumPy arrays. Nothing is rounded on the way, and no code is shared with the compiler.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

__all__ = ["gated_gemm", "linear_attention", "moe", "route", "sparse_mla"]


def _array(value: Any, dtype: type = np.float64) -> np.ndarray:
    if hasattr(value, "detach"):  # NumPy can read neither torch's bf16 nor a GPU's memory
        value = value.detach().cpu().double().numpy()
    return np.asarray(value, dtype)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    """The tanh form, which is what "gelu" and "geglu" mean here."""
    return (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _best(scores: np.ndarray, count: int) -> np.ndarray:
    """Positions of the largest scores, best first. Ties go to the lower position and NaN comes last."""
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def _within_best_groups(scores: np.ndarray, groups: int, top_groups: int) -> np.ndarray:
    tokens, experts = scores.shape
    grouped = scores.reshape(tokens, groups, experts // groups)
    group_scores = np.take_along_axis(grouped, _best(grouped, 2), axis=-1).sum(axis=-1)
    is_kept = np.zeros((tokens, groups), bool)
    np.put_along_axis(is_kept, _best(group_scores, top_groups), True, axis=-1)
    return np.where(is_kept[..., None], grouped, -np.inf).reshape(tokens, experts)


def route(
    logits: Any,
    top_k: int,
    method: str = "renormalize",
    bias: Any = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[np.ndarray, np.ndarray]:
    """Each token's `top_k` experts, best first, and their weights times `scale`.

    `bias`, `groups` and `top_groups` belong to "deepseek_v3", where they steer the choice alone.
    """
    logits = scores = _array(logits)
    method = method.lower()
    if method == "deepseek_v3":
        scores = _sigmoid(logits) + (0 if bias is None else _array(bias))
        scores = _within_best_groups(scores, groups, top_groups)
    ids = _best(scores, top_k)
    chosen = np.take_along_axis(logits, ids, axis=-1)
    match method:
        case "softmax":
            weights = np.take_along_axis(_softmax(logits), ids, axis=-1)
        case "renormalize":
            weights = _softmax(chosen)
        case "deepseek_v3":
            weights = _sigmoid(chosen) / (_sigmoid(chosen).sum(axis=-1, keepdims=True) + 1e-20)
        case "llama4":
            weights = _sigmoid(chosen)
        case _:
            raise ValueError(f"method: {method!r} is not one of softmax, renormalize, deepseek_v3, llama4")
    return ids.astype(np.int32), scale * weights


_GATES = {"swiglu": _sigmoid, "geglu": _normal_cdf}
_ELEMENT_WISE: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    "gelu": lambda x: x * _normal_cdf(x),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "silu": lambda x: x * _sigmoid(x),
    None: lambda x: x,
}


def _of_expert(values: Any, expert: int, default: float) -> np.ndarray:
    """A setting that is absent, one number for all experts, or indexed by expert."""
    values = _array(default if values is None else values)
    return values[expert] if values.ndim else values


def _activate(
    sums: np.ndarray, activation: str | None, expert: int, alpha: Any, beta: Any, limit: Any
) -> np.ndarray:
    activation = activation and activation.lower()
    if activation in _ELEMENT_WISE:
        return _ELEMENT_WISE[activation](sums)
    if activation not in _GATES:
        raise ValueError(f"activation: {activation!r} is not one of {[*_GATES, *_ELEMENT_WISE]}")
    bound = _of_expert(limit, expert, np.inf)
    gate, linear = np.split(sums, 2, axis=-1)
    gate, linear = np.minimum(gate, bound), np.clip(linear, -bound, bound)
    opening = _GATES[activation](_of_expert(alpha, expert, 1) * gate)
    return (linear + _of_expert(beta, expert, 0)) * gate * opening


def gated_gemm(
    x: Any,
    w: Any,
    group_sizes: Any,
    activation: str | None = "swiglu",
    route_map: Any = None,
    bias: Any = None,
    *,
    alpha: Any = None,
    beta: Any = None,
    limit: Any = None,
) -> np.ndarray:
    """`activation(rows @ w[e].T + bias[e])` for each group e of rows. Rows past the last group are zero."""
    x = _array(x)
    sources = np.arange(len(x)) if route_map is None else _array(route_map, np.int64)
    width = w.shape[1] // 2 if activation and activation.lower() in _GATES else w.shape[1]
    h = np.zeros((len(sources), width))
    for expert, (start, stop) in enumerate(pairwise([0, *np.cumsum(_array(group_sizes, np.int64))])):
        if stop > start:
            sums = x[sources[start:stop]] @ _array(w[expert]).T + _of_expert(bias, expert, 0)
            h[start:stop] = _activate(sums, activation, expert, alpha, beta, limit)
    return h


def moe(
    x: Any,
    w_gate_up: Any,
    w_down: Any,
    ids: Any,
    weights: Any,
    activation: str | None = "swiglu",
    alpha: Any = None,
    beta: Any = None,
    limit: Any = None,
    gate_up_bias: Any = None,
    down_bias: Any = None,
    expert_offset: int = 0,
    weights_on_input: bool = False,
    activation_format: str | None = None,
) -> np.ndarray:
    """The weighted sum of each token's experts. Ids that name no expert of `w_gate_up` add nothing.

    With an element-wise activation, `w_gate_up` is [E, I, H].
    """
    if activation_format is not None:
        raise ValueError(f"activation_format: the reference does not quantise to {activation_format!r}")
    x, weights, local_ids = _array(x), _array(weights), _array(ids, np.int64) - expert_offset
    y = np.zeros((len(x), w_down.shape[1]))
    for expert in range(len(w_down)):
        tokens, choices = np.nonzero(local_ids == expert)
        if len(tokens) == 0:
            continue
        share = weights[tokens, choices, None]
        before, after = (share, 1) if weights_on_input else (1, share)
        sums = (before * x[tokens]) @ _array(w_gate_up[expert]).T + _of_expert(gate_up_bias, expert, 0)
        hidden = _activate(sums, activation, expert, alpha, beta, limit)
        np.add.at(y, tokens, after * (hidden @ _array(w_down[expert]).T + _of_expert(down_bias, expert, 0)))
    return y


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
    q, k, v = _array(q), _array(k), _array(v)
    tokens, heads, dk, dv = len(q), max(q.shape[1], v.shape[1]), q.shape[2], v.shape[2]
    if l2norm:
        q, k = (x / np.sqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k, v = (np.repeat(x, heads // x.shape[1], axis=1) for x in (q, k, v))
    decay = np.atleast_3d(np.ones((tokens, heads)) if log_gate is None else np.exp(_array(log_gate)))
    strength = np.ones((tokens, heads)) if beta is None else _array(beta)
    bounds = [0, tokens] if cu_seqlens is None else _array(cu_seqlens, np.int64).tolist()

    states = np.zeros((len(bounds) - 1, heads, dk, dv))
    if initial_state is not None:
        states[:] = _array(initial_state)
    o = np.zeros((tokens, heads, dv))
    for state, (start, stop) in zip(states, pairwise(bounds), strict=True):
        for t in range(start, stop):
            state *= decay[t, :, :, None]
            remembered = (k[t, :, None, :] @ state)[:, 0] if delta else 0
            update = strength[t, :, None] * (v[t] - remembered)
            state += k[t, :, :, None] * update[:, None, :]
            o[t] = (q[t, :, None, :] @ state)[:, 0]
    return (dk**-0.5 if scale is None else scale) * o, states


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
    q, indices = _array(q), _array(indices, np.int64)[:, 0]
    tokens, heads, _ = q.shape
    lengths = np.full(tokens, indices.shape[1]) if topk_length is None else _array(topk_length, np.int64)
    sink = np.full(heads, -np.inf) if attn_sink is None else _array(attn_sink)

    out = np.zeros((tokens, heads, d_v))
    max_logits, lse = np.full((tokens, heads), -np.inf), np.full((tokens, heads), np.inf)
    for t in range(tokens):
        listed = indices[t, : max(lengths[t], 0)]
        valid = listed[(listed >= 0) & (listed < len(kv))]
        if len(valid) == 0:
            continue
        rows = _array(kv[valid])[:, 0]
        logits = sm_scale * q[t] @ rows.T
        max_logits[t] = logits.max(axis=-1)
        lse[t] = max_logits[t] + np.log(np.exp(logits - max_logits[t, :, None]).sum(axis=-1))
        out[t] = _sigmoid(lse[t] - sink)[:, None] * (_softmax(logits) @ rows[:, :d_v])
    return out, max_logits, lse
