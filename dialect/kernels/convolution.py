"""The launch of the short causal convolution."""

from dataclasses import replace

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.kernels.kernel import KernelOp


class CausalConvKernel(KernelOp, name="kernel.causal_conv"):
    """As `tg.causal_conv`, on the columns of x from `first_column` on."""

    activation = Attribute[str | None](None)
    first_column = Attribute[int](0)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        x, pool = inputs["x"], inputs["pool"]
        return {"y": replace(x, shape=(x.shape[0], pool.extent(2))), "pool": pool}
