"""The router, the mixture-of-experts layer and its GEMM."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, TypeAlias

from tilegate.frontend.activations import as_activation
from tilegate.frontend.dispatch import Array, as_flag, as_integer, as_name, as_real, call
from tilegate.frontend.operators.quantized import Quantized
from tilegate.runtime.errors import InputError

Activation: TypeAlias = str | Callable[[Any, Any], Any]


def route(
    logits: Array,
    top_k: int,
    method: str = "renormalize",
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Array, Array]:
    """Each token's `top_k` experts, best first: ids int32 [T, k] and weights f32 [T, k], times `scale`.

    logits is [T, E]. "softmax" weighs by the probability among all experts, "renormalize" by the
    probability among the chosen, and "llama4" by the logit's sigmoid. "deepseek_v3" chooses by
    sigmoid plus `bias` [E] within the `top_groups` best of `groups`, and weighs by each sigmoid's
    share among the chosen. Ties go to the lower id.
    """
    return call(
        "Route",
        {"logits": logits},
        {"bias": bias},
        {"logits": "T"},
        top_k=as_integer(top_k),
        method=as_name(method),
        groups=as_integer(groups),
        top_groups=as_integer(top_groups),
        scale=as_real(scale),
    )


def moe(
    x: Array,
    w_gate_up: Array | Quantized,
    w_down: Array | Quantized,
    ids: Array,
    weights: Array,
    activation: Activation = "swiglu",
    alpha: float | Array | None = None,
    beta: float | Array | None = None,
    limit: float | Array | None = None,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    expert_offset: int = 0,
    weights_on_input: bool = False,
    activation_format: str | None = None,
    *,
    interleaved: bool = False,
    shared_gate_up: Array | Quantized | None = None,
    shared_down: Array | Quantized | None = None,
    shared_weights: Array | None = None,
    tiling: Mapping[str, int] | None = None,
) -> Array:
    """A mixture-of-experts layer: each token's experts, summed by `weights`, as [T, H].

    x is [T, H]; w_gate_up [E, 2I, H], gate rows first or `interleaved` with the others, or
    [E, I, H] for an activation without a gate; w_down [E, H, I]; ids and weights [T, k]. The
    weights are those of experts `expert_offset` to `expert_offset + E - 1`, and any other id adds
    nothing. `activation` is a name or a function of (gate, linear). alpha, beta and limit are
    numbers or [E]. Every token also passes through the expert of shared_gate_up [2J, H] and
    shared_down [H, J], times shared_weights [T]. `tiling` pins options of the GEMMs' schedules.
    """
    constants, options = _gemm_options(activation, alpha, beta, limit, interleaved, tiling)
    shared = {"shared_gate_up": shared_gate_up, "shared_down": shared_down, "shared_weights": shared_weights}
    return call(
        "Moe",
        {"x": x, "w_gate_up": w_gate_up, "w_down": w_down, "ids": ids, "weights": weights},
        {"gate_up_bias": gate_up_bias, "down_bias": down_bias} | constants | shared,
        {"x": "T", "ids": "T", "weights": "T", "shared_weights": "T"},
        expert_offset=as_integer(expert_offset),
        weights_on_input=as_flag(weights_on_input),
        activation_format=as_name(activation_format),
        **options,
    )


def gated_gemm(
    x: Array | Quantized,
    w: Array | Quantized,
    group_sizes: Array,
    activation: Activation | None = "swiglu",
    route_map: Array | None = None,
    bias: Array | None = None,
    *,
    alpha: float | Array | None = None,
    beta: float | Array | None = None,
    limit: float | Array | None = None,
    interleaved: bool = False,
    token_scales: Array | None = None,
    row_bias: Array | None = None,
    activation_format: str | None = None,
    output_format: str | None = None,
    output_scale: Array | None = None,
    tiling: Mapping[str, int] | None = None,
) -> Array | Quantized:
    """Multiplies each group of rows by its own matrix, then applies `activation`.

    x is [T, K], sorted by group; w [E, W, K], gate rows first; group_sizes [E]; bias [E, W]. The
    result is W / 2 wide under a gated activation, or else W. With `route_map`, it has that many
    rows, and row p reads x[route_map[p]]. Rows past the last group are zero. token_scales [T]
    multiplies the rows of x, and row_bias has W numbers for each row of the result. With
    `output_format` the result is a `Quantized`, which a later call takes as x. `output_scale` is
    then the scale of "fp8", the tensor scale of "nvfp4", or each group's scale in "fp8_row".
    """
    constants, options = _gemm_options(activation, alpha, beta, limit, interleaved, tiling)
    dynamic = {"x": "T", "route_map": "P", "token_scales": "T", "row_bias": "T" if route_map is None else "P"}
    if isinstance(x, Quantized) and x.format != "fp8" and x.scales.shape[0] == x.shape[0]:
        dynamic |= {"x_scales": "T", "x_metadata": "T", "x_zero_points": "T"}
    elif isinstance(x, Quantized) and (x.format != "fp8" or x.metadata is not None):
        dynamic = {"route_map": "P"} | ({} if route_map is None else {"row_bias": "P"})
    h = call(
        "GatedGemm",
        {"x": x, "w": w, "group_sizes": group_sizes},
        {"route_map": route_map, "bias": bias, "token_scales": token_scales, "row_bias": row_bias}
        | {"output_scale": output_scale}
        | constants,
        dynamic,
        activation_format=as_name(activation_format),
        output_format=as_name(output_format),
        **options,
    )
    if output_format is None:
        return h
    if as_name(output_format) == "fp8":
        return Quantized("fp8", h, output_scale)
    values, scales = h
    return Quantized(
        output_format, values, scales, output_scale if as_name(output_format) == "nvfp4" else None
    )


def _gemm_options(
    activation: Any, alpha: Any, beta: Any, limit: Any, interleaved: Any, tiling: Any
) -> tuple[dict[str, Array], dict[str, Any]]:
    """The gate's constants that are arrays, and all that are plain values."""
    if not isinstance(tiling, Mapping | None):
        raise InputError(f'tiling: got {tiling!r}; expected a dict, such as {{"columns": 64}}')
    arrays, options = {}, {"activation": as_activation(activation), "interleaved": as_flag(interleaved)}
    for name, value in {"alpha": alpha, "beta": beta, "limit": limit}.items():
        if getattr(value, "shape", ()):
            arrays[name] = value
            continue
        number = as_real(value.item() if hasattr(value, "item") else value)
        if (name, number) != ("limit", inf):
            options[name] = number
    return arrays, options | {f"tiling.{key}": as_integer(value) for key, value in (tiling or {}).items()}
