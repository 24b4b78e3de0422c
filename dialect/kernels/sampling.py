"""The launches that choose the next token."""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.sampling import Sample
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp

CHUNK = 16384
"""Tokens of the vocabulary."""
LIST_COLUMNS, LISTED = 1024, 2
"""A chunk's tokens stand in rows of so many, and the best few of each column are on its shortlist."""


def list_columns(vocabulary: int) -> int:
    return min(LIST_COLUMNS, 1 << (vocabulary // 16).bit_length())


class SummarizeLogits(KernelOp, name="kernel.summarize_logits"):
    """Each chunk's best score after the repetition penalty, its token, and the softmax's maximum and sum.

    A row that is drawn from gets its chunks' shortlists too, and the best score that each leaves out.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        logits = inputs["logits"]
        shape = (logits.shape[0], ceil_div(logits.extent(1), CHUNK))
        dtypes = {"best_scores": f32, "best_tokens": i32, "maxima": f32, "sums": f32, "best_unlisted": f32}
        lists = shape[0], shape[1] * LISTED * list_columns(logits.extent(1))
        results = {"listed_scores": ArrayType(lists, f32), "listed_tokens": ArrayType(lists, i32)}
        return {name: ArrayType(shape, dtype) for name, dtype in dtypes.items()} | results


class SampleKernel(KernelOp, name="kernel.sample"):
    """As `tg.sample`, given the chunks' summaries too."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        summaries = SummarizeLogits.infer(inputs, options)
        return Sample.infer({name: inputs[name] for name in inputs if name not in summaries}, options)
