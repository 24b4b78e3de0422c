"""Routing, the mixture-of-experts layer and its GEMM."""

from collections.abc import Sequence

from tilegate.dialect import expressions
from tilegate.dialect.formats import ACTIVATION_FORMATS, Format, check_depth, format_named
from tilegate.dialect.graph.arguments import (
    FLOATS,
    INDICES,
    Axes,
    Inputs,
    Options,
    Results,
    choice,
    either,
    flag,
    integer,
    number,
)
from tilegate.dialect.graph.quantization import as_decoded, encoded
from tilegate.dialect.ir.dtypes import DType, bf16, f32, i32
from tilegate.dialect.ir.ops import ArrayOp, Attribute, Promise, require
from tilegate.dialect.ir.types import ArrayType

GATED_ACTIVATIONS = ("swiglu", "geglu")
ACTIVATIONS = (*GATED_ACTIVATIONS, "gelu", "relu2", "silu")
GATE_CONSTANTS = ("alpha", "beta", "limit")
"""Each is an option, or an input with one number for each expert."""
TILING_OPTIONS = ("rows", "columns", "depth", "staged", "stages", "cluster", "band", "splits", "warps")
_LAYER_WEIGHTS = ("w_gate_up", "w_down", "shared_gate_up", "shared_down")
_MAX_EXPERT_OFFSET = 2**30
MOST_EXPERTS = 8192
"""That are sorted by, or ranked in groups. A block holds a number for each."""
MOST_LOGITS = 2**24
MOST_CHOSEN = 1024


class Route(ArrayOp, name="tg.route"):
    """logits, [bias] -> ids, weights."""

    is_primitive = True
    top_k = Attribute[int]()
    method = Attribute[str]()
    groups = Attribute[int](1)
    top_groups = Attribute[int](1)
    scale = Attribute[float](1.0)
    nan_first = Attribute[bool](False)
    """Whether a NaN ranks above every number, and so reaches the weights as it does in torch."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        options = {"groups": 1, "top_groups": 1, "scale": 1.0, **options}
        axes = Axes(inputs, dynamic=["T"])
        axes.match("logits", "T E", FLOATS)
        axes.limit("E", MOST_LOGITS if options["groups"] == 1 else MOST_EXPERTS)
        axes.optional("bias", "E", FLOATS)
        method = choice(options, "method", ("softmax", "renormalize", "deepseek_v3", "llama4"))
        number(options, "scale")
        groups = integer(options, "groups", 1, axes["E"], ", the number of experts")
        require(
            axes["E"] % groups == 0, f"groups: got {groups}; expected a divisor of the {axes['E']} experts"
        )
        open_experts = (
            integer(options, "top_groups", 1, groups, ", the number of groups") * axes["E"] // groups
        )
        if method != "deepseek_v3":
            only = f"since only 'deepseek_v3' has one, not {method!r}"
            require("bias" not in inputs, f"bias: got {inputs.get('bias')}; expected None, {only}")
            require(groups == 1, f"groups: got {groups}; expected 1, since {method!r} has no groups")
        because = ", the number of experts" + (" in the kept groups" if groups > 1 else "")
        axes.define("k", integer(options, "top_k", 1, open_experts, because), "top_k")
        integer(options, "top_k", 1, MOST_CHOSEN)
        return {"ids": axes.array("T k", i32), "weights": axes.array("T k", f32)}


class Moe(ArrayOp, name="tg.moe"):
    """x, w_gate_up, w_down, ids, weights and the optional arrays of `tilegate.moe` -> y."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(as_decoded(inputs, options, inputs["x"].dtype, *_LAYER_WEIGHTS), dynamic=["T"])
        dtype = axes.match("x", "T H", FLOATS)
        axes.match("w_gate_up", "E W H", "x")
        axes.limit("E", MOST_EXPERTS)
        _check_gemm_options(axes, options, ACTIVATIONS)
        axes.define("I", _activated_width(axes, "w_gate_up", options), "w_gate_up and the activation")
        axes.match("w_down", "E H I", "x")
        axes.match("ids", "T k", INDICES)
        axes.limit("k", MOST_CHOSEN)
        axes.match("weights", "T k", FLOATS)
        axes.optional("gate_up_bias", "E W", FLOATS)
        axes.optional("down_bias", "E H", FLOATS)
        integer(options, "expert_offset", 0, _MAX_EXPERT_OFFSET)
        flag({"weights_on_input": False, **options}, "weights_on_input")
        if any(name.startswith("shared_") for name in inputs):
            _check_shared_expert(axes, options)
        for axis in sorted(axes.sizes.keys() & {"H", "I", "J"}):
            _activation_format(options, "activation_format", axes[axis])
        return {"y": axes.array("T H", dtype)}


