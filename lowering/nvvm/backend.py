"""NVIDIA's instructions for what every GPU must supply, from sm_80 on."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect.ir.dtypes import DType, f16, f32, i16, i32
from tilegate.dialect.targets import MmaInstruction, Target
from tilegate.dialect.tile.values import Operand, Value, as_value
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.backend import Backend, Exchange
from tilegate.lowering.nvvm import inline_ptx
from tilegate.lowering.nvvm.inline_ptx import FP8_NAMES
from tilegate.lowering.nvvm.mma import mma_sync
from tilegate.lowering.nvvm.rules import RULES
from tilegate.lowering.nvvm.sync import ALL_LANES

LAST_LANE = 31


class Nvidia(Backend):
    rules = RULES
    has_dynamic_smem = True

    def thread_id(self) -> Value:
        return Value(nvvm.ThreadIdXOp().result)

    def block_id(self) -> Value:
        return Value(nvvm.BlockIdXOp().result)

    def block_count(self) -> Value:
        return Value(nvvm.GridDimXOp().result)

    def barrier(self, number: Operand, threads: int) -> None:
        nvvm.BarrierOp(barrierId=as_value(number).ir, numberOfThreads=as_value(threads).ir)

    def read_lane(self, word: Value, lane: Value) -> Value:
        return Value(
            nvvm.ShflOp(as_value(ALL_LANES).ir, word.ir, lane.ir, as_value(LAST_LANE).ir, "idx").result
        )

    def shuffle(self, word: Value, lane: Value, mode: Exchange, distance: int) -> Value:
        kind, limit = ("bfly", LAST_LANE) if mode == "xor" else ("up", 0)
        operands = [as_value(operand).ir for operand in (ALL_LANES, word, distance, limit)]
        return Value(nvvm.ShflOp(*operands, kind).result)

    def special_function(self, name: str, x: ir.Value) -> ir.Value:
        if name == "reciprocal":
            return nvvm.RcpApproxFtzF32Op(x).result
        return {"exp2": nvvm.Ex2Op, "log2": nvvm.Log2Op, "rsqrt": nvvm.RsqrtOp}[name](x, ftz=True).result

    def mark_kernel(self, function: ir.OpView, facts: dict[str, Any], target: Target) -> None:
        function.attributes["nvvm.maxntid"] = ir.DenseI32ArrayAttr.get([facts["threads"], 1, 1])
        if "cluster" in facts:
            function.attributes["nvvm.cluster_dim"] = ir.DenseI32ArrayAttr.get([facts["cluster"], 1, 1])
        # Without it ptxas ignores roles' budgets, and saves registers for a second block that cannot fit.
        if "roles" in facts or "per_sm" in facts or 2 * facts["smem_bytes"] > target.smem_bytes:
            function.attributes["nvvm.minctasm"] = ir.IntegerAttr.get(i32.mlir, facts.get("per_sm", 1))

    def convert(self, values: Sequence[ir.Value], old: DType, new: DType) -> list[ir.Value]:
        pair = [values[0], values[-1]]
        if new in FP8_NAMES:
            text = f"cvt.rn.satfinite.{FP8_NAMES[new]}x2.f32 $0, $2, $1;"
            (codes,) = inline_ptx.emit(text, pair, outputs=[i16.mlir], is_pure=True)
            return self.unpack(llvm.bitcast(codes, llvm.vector_type(2, new)))[: len(values)]
        if old not in FP8_NAMES:
            return super().convert(values, old, new)
        text, codes = f"cvt.rn.f16x2.{FP8_NAMES[old]}x2 $0, $1;", llvm.bitcast(self.pack(pair), i16.mlir)
        (word,) = inline_ptx.emit(text, [codes], outputs=[i32.mlir], is_pure=True)
        halves = self.unpack(llvm.bitcast(word, llvm.vector_type(2, f16)))[: len(values)]
        singles = [] if new == f16 else self.convert(halves, f16, f32)
        return halves if new == f16 else singles if new == f32 else self.convert(singles, f32, new)

    def mma(
        self,
        unit: MmaInstruction,
        dtype: DType,
        lhs: Sequence[ir.Value],
        rhs: Sequence[ir.Value],
        acc: Sequence[ir.Value],
    ) -> list[ir.Value]:
        return mma_sync(self, dtype, lhs, rhs, acc)
