"""The sort of a few tokens prefetches their experts' weights, so more work after it hides more of that."""

from collections.abc import Iterable

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Reshape
from tilegate.dialect.graph.moe import Route
from tilegate.dialect.ir.ops import MAIN, body_of, symbol
from tilegate.dialect.ir.symbolic import element_count
from tilegate.dialect.kernels.fused import Fused
from tilegate.dialect.kernels.gemm import GroupedGemm
from tilegate.dialect.kernels.kernel import kernel_of
from tilegate.dialect.kernels.routing import SortByExpert
from tilegate.dialect.targets import Target
from tilegate.passes.manager import compiler_pass

BRIEF_BYTES = 4 * 2**20
"""A GEMM with more weights keeps memory busy by itself, and would push the prefetched ones out of L2."""


@compiler_pass("hoist-sorts")
def hoist_sorts(module: ir.OpView, target: Target) -> None:
    """Route and sort before the brief launches that neither needs, such as a small shared expert's."""
    ops = list(body_of(symbol(module, MAIN)).operations) if target.has_tma else []
    for place in reversed(range(len(ops))):
        if isinstance(ops[place], SortByExpert):
            _hoist(ops[place], reversed(ops[:place]))


def _hoist(sort: SortByExpert, earlier: Iterable[ir.OpView]) -> None:
    moving: list[ir.OpView] = [sort]
    for op in earlier:
        if any(operand in op.results for each in moving for operand in each.operands):
            if not isinstance(op, Reshape | kernel_of(Route)):
                return
            moving.insert(0, op)
        elif _is_brief(op):
            for each in moving:
                each.move_before(op)
        else:
            return


def _is_brief(op: ir.OpView) -> bool:
    if not isinstance(op, GroupedGemm):
        return isinstance(op, Reshape | Fused)
    w = op.input_types["w"]
    return isinstance(count := element_count(w.shape), int) and count * w.dtype.bytes <= BRIEF_BYTES
