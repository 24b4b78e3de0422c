"""Dense matmuls as grouped GEMMs whose groups are equal, and so need no tables."""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.matmul import BatchedMatmul, Linear
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.gemms import Gemms
from tilegate.passes.kernels.decompose.quantization import Stored
from tilegate.passes.kernels.decompose.rules import launches


@launches.register
def _linear(op: Linear, target: Target) -> Sequence[ir.Value]:
    columns, given = ArrayType.of(op.result).shape[1], op.inputs
    bias = reshape(given["bias"], (1, columns)) if "bias" in given else None
    gemms = Gemms(op, op.input_types["x"].dtype)
    return [gemms.multiply("linear", Stored(given["x"]), "w", {"bias": bias}).values]


@launches.register
def _batched_matmul(op: BatchedMatmul, target: Target) -> Sequence[ir.Value]:
    a = op.input_types["a"]
    batches, rows, depth = a.shape
    x = Stored(reshape(op.inputs["a"], (batches * rows, depth)))
    options = {"group_rows": str(rows), "transposed": op.options.get("transposed") or None}
    y = Gemms(op, a.dtype).multiply("batched_matmul", x, "b", {}, **options)
    return [reshape(y.values, ArrayType.of(op.result).shape)]
