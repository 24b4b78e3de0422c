"""The launch of dense attention."""

from tilegate.dialect.arguments import Inputs, Options, Results
from tilegate.dialect.core import Attribute
from tilegate.dialect.kernels.kernel import KernelOp
from tilegate.dialect.types import ArrayType


class Attention(KernelOp, name="kernel.attention"):
    """q and out are [B, Tq * heads, width], so that a tile can hold rows of several heads."""

    heads = Attribute[int]()
    scale = Attribute[float]()
    causal = Attribute[bool](False)
    window = Attribute[int | None](None)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        q = inputs["q"]
        return {"out": ArrayType((*q.shape[:2], inputs["v"].extent(3)), q.dtype)}
