"""Checks of N sequences that are packed on one axis of tokens, with `cu_seqlens` for their bounds."""

from tilegate.dialect.graph.arguments import INDICES, Axes
from tilegate.dialect.ir.ops import ArrayOp, Promise
from tilegate.dialect.ir.symbolic import simplify


def match_offsets(axes: Axes) -> None:
    """Where a size varies, it is each call that must have one more offset than sequences."""
    offsets = axes.inputs["cu_seqlens"].shape if "cu_seqlens" in axes.inputs else ()
    if all(isinstance(size, int) for size in (axes.sizes["N"], *offsets)):
        axes.define("N+1", axes["N"] + 1, axes.origins["N"])
    axes.match("cu_seqlens", "N+1", INDICES)


def packing_promises(op: ArrayOp, per_token: str, per_sequence: str) -> list[Promise]:
    given, types = op.inputs, op.input_types
    return [
        Promise("offsets", given["cu_seqlens"], types[per_token].shape[0]),
        Promise("one_per_sequence", given[per_sequence], simplify(types["cu_seqlens"].shape[0] - 1)),
    ]
