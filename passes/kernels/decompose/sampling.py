"""Sampling as launches: many blocks summarise a row, and then one chooses."""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect.graph.sampling import Sample
from tilegate.dialect.kernels.sampling import SampleKernel, SummarizeLogits
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches


@launches.register
def _sample(op: Sample, target: Target) -> Sequence[ir.Value]:
    summary = SummarizeLogits.apply(
        {name: op.inputs[name] for name in ("logits", "settings", "slots", "seen")}
    )
    return SampleKernel.apply(
        op.inputs | dict(zip(summary.output_types, summary.results, strict=True))
    ).results
