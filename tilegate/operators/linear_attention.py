"""Linear attention."""

from tilegate.operators.calls import Array, as_flag, as_real, call
from tilegate.runtime import arrays

__all__ = ["linear_attention"]


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    log_gate: Array | None = None,
    beta: Array | None = None,
    delta: bool = False,
    cu_seqlens: Array | None = None,
    initial_state: Array | None = None,
    scale: float | None = None,
    l2norm: bool = False,
) -> tuple[Array, Array]:
    """Causal linear attention over packed sequences: o [T, H, dv] and state f32 [N, H, dk, dv].

    q is [T, Hq, dk], k [T, Hk, dk] and v [T, Hv, dv], with H = max(Hq, Hv). log_gate and beta
    are [T, H]. cu_seqlens [N + 1] holds where each sequence starts, and then the end of the last.
    `delta` turns on the delta rule, `l2norm` normalises q and k, and `scale` defaults to dk ** -0.5.
    """
    if scale is None:
        shape = q.shape if hasattr(q, "shape") else arrays.adopt("q", q).shape
        scale = shape[-1] ** -0.5 if shape and isinstance(shape[-1], int) and shape[-1] else 1.0
    return call(
        "LinearAttention",
        {"q": q, "k": k, "v": v},
        {"log_gate": log_gate, "beta": beta, "cu_seqlens": cu_seqlens, "initial_state": initial_state},
        dict.fromkeys(("q", "k", "v", "log_gate", "beta"), "T")
        | ({} if cu_seqlens is None else {"cu_seqlens": "N + 1", "initial_state": "N"}),
        delta=as_flag(delta),
        scale=as_real(scale),
        l2norm=as_flag(l2norm),
    )
