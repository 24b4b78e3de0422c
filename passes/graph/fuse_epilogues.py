"""Makes the elementwise ops that follow a GEMM, or the sum over experts, its epilogue."""

from collections.abc import Mapping, Sequence
from functools import reduce

from iree.compiler import ir

from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.builders import reshape, shape_of
from tilegate.dialect.graph.ordinary import Constant, Elementwise, OrdinaryOp, View
from tilegate.dialect.ir.ops import find, is_before, producer, users
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.kernels.gemm import GroupedGemm, numbered
from tilegate.dialect.kernels.regions import PRODUCT, KernelWithRegions, Region, as_matrix
from tilegate.dialect.kernels.routing import Combine
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.graph import tracing
from tilegate.passes.graph.tracing import is_updated_before, keeps_matrix
from tilegate.passes.kernels.experts import Experts
from tilegate.passes.kernels.winners import keeps_old_launches
from tilegate.passes.manager import compiler_pass


@compiler_pass("fuse-epilogues")
def fuse_epilogues(module: ir.OpView, target: Target) -> None:
    """Apply activations, scales and residual sums to a kernel's sums before they are stored."""
    if keeps_old_launches(module):
        return
    # Where two results meet, the sum over experts takes the work, as it does least.
    for op in [*find(module, Combine), *filter(is_plain_product, reversed(find(module, GroupedGemm)))]:
        if (region := longest_epilogue([op])) and not _outlasts_its_experts(op, region):
            with_epilogue(op, op.inputs, region)
    erase_unused(module)


def _outlasts_its_experts(op: KernelWithRegions, region: Region) -> bool:
    """GEMVs may come to read the experts' inputs where the sum is made."""
    experts = Experts.of(op) if isinstance(op, Combine) else None
    inputs = [array for each in (experts.sort, *experts.gemms) for array in each.operands] if experts else []
    return is_updated_before(inputs, region.result.owner.opview)


def is_plain_product(op: GroupedGemm) -> bool:
    """Whether it is not routed, and stores one product with at most a bias."""
    is_finished = op.activation or op.y_format or op.epilogue
    return not (is_finished or "groups" in op.names or len(op.results) > 1)


def longest_epilogue(kernels: Sequence[KernelWithRegions]) -> Region | None:
    """The most ops that lead from the kernels' results to one array, which is all that others need."""
    products = {numbered(PRODUCT, number): op.result for number, op in enumerate(kernels)}
    matrix, room = as_matrix(kernels[0].result), tracing.MOST_INPUTS - sum(len(k.operands) for k in kernels)
    unread = {product: users(product) for product in products.values()}
    members, longest = set(unread), None

    def is_followed(array: ir.Value) -> bool:
        return array not in products.values() if array in members else _is_worth_taking(array)

    while waiting := [reader for readers in unread.values() for reader in readers]:
        op = reduce(lambda a, b: a if is_before(a, b) else b, waiting)
        if not keeps_matrix(op):
            break
        members.add(op.result)
        if (leaves := tracing.leaves_of([op.result], matrix, is_followed)) is None:
            break
        others = [leaf for leaf in leaves if leaf not in members]
        if len(others) > room or any(isinstance(producer(storage_of(leaf)), View) for leaf in others):
            break
        if is_updated_before([*others, *(array for kernel in kernels for array in kernel.operands)], op):
            break
        unread = {
            array: rest for array, readers in unread.items() if (rest := [r for r in readers if r != op])
        }
        if isinstance(op, Elementwise) and not unread and dtype_of(op.result) == matrix.dtype:
            named = {numbered("after", number): leaf for number, leaf in enumerate(others)}
            longest = Region(products | named, op.result)
        unread[op.result] = users(op.result)
    return longest


def _is_worth_taking(array: ir.Value) -> bool:
    """Whether it would otherwise be stored just for the epilogue to read."""
    op = producer(array)
    return keeps_matrix(op) and (isinstance(op, Constant) or len(set(users(array))) == 1)


def with_epilogue(
    op: KernelWithRegions, inputs: Mapping[str, ir.Value], region: Region, **changes: object
) -> KernelWithRegions:
    """A kernel like `op` takes the place of the region's result. What it replaces is left unused."""
    kinds = dict.fromkeys(each.kind for each in region.ops if isinstance(each, Elementwise))
    why = f"its epilogue does {', '.join(kinds)}, as nothing else reads the sums"
    last: OrdinaryOp = region.result.owner.opview
    with ir.InsertionPoint(last), op.location:
        others = {name: array for name, array in region.arguments.items() if not name.startswith(PRODUCT)}
        others = {name: reshape(array, as_matrix(array).shape) for name, array in others.items()}
        fused = op.like({**inputs, **others}, epilogue=region, why=[*op.why, why], **changes)
        region.result.replace_all_uses_with(reshape(fused.result, shape_of(region.result)))
    for replaced in reversed(region.ops):
        if not users(replaced.result):
            replaced.erase()
    return fused
