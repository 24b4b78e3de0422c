"""The launches that choose the next token."""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.sampling import Sample
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp

CHUNK = 16384
"""Tokens of the vocabulary."""


class SummarizeLogits(KernelOp, name="kernel.summarize_logits"):
    """Each chunk's best score after the repetition penalty, its token, and the softmax's maximum and sum."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        logits = inputs["logits"]
        shape = (logits.shape[0], ceil_div(logits.extent(1), CHUNK))
        dtypes = {"best_scores": f32, "best_tokens": i32, "maxima": f32, "sums": f32}
        return {name: ArrayType(shape, dtype) for name, dtype in dtypes.items()}


class SampleKernel(KernelOp, name="kernel.sample"):
    """As `tg.sample`, given the chunks' summaries too."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        summaries = SummarizeLogits.infer(inputs, options)
        return Sample.infer({name: inputs[name] for name in inputs if name not in summaries}, options)
