"""The router, the mixture-of-experts layer and its GEMM."""

from tilegate.operators.calls import Array, as_integer, as_name, as_real, call, not_yet
from tilegate.runtime.errors import InputError

__all__ = ["gated_gemm", "moe", "route"]


def route(
    logits: Array,
    top_k: int,
    method: str = "renormalize",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Each token's `top_k` experts, best first: ids int32 [T, k] and weights f32 [T, k].

    logits is [T, E]. "softmax" weighs by the probability among all experts, and "renormalize"
    by the probability among the chosen. Ties go to the lower id.
    """
    if as_name(method) in ("deepseek_v3", "llama4"):
        raise InputError(f"method: {method!r} is not supported yet; use 'softmax' or 'renormalize'")
    not_yet(bias=(bias, None), groups=(groups, 1), top_groups=(top_groups, 1), scale=(scale, 1.0))
    return call(
        "Route", {"logits": logits}, {}, {"logits": "T"}, top_k=as_integer(top_k), method=as_name(method)
    )


def moe(
    x: Array,
    w_gate_up: Array,
    w_down: Array,
    ids: Array,
    weights: Array,
    activation: str = "swiglu",
    alpha: float | None = None,
    beta: float | None = None,
    limit: float | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    expert_offset: int = 0,
    weights_on_input: bool = False,
    activation_format: str | None = None,
) -> Array:
    """A mixture-of-experts layer: each token's experts, summed by `weights`, as [T, H].

    x is [T, H]; w_gate_up [E, 2I, H], gate rows first, or [E, I, H] for an activation without a
    gate; w_down [E, H, I]; ids and weights [T, k]. The weights are those of experts
    `expert_offset` to `expert_offset + E - 1`, and any other id adds nothing.
    """
    not_yet(weights_on_input=(weights_on_input, False), activation_format=(activation_format, None))
    return call(
        "Moe",
        {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, "ids": ids, "weights": weights},
        {"gate_up_bias": gate_up_bias, "down_bias": down_bias},
        {"x": "T", "ids": "T", "weights": "T"},
        activation=as_name(activation),
        alpha=as_real(alpha),
        beta=as_real(beta),
        limit=None if as_real(limit) == float("inf") else as_real(limit),
        expert_offset=as_integer(expert_offset),
    )


def gated_gemm(
    x: Array,
    w: Array,
    group_sizes: Array,
    activation: str | None = "swiglu",
    route_map: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """Multiplies each group of rows by its own matrix, then applies `activation`.

    x is [T, K], sorted by group; w [E, W, K], gate rows first; group_sizes [E]; bias [E, W]. The
    result is W / 2 wide under a gated activation, or else W. With `route_map`, it has that many
    rows, and row p reads x[route_map[p]]. Rows past the last group are zero.
    """
    return call(
        "GatedGemm",
        {"x": x, "w": w, "group_sizes": group_sizes},
        {"route_map": route_map, "bias": bias},
        {"x": "T", "route_map": "P"},
        activation=as_name(activation),
    )
