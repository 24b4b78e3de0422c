"""AMD's CDNA instructions."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import gpu, rocdl

from tilegate.dialect.core import create
from tilegate.dialect.dtypes import DType, bf16, f32, i16, i32
from tilegate.dialect.values import Value
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.backend import Backend

_SPECIAL_FUNCTIONS = {
    "exp2": "rocdl.exp2",
    "log2": "rocdl.log",
    "rsqrt": "rocdl.rsq",
    "reciprocal": "rocdl.rcp",
}


class Amd(Backend):
    has_dynamic_shared_memory = False

    def thread_id(self) -> Value:
        return Value(rocdl.ThreadIdXOp(i32.mlir).result)

    def block_id(self) -> Value:
        return Value(rocdl.BlockIdXOp(i32.mlir).result)

    def block_count(self) -> Value:
        return Value(create("arith.index_cast", [gpu.GridDimOp(gpu.Dimension.x).result], [i32.mlir]).result)

    def barrier(self, role: int, threads: int) -> None:
        rocdl.BarrierOp()

    def read_lane(self, word: Value, lane: Value) -> Value:
        return Value(rocdl.DsBpermuteOp(i32.mlir, (lane * i32.bytes).ir, word.ir).result)

    def special_function(self, name: str, x: ir.Value) -> ir.Value:
        return create(_SPECIAL_FUNCTIONS[name], [x], [x.type]).result

    def multiply(
        self, dtype: DType, lhs: Sequence[ir.Value], rhs: Sequence[ir.Value], total: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """The factors change places, which transposes the accumulator into the left factor's layout."""
        if dtype == f32:
            instruction, steps = rocdl.mfma_f32_16x16x4f32, list(zip(rhs, lhs, strict=True))
        elif dtype == bf16:
            left, right = (llvm.bitcast(self.pack(factor), llvm.vector_type(4, i16)) for factor in (lhs, rhs))
            instruction, steps = rocdl.mfma_f32_16x16x16bf16_1k, [(right, left)]
        else:
            instruction, steps = rocdl.mfma_f32_16x16x16f16, [(self.pack(rhs), self.pack(lhs))]
        sums, no_permutation = self.pack(total), ir.Attribute.parse("#rocdl.mfma_perm_b<none>")
        for a, b in steps:
            sums = instruction(sums.type, a, b, sums, 0, 0, no_permutation).result
        return self.unpack(sums)
