"""Linear attention."""

from tilegate.dialect.arguments import FLOATS, INDICES, Axes, Inputs, Options, Results, flag, number
from tilegate.dialect.core import ArrayOp, Promise, require
from tilegate.dialect.dtypes import f32
from tilegate.dialect.symbolic import simplify, symbols_in
from tilegate.dialect.types import ArrayType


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

    def promises(self) -> list[Promise]:
        tokens, sequences = (ArrayType.of(result).shape[0] for result in self.results[:2])
        return [
            Promise("offsets", self.inputs.get("cu_seqlens"), tokens),
            Promise("one_per_sequence", self.inputs.get("initial_state"), sequences),
        ]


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
