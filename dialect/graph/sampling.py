"""Choosing the next token."""

from tilegate.dialect.graph.arguments import FLOATS, Axes, Inputs, Options, Results
from tilegate.dialect.ir.dtypes import f32, i8, i32
from tilegate.dialect.ir.ops import ArrayOp

SETTINGS = ("temperature", "top_k", "top_p", "repetition_penalty")


class Sample(ArrayOp, name="tg.sample"):
    """logits, settings, seeds, slots, latest, seen -> tokens, logprobs, latest, seen."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        axes = Axes(inputs, dynamic=["N", "S"])
        axes.define("4", len(SETTINGS), "the settings")
        axes.define("2", 2, "a seed's words")
        axes.match("logits", "N V", FLOATS)
        axes.match("settings", "N 4", [f32])
        axes.match("seeds", "N 2", [i32])
        axes.match("slots", "N", [i32])
        axes.match("latest", "S", [i32])
        axes.match("seen", "S V", [i8])
        chosen = {"tokens": axes.array("N", i32), "logprobs": axes.array("N", f32)}
        return chosen | {name: inputs[name] for name in ("latest", "seen")}
