"""The short causal convolution that comes before a recurrent layer."""

from tilegate.dialect.graph.arguments import FLOATS, INDICES, Axes, Inputs, Options, Results, choice
from tilegate.dialect.graph.sequences import match_offsets, packing_promises
from tilegate.dialect.ir.ops import ArrayOp, Promise, require

WIDEST_KERNEL = 32


class CausalConv(ArrayOp, name="tg.causal_conv"):
    """x, weight, cu_seqlens, pool, slots, [bias] -> y, pool. Options: [activation]."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["T", "N", "N+1", "S"])
        axes.match("x", "T C", FLOATS)
        axes.match("weight", "C W", FLOATS)
        require(axes["W"] > 1, f"weight: got {inputs['weight']}; expected W of at least 2")
        axes.limit("W", WIDEST_KERNEL)
        axes.optional("bias", "C", FLOATS)
        axes.define("W-1", axes["W"] - 1, "weight")
        axes.match("pool", "S W-1 C", FLOATS)
        axes.match("slots", "N", INDICES)
        match_offsets(axes)
        choice(options, "activation", ("silu", None))
        return {"y": inputs["x"], "pool": inputs["pool"]}

    def promises(self) -> list[Promise]:
        written = Promise("distinct", self.inputs["slots"], self.input_types["pool"].shape[0])
        return [*packing_promises(self, "x", "slots"), written]
