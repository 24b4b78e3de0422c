"""The launches of sparse attention."""

from tilegate.dialect import graph
from tilegate.dialect.arguments import Inputs, Options, Results
from tilegate.dialect.core import Attribute
from tilegate.dialect.kernels.kernel import KernelOp


class SparseMla(KernelOp, name="kernel.sparse_mla"):
    sm_scale = Attribute[float]()
    d_v = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        results = graph.SparseMla.infer(inputs, options).values()
        return dict(zip(("out", "max_logits", "lse"), results, strict=True))
