"""In f16, an expert's activations or its result can overflow where the layer's result does not."""

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import f16
from tilegate.dialect.ir.ops import find, replace
from tilegate.dialect.kernels.routing import Combine
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.experts import ExpertGemvs, Experts
from tilegate.passes.kernels.winners import keeps_old_launches
from tilegate.passes.manager import compiler_pass

WHY = "it does again, with f32 between the products, the tokens whose sum is not finite"


@compiler_pass("redo-overflows")
def redo_overflows(module: ir.OpView, target: Target) -> None:
    """Have an MoE layer in f16 mark the tokens that overflow, and multiply those again as vectors."""
    for combine in [] if keeps_old_launches(module) else find(module, Combine):
        experts = Experts.of(combine)
        if combine.input_types["rows"].dtype == f16 and experts and not experts.up.x_format:
            with ir.InsertionPoint(combine), combine.location:
                y, overflows = combine.like(combine.inputs, marks_overflows=True).results
                gemvs = ExpertGemvs(experts, "redo", WHY, combine.options.get("only_if"), overflows=overflows)
                replace(combine, gemvs.combine(gemvs.activate() | gemvs.shared() | {"y": y}).results)