class GatedGemm(ArrayOp, name="tg.gated_gemm"):
    """x, w, group_sizes and the optional arrays of `tilegate.gated_gemm` -> h, [h_scales]."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(as_decoded(inputs, options, mma_dtype(inputs, options), "x", "w"), dynamic=["T", "P"])
        dtype = axes.match("x", "T K", FLOATS)
        axes.match("w", "E W K", "x")
        _check_gemm_options(axes, options, (*ACTIVATIONS, None))
        axes.define("I", _activated_width(axes, "w", options), "w")
        axes.match("group_sizes", "E", INDICES)
        axes.optional("route_map", "P", INDICES)
        rows = "P" if "route_map" in inputs else "T"
        axes.optional("bias", "E W", FLOATS)
        axes.optional("row_bias", f"{rows} W", FLOATS)
        axes.optional("token_scales", "T", FLOATS)
        if format := _activation_format(options, "activation_format", axes["K"]):
            unused = f"activation_format: got {format.name!r}; expected None, since x is quantised already"
            require("x_format" not in options, unused)
        h = axes.array(f"{rows} I", dtype)
        _check_output_scale(axes, options)
        if format := _activation_format(options, "output_format", axes["I"], ("fp8", *ACTIVATION_FORMATS)):
            by_row = {"h_scales": axes.array(rows, f32)} if format.name == "fp8_row" else {}
            return encoded("h", h.shape, format) | by_row
        return {"h": h}

    def promises(self) -> list[Promise]:
        return [Promise("group_sizes", self.inputs["group_sizes"], ArrayType.of(self.results[0]).shape[0])]


def has_gate(activation: str | None) -> bool:
    return activation in GATED_ACTIVATIONS or expressions.is_expression(activation)


def mma_dtype(inputs: Inputs, options: Options) -> DType:
    """The type of x or w, whichever is not quantised; bf16 if both are."""
    return next((inputs[name].dtype for name in ("x", "w") if f"{name}_format" not in options), bf16)


def _check_gemm_options(axes: Axes, options: Options, activations: tuple[str | None, ...]) -> None:
    activation = options.get("activation")
    if expressions.is_expression(activation):
        expressions.check(str(activation))
    else:
        choice(options, "activation", activations)
    without = "a function has its own" if has_gate(activation) else f"{activation!r} has no gate"
    for name in GATE_CONSTANTS:
        if name in options:
            number(options, name)
        axes.optional(name, "E", FLOATS)
        given = options.get(name, axes.inputs.get(name))
        is_used = given is None or activation in GATED_ACTIVATIONS
        require(is_used, f"{name}: got {given}; expected None, since {without}")
    require(options.get("limit", 1) > 0, f"limit: got {options.get('limit')}; expected a positive number")
    if options.get("interleaved", False) is not False:
        flag(options, "interleaved")
        require(has_gate(activation), f"interleaved: got True; expected False, since {without}")
    for key in options:
        if key.startswith("tiling."):
            is_known = key.removeprefix("tiling.") in TILING_OPTIONS
            require(is_known, f"{key}: no such option; expected {either(TILING_OPTIONS)}")
            integer(options, key, 1, 2**16)


def _check_shared_expert(axes: Axes, options: Options) -> None:
    axes.match("shared_gate_up", "V H", "x")
    axes.define("J", _activated_width(axes, "shared_gate_up", options), "shared_gate_up and the activation")
    axes.match("shared_down", "H J", "x")
    axes.optional("shared_weights", "T", FLOATS)
    for name in axes.inputs.keys() & set(GATE_CONSTANTS):
        raise ValueError(
            f"{name}: got {axes.inputs[name]}; expected one number, which the shared expert takes too"
        )


def _check_output_scale(axes: Axes, options: Options) -> None:
    scale, format = axes.inputs.get("output_scale"), options.get("output_format")
    if scale is None:
        require(format != "fp8", "output_scale: got None; expected an array of one number for 'fp8'")
        return
    problem = f"output_scale: got {scale}; expected"
    takers = "only the output formats 'fp8', 'fp8_row' and 'nvfp4' take one"
    require(format in ("fp8", "fp8_row", "nvfp4"), f"{problem} None, since {takers}")
    shapes = [(), (1,), (axes["E"],)] if format == "fp8_row" else [(), (1,)]
    count = f"1 or {axes['E']} floats" if format == "fp8_row" else "one float"
    require(scale.dtype in FLOATS and scale.shape in shapes, f"{problem} {count} for {format!r}")


def _activation_format(
    options: Options, key: str, depth: int, names: Sequence[str] = ACTIVATION_FORMATS
) -> Format | None:
    if key not in options:
        return None
    format = format_named(key, options[key], names)
    check_depth(key, format, depth)
    return format


def _activated_width(axes: Axes, weights: str, options: Options) -> int:
    rows = axes.inputs[weights].extent(-2)
    if not has_gate(options.get("activation")):
        return rows
    expected = "an even number of rows for a gated activation: the gate's, then as many more"
    require(rows % 2 == 0, f"{weights}: got {axes.inputs[weights]}; expected {expected}")
    return rows // 2
