"""Linear attention as launches."""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect import graph, kernels
from tilegate.dialect.targets import Target
from tilegate.passes.decompose.rules import as_matrix, launches, reshaped


@launches.register
def _linear_attention(op: graph.LinearAttention, target: Target) -> Sequence[ir.Value]:
    given = op.inputs
    for name in ("q", "k") if op.options.get("l2norm") else ():
        unit_rows = kernels.Normalize.apply({"x": as_matrix(given[name])}).result
        given[name] = reshaped(unit_rows, op.input_types[name].shape)
    return kernels.LinearAttention.apply(given, **op.options | {"l2norm": False}).results
