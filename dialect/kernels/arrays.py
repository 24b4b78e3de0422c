"""The launches of plain array ops."""

from tilegate.dialect.arguments import Inputs, Options, Results
from tilegate.dialect.core import Attribute
from tilegate.dialect.kernels.kernel import KernelOp


class Elementwise(KernelOp, name="kernel.elementwise"):
    kind = Attribute[str]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"y": inputs["a"]}
