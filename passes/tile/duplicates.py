"""Common-subexpression elimination, which MLIR's `cse` cannot do for our unregistered ops."""

from collections.abc import Hashable

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, name_of, replace
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.types import is_tile
from tilegate.passes.manager import compiler_pass

COMMUTATIVE = frozenset(
    f"arith.{name}"
    for name in (
        "addi",
        "muli",
        "andi",
        "ori",
        "xori",
        "maxsi",
        "minsi",
        "addf",
        "mulf",
        "maxnumf",
        "minnumf",
        "maximumf",
        "minimumf",
    )
)

# Other pure ops are not functions of their operands: loads and MMAs read memory, and allocations differ.
_SCALARS = (tile.BlockId, tile.BlockCount, tile.WarpgroupId, tile.Extent)
_VIEWS = (tile.Slot, tile.Window, tile.Slice, tile.Transpose)


@compiler_pass("merge-duplicates")
def merge_duplicates(module: ir.OpView, target: Target) -> None:
    """Compute each value once (CSE), but for a role, which computes its own."""
    for kernel in tile.kernels(module):
        _merge(body_of(kernel), {})


def _merge(block: ir.Block, outer: dict[Hashable, ir.Value]) -> None:
    known = dict(outer)
    for op in list(block.operations):
        if (key := _key(op)) is None:
            for region in op.regions:
                for inner in region.blocks:
                    _merge(inner, {} if isinstance(op, tile.Role) else known)
        elif key in known:
            replace(op, [known[key]])
        else:
            known[key] = op.result


def _key(op: ir.OpView) -> Hashable | None:
    """Ops with equal keys have equal results."""
    name = name_of(op)
    if not (tile.is_elementwise(op) or name in ("tensor.splat", "tile.reduce") or _holds_no_tile(op)):
        return None
    operands = frozenset(op.operands) if name in COMMUTATIVE else tuple(op.operands)
    return name, operands, tuple((key, op.attributes[key]) for key in op.attributes), op.result.type


def _holds_no_tile(op: ir.OpView) -> bool:
    """A schedule makes an iota or a broadcast again on purpose, so that it holds no registers in between."""
    return isinstance(op, _SCALARS) or (isinstance(op, _VIEWS) and not is_tile(op.result))
