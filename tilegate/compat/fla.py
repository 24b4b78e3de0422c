"""flash-linear-attention 0.6's functions: [B, T, heads, d] tokens, log gates, and states [N, H, dk, dv].

Each returns the output and the final state, which is None unless it is asked for. As there, the
initial state is left alone. Keywords that only tune that library's kernels are accepted and ignored.
"""

import inspect
from functools import partial
from typing import Any

from tilegate.compat.arguments import empty_like, nowhere, refuse
from tilegate.frontend.dispatch import Array
from tilegate.frontend.eager import target_for
from tilegate.frontend.operators.linear_attention import linear_attention, linear_attention_step
from tilegate.runtime.errors import InputError

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_kda",
    "chunk_simple_gla",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "register_backend",
]

Results = tuple[Array, Array | None]

_WIDEST_KEY = 256
"""A GPU may have no room for a wider one."""
_TUNING = {
    "chunk_indices",
    "chunk_size",
    "cu_seqlens_cpu",
    "disable_recompute",
    "max_num_seqs",
    "safe_gate",
    "use_graph",
}


def chunk_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    chunk_indices: Array | None = None,
    cp_context: None = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """g is [B, T, Hv]."""
    return _attend(delta=True, **locals())


def chunk_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    cp_context: None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    """g is [B, T, Hv, dk]."""
    return _attend(delta=True, **locals())


def chunk_gla(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    return_intermediate_states: bool = False,
    **kwargs: Any,
) -> Results:
    """g is [B, T, H, dk]."""
    return _attend(delta=False, **locals())


def chunk_simple_gla(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    g_gamma: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    cu_seqlens_cpu: Array | None = None,
    **kwargs: Any,
) -> Results:
    """g is [B, T, H], or else g_gamma [H]."""
    return _attend(delta=False, **locals())


def fused_recurrent_gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None = None,
    gk: Array | None = None,
    gv: None = None,
    beta: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> Results:
    """g is [B, T, Hv], or else gk [B, T, Hv, dk]."""
    return _attend(delta=True, **locals())


def fused_recurrent_kda(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    scale: float | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Array | None = None,
    **kwargs: Any,
) -> Results:
    """g is [B, T, Hv, dk]."""
    return _attend(delta=True, **locals())


def register_backend() -> None:
    """Has that library's own chunked delta rules run these, in calls that need no gradient."""
    from fla import backends
    from fla.ops import gated_delta_rule, kda

    class Tilegate(backends.BaseBackend):
        backend_type, env_var, priority = "tilegate", "FLA_TILEGATE", 0

    for module, ours in ((gated_delta_rule, chunk_gated_delta_rule), (kda, chunk_kda)):
        verifier = partial(_verify, ours)
        backends.register(getattr(module, ours.__name__), backend=Tilegate, verifier=verifier)(ours)


def _verify(function: Any, *arguments: Any, **keywords: Any) -> tuple[bool, str | None]:
    """Whether to take a call, and if not, why. That library takes an exception as a reason too."""
    import torch

    given = inspect.signature(function).bind(*arguments, **keywords).arguments
    given |= given.pop("kwargs", {})
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in given.values()):
        return False, "tilegate has no backward pass"
    if len({given[name].dtype for name in "qkv"}) > 1 or given["k"].shape[-1] > _WIDEST_KEY:
        return False, f"tilegate needs q, k and v of one type, and keys of at most {_WIDEST_KEY}"
    target_for("q", given["q"].device.index)
    known = inspect.signature(_attend).parameters
    _conventions(given["g"], **{name: value for name, value in given.items() if name not in known})
    return True, None


def _attend(
    q: Array,
    k: Array,
    v: Array,
    g: Array | None,
    scale: float | None,
    initial_state: Array | None,
    output_final_state: bool,
    cu_seqlens: Array | None,
    kwargs: dict[str, Any],
    delta: bool,
    beta: Array | None = None,
    **others: Any,
) -> Results:
    """Takes all the arguments of any function above, by name."""
    if len(q.shape) != 4 or (cu_seqlens is not None and q.shape[0] != 1):
        raise InputError(f"q: got shape {list(q.shape)}; expected [B, T, H, dk], with B = 1 under cu_seqlens")
    for name in ("gk", "g_gamma"):
        if (gate := others.pop(name, None)) is not None:
            if g is not None:
                raise InputError(f"{name}: got it beside g; expected only one of them")
            g = gate
    options = _conventions(g, **others, **kwargs)
    options.update(delta=delta, scale=scale)
    if cu_seqlens is not None:
        given = {"q": q, "k": k, "v": v, "log_gate": g, "beta": beta}
        options |= {name: x[0] if len(x.shape) > 1 else x for name, x in given.items() if x is not None}
        o, state = linear_attention(cu_seqlens=cu_seqlens, initial_state=initial_state, **options)
        o = o[None]
    elif q.shape[1] == 1 and initial_state is not None:
        o, state = _step(q, k, v, initial_state, log_gate=g, beta=beta, **options)
    else:
        o, state = linear_attention(q, k, v, g, beta, initial_state=initial_state, **options)
    return o, state if output_final_state else None


def _step(q: Array, k: Array, v: Array, initial_state: Array, **options: Any) -> Results:
    """The new states go out as checkpoints, which spares a copy of the old ones."""
    batch, *state_shape = initial_state.shape
    final = empty_like("initial_state", initial_state, (batch, 1, *state_shape), "f32")
    unwritten = nowhere(initial_state, batch)
    o, _, _ = linear_attention_step(
        q, k, v, initial_state, write_slots=unwritten, checkpoints=final, **options
    )
    return o, final[:, 0]


def _conventions(
    g: Array | None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Array | None = None,
    dt_bias: Array | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool = False,
    **others: Any,
) -> dict[str, Any]:
    refuse(**{name: value for name, value in others.items() if name not in _TUNING})
    options: dict[str, Any] = {"state_layout": "vk" if state_v_first or transpose_state_layout else "kv"}
    options["l2norm"] = use_qk_l2norm_in_kernel
    if use_beta_sigmoid_in_kernel:
        options["beta_activation"] = "double_sigmoid" if allow_neg_eigval else "sigmoid"
    elif allow_neg_eigval:
        raise InputError("allow_neg_eigval: got True; expected use_beta_sigmoid_in_kernel with it")
    if use_gate_in_kernel and g is not None:
        options |= {"A_log": A_log, "dt_bias": None if dt_bias is None else dt_bias.reshape(g.shape[2:])}
        options |= (
            {"gate": "softplus"} if lower_bound is None else {"gate": "sigmoid", "gate_bound": lower_bound}
        )
    return options
