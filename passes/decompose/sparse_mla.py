"""Sparse attention as launches."""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect import graph, kernels
from tilegate.dialect.targets import Target
from tilegate.passes.decompose.rules import launches


@launches.register
def _sparse_mla(op: graph.SparseMla, target: Target) -> Sequence[ir.Value]:
    return kernels.SparseMla.apply(op.inputs, **op.options).results
