"""Routing, the mixture-of-experts layer and its GEMM."""

from tilegate.dialect.arguments import (
    FLOATS,
    INDICES,
    Axes,
    Inputs,
    Options,
    Results,
    choice,
    integer,
    number,
)
from tilegate.dialect.core import ArrayOp, Promise, require
from tilegate.dialect.dtypes import f32, i32
from tilegate.dialect.types import ArrayType

GATED_ACTIVATIONS = ("swiglu", "geglu")
ACTIVATIONS = (*GATED_ACTIVATIONS, "gelu", "relu2", "silu")
_MAX_EXPERT_OFFSET = 2**30


class Route(ArrayOp, name="tg.route"):
    """logits -> ids, weights. Options: top_k, method."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T"])
        axes.match("logits", "T E", FLOATS)
        choice(options, "method", ("softmax", "renormalize"))
        axes.define("k", integer(options, "top_k", 1, axes["E"], ", the number of experts"), "top_k")
        return {"ids": axes.array("T k", i32), "weights": axes.array("T k", f32)}


class Moe(ArrayOp, name="tg.moe"):
    """x, w_gate_up, w_down, ids, weights, [gate_up_bias, down_bias] -> y.

    Options: activation, [alpha, beta, limit], expert_offset.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        activation = choice(options, "activation", ACTIVATIONS)
        for name in ("alpha", "beta", "limit"):
            if name in options:
                number(options, name)
                unused = f"{name}: got {options[name]}; expected None, since {activation!r} has no gate"
                require(activation in GATED_ACTIVATIONS, unused)
        require(options.get("limit", 1) > 0, f"limit: got {options.get('limit')}; expected a positive number")
        integer(options, "expert_offset", 0, _MAX_EXPERT_OFFSET)

        axes = Axes(inputs, dynamic=["T"])
        dtype = axes.match("x", "T H", FLOATS)
        axes.match("w_gate_up", "E W H", "x")
        axes.define("I", _activated_width(axes, "w_gate_up", activation), f"w_gate_up and {activation!r}")
        axes.match("w_down", "E H I", "x")
        axes.match("ids", "T k", INDICES)
        axes.match("weights", "T k", FLOATS)
        axes.optional("gate_up_bias", "E W", FLOATS)
        axes.optional("down_bias", "E H", FLOATS)
        return {"y": axes.array("T H", dtype)}


class GatedGemm(ArrayOp, name="tg.gated_gemm"):
    """x, w, group_sizes, [route_map, bias] -> h. Options: [activation]."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        activation = choice(options, "activation", (*ACTIVATIONS, None))
        axes = Axes(inputs, dynamic=["T", "P"])
        dtype = axes.match("x", "T K", FLOATS)
        axes.match("w", "E W K", "x")
        axes.define("I", _activated_width(axes, "w", activation), "w")
        axes.match("group_sizes", "E", INDICES)
        axes.optional("route_map", "P", INDICES)
        axes.optional("bias", "E W", FLOATS)
        return {"h": axes.array("P I" if "route_map" in inputs else "T I", dtype)}

    def promises(self) -> list[Promise]:
        return [Promise("group_sizes", self.inputs["group_sizes"], ArrayType.of(self.result).shape[0])]


def _activated_width(axes: Axes, weights: str, activation: str | None) -> int:
    if activation not in GATED_ACTIVATIONS:
        return axes["W"]
    expected = f"an even number of rows for {activation!r}: the gate's, then as many more"
    require(axes["W"] % 2 == 0, f"{weights}: got {axes.inputs[weights]}; expected {expected}")
    return axes["W"] // 2
