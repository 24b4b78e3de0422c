"""The `tg` dialect: operators on whole arrays, as the user wrote them.

Each op's `infer` is its verifier, and also the source of the front door's argument errors.
"""

from collections.abc import Mapping
from typing import Any

from tilegate.dialect.arguments import FLOATS, INDICES, Axes, choice, flag, integer, number
from tilegate.dialect.core import ArrayOp, Operand, require
from tilegate.dialect.dtypes import f32, i32
from tilegate.dialect.sizes import parse
from tilegate.dialect.symbolic import are_equal, element_count, simplify, symbols_in
from tilegate.dialect.types import ArrayType

Inputs = Mapping[str, ArrayType]
Options = Mapping[str, Any]
Results = dict[str, ArrayType]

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


def _activated_width(axes: Axes, weights: str, activation: str | None) -> int:
    if activation not in GATED_ACTIVATIONS:
        return axes["W"]
    expected = f"an even number of rows for {activation!r}: the gate's, then as many more"
    require(axes["W"] % 2 == 0, f"{weights}: got {axes.inputs[weights]}; expected {expected}")
    return axes["W"] // 2


class LinearAttention(ArrayOp, name="tg.linear_attention"):
    """q, k, v, [log_gate, beta, cu_seqlens, initial_state] -> o, state. Options: delta, scale, l2norm."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T", "N+1", "N"])
        dtype = axes.match("q", "T Hq dk", FLOATS)
        axes.match("k", "T Hk dk", "q")
        axes.match("v", "T Hv dv", "q")
        queries, keys, values = axes["Hq"], axes["Hk"], axes["Hv"]
        require(
            keys == min(queries, values) and max(queries, values) % keys == 0,
            f"k: got {keys} heads, with {queries} in q and {values} in v; expected k to have as many heads "
            "as one of them, and the other a multiple of that",
        )
        axes.define("H", max(queries, values), "q" if queries >= values else "v")
        if "log_gate" in inputs and len(inputs["log_gate"].shape) == 3:
            gate = inputs["log_gate"]
            raise ValueError(f"log_gate: got {gate}; per-channel gates are not supported yet, use [T, H]")
        axes.optional("log_gate", "T H", FLOATS)
        axes.optional("beta", "T H", FLOATS)
        _match_sequences(axes)
        number(options, "scale")
        flag(options, "delta")
        flag(options, "l2norm")
        return {"o": axes.array("T H dv", dtype), "state": axes.array("N H dk dv", f32)}


def _match_sequences(axes: Axes) -> None:
    axes.optional("cu_seqlens", "N+1", INDICES)
    bounds = axes.sizes.get("N+1", 2)
    require(bounds != 0, "cu_seqlens: got an empty array; expected one entry more than there are sequences")
    sequences = simplify(bounds - 1)
    state = axes.inputs.get("initial_state")
    states = state.shape[0] if state and state.shape else sequences
    # Sizes over different symbols can be compared only when the module is called.
    if symbols_in(states) == symbols_in(sequences) or "cu_seqlens" not in axes.inputs:
        axes.define("N", sequences, "cu_seqlens" if "cu_seqlens" in axes.inputs else "having no cu_seqlens")
    axes.optional("initial_state", "N H dk dv", FLOATS)
    axes.define("N", sequences, "cu_seqlens")


class SparseMla(ArrayOp, name="tg.sparse_mla"):
    """q, kv, indices, [attn_sink, topk_length] -> out, max_logits, lse. Options: sm_scale, d_v."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["s_q", "s_kv"])
        dtype = axes.match("q", "s_q h_q d_qk", FLOATS)
        axes.match("kv", "s_kv 1 d_qk", "q")
        axes.match("indices", "s_q 1 topk", INDICES)
        axes.optional("attn_sink", "h_q", FLOATS)
        axes.optional("topk_length", "s_q", INDICES)
        number(options, "sm_scale")
        axes.define("d_v", integer(options, "d_v", 1, axes["d_qk"], ", the width of kv"), "d_v")
        statistic = axes.array("s_q h_q", f32)
        return {"out": axes.array("s_q h_q d_v", dtype), "max_logits": statistic, "lse": statistic}


class Linear(ArrayOp, name="tg.linear"):
    """x [T, K], w [N, K] -> y = x @ w.T."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T"])
        dtype = axes.match("x", "T K", FLOATS)
        axes.match("w", "N K", "x")
        return {"y": axes.array("T N", dtype)}


class Elementwise(ArrayOp, name="tg.elementwise"):
    """a, b of one shape -> y. Options: kind, which is "add" or "multiply"."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        choice(options, "kind", ("add", "multiply"))
        names = [f"d{axis}" for axis in range(max(1, len(inputs["a"].shape)))]
        axes = Axes(inputs, dynamic=names[:1])
        axes.match("a", " ".join(names), FLOATS)
        axes.match("b", " ".join(names), "a")
        return {"y": inputs["a"]}


class Reshape(ArrayOp, name="tg.reshape"):
    """source -> the same memory under another shape. It stays in the IR until the host program.

    Options: shape, a list of integers and formulas.
    """

    source = Operand(0)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        source = inputs["source"]
        shape = tuple(size if isinstance(size, int) else parse(str(size)) for size in options["shape"])
        result = ArrayType(shape, source.dtype)
        is_valid = are_equal(element_count(shape), element_count(source.shape))
        is_valid &= all(size >= 0 for size in shape if isinstance(size, int))
        require(is_valid, f"shape: got {result}; expected as many elements as {source} has")
        return {"result": result}
