"""Makes one launch of the products that share an input. Each keeps its own weights, where they lie."""

from collections import defaultdict
from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Reshape, storage_of
from tilegate.dialect.ir.ops import find, is_before, producer, replace
from tilegate.dialect.kernels.gemm import PRODUCT_ARRAYS, GroupedGemm, numbered
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.graph import tracing
from tilegate.passes.graph.fuse_epilogues import is_plain_product, longest_epilogue, with_epilogue
from tilegate.passes.kernels.winners import keeps_old_launches
from tilegate.passes.manager import compiler_pass

MOST_PRODUCTS = 4


@compiler_pass("merge-products")
def merge_products(module: ir.OpView, target: Target) -> None:
    """Multiply an input by several matrices at once: q, k and v, or a gate and its linear part."""
    if keeps_old_launches(module):
        return
    siblings: dict[object, list[GroupedGemm]] = defaultdict(list)
    for op in filter(_can_merge, find(module, GroupedGemm)):
        siblings[_kinship(op)].append(op)
    for ops in siblings.values():
        if len(ops) != 2 or not _pair(*ops):
            _merge_all(ops)
    erase_unused(module)


def _can_merge(op: GroupedGemm) -> bool:
    is_fixed = op.input_types["w"].is_fixed
    return is_plain_product(op) and is_fixed and op.group_rows is None and not op.tiling


def _kinship(op: GroupedGemm) -> object:
    kinds = [(name, array.dtype) for name, array in op.input_types.items()]
    return storage_of(op.inputs["x"]), repr((op.input_types["x"], kinds, op.options))


def _pair(gate: GroupedGemm, linear: GroupedGemm) -> bool:
    """Two products that meet element by element share their tiles, and neither is stored."""
    if gate.input_types != linear.input_types or not (region := longest_epilogue([gate, linear])):
        return False
    gate.why = [*gate.why, "a tile holds both products of x, as they meet in the epilogue"]
    with_epilogue(gate, _inputs_of([gate, linear]), region, paired=True, label=f"gated_{gate.label}")
    return True


def _merge_all(ops: list[GroupedGemm]) -> None:
    while ops:
        first, *others = ops
        most = min(MOST_PRODUCTS, (tracing.MOST_INPUTS + 1) // len(first.operands))
        merged = [first, *(op for op in others if _can_run_at(op, first))][:most]
        ops = [op for op in others if op not in merged]
        if len(merged) > 1:
            _merge(merged)


def _can_run_at(op: GroupedGemm, place: GroupedGemm) -> bool:
    sources = (producer(storage_of(array)) for array in op.operands)
    return all(source is None or is_before(source, place) for source in sources)


def _merge(ops: Sequence[GroupedGemm]) -> None:
    first, inputs = ops[0], _inputs_of(ops)
    for array in inputs.values():
        _hoist(array, first)
    with ir.InsertionPoint(first), first.location:
        why = [*first.why, f"it computes {len(ops)} products, as they share x"]
        merged = first.like(inputs, label=f"merged_{first.label}", why=why)
    for op, result in zip(ops, merged.results, strict=True):
        replace(op, [result])


def _hoist(array: ir.Value, place: ir.OpView) -> None:
    if isinstance(op := producer(array), Reshape) and is_before(place, op):
        _hoist(op.source, place)
        op.move_before(place)


def _inputs_of(ops: Sequence[GroupedGemm]) -> dict[str, ir.Value]:
    own = ((n, name, array) for n, op in enumerate(ops) for name, array in op.inputs.items())
    return ops[0].inputs | {numbered(name, n): array for n, name, array in own if name in PRODUCT_ARRAYS}
