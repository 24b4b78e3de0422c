"""Dead-code elimination, which MLIR's own passes cannot do, as they treat our unregistered ops as opaque."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import Op, find, name_of, symbol_name, walk
from tilegate.dialect.targets import Target
from tilegate.passes.manager import compiler_pass


def is_pure(op: ir.OpView) -> bool:
    if isinstance(op, Op):
        return op.is_pure
    return tile.is_elementwise(op) or name_of(op) == "tensor.splat"


def erase_unused(root: ir.OpView) -> None:
    for op in reversed(walk(root)):
        if not any(True for result in op.results for _ in result.uses) and is_pure(op):
            op.erase()


@compiler_pass("remove-dead-code")
def remove_dead_code(module: ir.OpView, target: Target) -> None:
    """Drop pure ops whose results nobody uses, and kernels that nobody launches."""
    erase_unused(module)
    launched = {launch.kernel for launch in find(module, tile.Launch)}
    for kernel in tile.kernels(module):
        if symbol_name(kernel) not in launched:
            kernel.erase()
