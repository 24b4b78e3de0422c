"""The launches of linear attention."""

from tilegate.dialect import graph
from tilegate.dialect.arguments import Inputs, Options, Results
from tilegate.dialect.core import Attribute
from tilegate.dialect.kernels.kernel import KernelOp


class Normalize(KernelOp, name="kernel.normalize"):
    """Scales each row of a matrix to length 1."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"y": inputs["x"]}


class LinearAttention(KernelOp, name="kernel.linear_attention"):
    delta = Attribute[bool]()
    scale = Attribute[float]()
    l2norm = Attribute[bool](False)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        results = graph.LinearAttention.infer(inputs, options).values()
        return dict(zip(("o", "final_state"), results, strict=True))
