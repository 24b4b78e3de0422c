"""Softmax attention, over whole arrays of keys and over a paged cache."""

from tilegate.dialect.graph.arguments import (
    FLOATS,
    INDICES,
    Axes,
    Inputs,
    Options,
    Results,
    flag,
    integer,
    number,
)
from tilegate.dialect.graph.sequences import match_offsets, packing_promises
from tilegate.dialect.ir.dtypes import i8
from tilegate.dialect.ir.ops import ArrayOp, Attribute, Promise, require

WIDEST_HEAD = 512
WIDEST_KEY = WIDEST_HEAD + 64
"""Latent attention adds a rotary part to its keys."""
LONGEST_WINDOW = 2**31 - 1


class Attention(ArrayOp, name="tg.attention"):
    """q, k, v, [key_mask, sinks] -> out."""

    scale = Attribute[float | None](None)
    causal = Attribute[bool](False)
    window = Attribute[int | None](None)
    chunked = Attribute[bool](False)
    softcap = Attribute[float | None](None)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["B", "Tq", "Tk"])
        dtype = axes.match("q", "B Tq Hq d", FLOATS)
        axes.match("k", "B Tk Hkv d", "q")
        axes.match("v", "B Tk Hkv dv", "q")
        axes.optional("key_mask", "B Tk", (i8, *INDICES))
        _match_heads(axes, options)
        if "causal" in options:
            flag(options, "causal")
        if window := options.get("window"):
            require(options.get("causal"), f"window: got {window}; expected None unless causal is True")
        return {"out": axes.array("B Tq Hq dv", dtype)}


class PagedAttention(ArrayOp, name="tg.paged_attention"):
    """q, k, k_cache, block_table, cu_seqlens, seq_lens, [v, v_cache, sinks] -> out, k_cache, [v_cache].

    Options: [scale, window, chunked, softcap, value_width]. With cos and sin it applies RoPE, and with
    q_norm, k_norm and the option norm_eps an RMS norm before that.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T", "N", "N+1", "M", "P"])
        dtype = axes.match("q", "T Hq d", FLOATS)
        axes.match("k", "T Hkv d", "q")
        axes.match("k_cache", "P page Hkv d", "q")
        if "value_width" in options:
            for name in ("v", "v_cache"):
                require(name not in inputs, f"{name}: got an array; expected None, as value_width is given")
            axes.define("dv", integer(options, "value_width", 1, min(axes["d"], WIDEST_HEAD)), "k")
        else:
            axes.match("v", "T Hkv dv", "q")
            axes.match("v_cache", "P page Hkv dv", "q")
        if inputs.keys() & {"cos", "sin", "q_norm", "k_norm"}:
            axes.match("cos", "T r", FLOATS)
            axes.match("sin", "T r", FLOATS)
            axes.limit("r", axes["d"] - options.get("value_width", 0))
            require(axes["r"] % 2 == 0, f"cos: got {inputs['cos']}; expected an even r")
        if inputs.keys() & {"q_norm", "k_norm"}:
            require("v" in inputs, "value_width: got a number; expected None, as the keys are normalised")
            axes.match("q_norm", "d", FLOATS)
            axes.match("k_norm", "d", FLOATS)
            number(options, "norm_eps")
        axes.match("block_table", "N M", INDICES)
        axes.match("seq_lens", "N", INDICES)
        match_offsets(axes)
        _match_heads(axes, options)
        return {"out": axes.array("T Hq dv", dtype), **caches_among(inputs)}

    def promises(self) -> list[Promise]:
        given, cache = self.inputs, self.input_types["k_cache"]
        lengths, numbers = (
            (given["seq_lens"], given["cu_seqlens"]),
            (cache.extent(1), self.options.get("window") or 0),
        )
        pages = Promise("pages", given["block_table"], cache.shape[0], lengths, numbers)
        return [*packing_promises(self, "q", "seq_lens"), pages]


def caches_among(inputs: Inputs) -> Results:
    return {name: inputs[name] for name in ("k_cache", "v_cache") if name in inputs}


def _match_heads(axes: Axes, options: Options) -> None:
    axes.optional("sinks", "Hq", FLOATS)
    require(
        axes["Hq"] % axes["Hkv"] == 0,
        f"k: got {axes.inputs['k']}; expected a number of heads that divides the {axes['Hq']} of q",
    )
    for width, most in (("d", WIDEST_KEY), ("dv", WIDEST_HEAD)):
        name = axes.origins[width]
        require(axes[width] <= most, f"{name}: got {axes.inputs[name]}; expected heads at most {most} wide")
    for name in options.keys() & {"scale", "softcap"}:
        number(options, name)
    require(options.get("softcap", 1) > 0, f"softcap: got {options.get('softcap')}; expected more than 0")
    if "window" in options:
        integer(options, "window", 1, LONGEST_WINDOW)
    if "chunked" in options:
        flag(options, "chunked")
        require("window" in options, "chunked: got True; expected False unless a window gives the length")
