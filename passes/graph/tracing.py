"""What the passes that fuse ordinary ops into other kernels share: finding regions, and moving reads."""

from collections.abc import Callable, Iterable, Iterator

from iree.compiler import ir

from tilegate.dialect.graph.arguments import FLOATS
from tilegate.dialect.graph.arrays import Reshape, is_plain_reshape, memory_of
from tilegate.dialect.graph.ordinary import DIVISIONS, Elementwise
from tilegate.dialect.ir.ops import ArrayOp, is_before, users
from tilegate.dialect.ir.symbolic import are_equal
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.dialect.kernels.regions import as_matrix, is_elementwise

LONG_FUNCTIONS = {"sin", "cos", "power", *DIVISIONS}
"""Their code would be repeated for each of a thread's accumulators."""
MOST_OPS = 48
MOST_INPUTS = 12
"""Of a kernel. With its results and its workspace, they stay within the 16 that IREE can bind."""


def readers(array: ir.Value) -> Iterator[ir.OpView]:
    """Under any shape or type."""
    for user in users(array):
        yield from readers(user.result) if isinstance(user, Reshape) else [user]


def keeps_matrix(op: ir.OpView | None) -> bool:
    """Whether it is a short elementwise op, or a reshape that keeps every element in its row."""
    if isinstance(op, Reshape):
        return is_plain_reshape(op) and has_shape(op.source, as_matrix(op.result))
    return is_elementwise(op) and not (isinstance(op, Elementwise) and op.kind in LONG_FUNCTIONS)


def has_shape(array: ir.Value, matrix: ArrayType) -> bool:
    return all(map(are_equal, as_matrix(array).shape, matrix.shape))


def broadcasts_to(array: ir.Value, matrix: ArrayType) -> bool:
    pairs = zip(as_matrix(array).shape, matrix.shape, strict=True)
    return all(own == 1 or are_equal(own, whole) for own, whole in pairs)


def leaves_of(
    arrays: Iterable[ir.Value], matrix: ArrayType, is_followed: Callable[[ir.Value], bool]
) -> list[ir.Value] | None:
    """What `arrays` are computed from. None if a region over `matrix` could not hold that or read it."""
    pending, seen, leaves = list(arrays), set(), []
    while pending:
        if (array := pending.pop(0)) in seen:
            continue
        seen.add(array)
        if not broadcasts_to(array, matrix) or len(seen) > MOST_OPS:
            return None
        if is_followed(array):
            pending += array.owner.operands
        elif dtype_of(array) in FLOATS:
            leaves.append(array)
        else:
            return None
    return leaves


def is_updated_before(arrays: Iterable[ir.Value], place: ir.OpView) -> bool:
    """Whether an op writes to one of them in place, so that it can no longer be read at `place`."""
    return any(
        memory in map(memory_of, op.updated.values())
        for memory in map(memory_of, arrays)
        for op in readers(memory)
        if isinstance(op, ArrayOp) and is_before(op, place)
    )
