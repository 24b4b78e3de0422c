"""Gives GEMMs and MoE layers a variant for the handful of tokens of a decoding step."""

from iree.compiler import ir

from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.moe import Route
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import find, producer, replace
from tilegate.dialect.kernels.gemm import Gemv, GroupedGemm
from tilegate.dialect.kernels.kernel import KernelOp, kernel_of
from tilegate.dialect.kernels.routing import Combine
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.graph.tracing import is_updated_before, readers
from tilegate.passes.kernels.experts import ExpertGemvs, Experts
from tilegate.passes.kernels.variants import guard_of, results_of, under
from tilegate.passes.kernels.winners import keeps_old_launches
from tilegate.passes.manager import compiler_pass

REREAD_BYTES = 16 * 2**20
"""What the rows may read of a small matrix together, from L2, in the time that a GEMM would take."""
MOST_ROWS = 32
EXPERTS_TO_A_PAIR = 8
"""With so many, few pairs choose the same, and sorting them would cost more than it saves."""
MOST_RANKED = 512
"""The logits of a token that every block of a GEMV can afford to rank."""
LEAST_WEIGHTS = 4096
"""A smaller matrix is not worth a kernel more."""


@compiler_pass("split-off-gemvs")
def split_off_gemvs(module: ir.OpView, target: Target) -> None:
    """Multiply one token, or a few, as vectors: with no tiles to fill, and no sort by expert."""
    if not target.is_gpu or keeps_old_launches(module):
        return
    layers = [experts for combine in find(module, Combine) if (experts := Experts.of(combine))]
    taken = {op for experts in layers for op in experts.gemms}
    dense = [
        op for op in find(module, GroupedGemm) if not (op in taken or "groups" in op.names or op.group_rows)
    ]
    for experts in layers:
        if all(map(_suits_gemv, experts.gemms)):
            _split_experts(experts)
    for op in filter(_suits_gemv, dense):
        _split_dense(op)
    erase_unused(module)


def _suits_gemv(op: GroupedGemm) -> bool:
    if op.tiling or op.x_format or op.y_format:
        return False
    _, rows, depth = op.input_types["w"].shape
    return isinstance(rows, int) and isinstance(depth, int) and rows * depth >= LEAST_WEIGHTS


def _split_dense(op: GroupedGemm) -> None:
    matrices = [array for name, array in op.input_types.items() if name.rstrip("_0123456789") == "w"]
    weight_bytes = sum(w.extent(1) * w.extent(2) * w.dtype.bytes for w in matrices)
    most = 1 << (min(max(REREAD_BYTES // weight_bytes, 1), MOST_ROWS).bit_length() - 1)
    if (is_few := sizes.at_most(op.output_types["y"].shape[0], most)) == 0:
        return
    with ir.InsertionPoint(op), op.location:
        options = {"label": f"{op.label}_gemv", "most_rows": most, "only_if": guard_of(is_few)}
        options = op.options | options | {"why": [_why(most), *op.why]}
        replace(op, Gemv.apply(op.inputs | results_of(under(op, 1 - is_few)), **options).results)


def _split_experts(experts: Experts) -> None:
    sort, up, _, shared, combine = experts
    most = min(max(sort.options["experts"] // (EXPERTS_TO_A_PAIR * up.top_k), 1), MOST_ROWS)
    if (is_few := sizes.at_most(experts.tokens, most)) == 0:
        return
    gemvs, route = ExpertGemvs(experts, "gemv", _why(most), guard_of(is_few), most), _router_of(experts)
    with ir.InsertionPoint(up), up.location:
        inputs = gemvs.activate(route)
    with ir.InsertionPoint(shared[-1] if shared else combine), combine.location:
        inputs |= gemvs.shared()
    with ir.InsertionPoint(combine), combine.location:
        replace(combine, gemvs.combine(inputs | results_of(under(combine, 1 - is_few))).results)
    for op in [*experts.gemms, *filter(None, [route])] if is_few != 1 else ():
        op.only_if = str(1 - is_few)


def _router_of(experts: Experts) -> KernelOp | None:
    """The launch that chooses the experts, if it does so for them alone and a warp holds its logits."""
    sort, up, _, _, combine = experts
    route = producer(storage_of(sort.inputs["ids"]))
    if not isinstance(route, kernel_of(Route)) or route.input_types["logits"].extent(1) > MOST_RANKED:
        return None
    ids, weights = route.results
    is_own = list(readers(ids)) == [sort] and list(readers(weights)) == [combine]
    is_whole = combine.inputs.get("weights") == weights and not is_updated_before(route.operands, up)
    return route if is_own and is_whole and not route.tiling else None


def _why(most: int) -> str:
    return f"up to {most} tokens are multiplied as vectors, as reading the weights is all the work"
