"""The table of decompositions."""

from collections.abc import Sequence
from functools import singledispatch

from iree.compiler import ir

from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.targets import Target


@singledispatch
def launches(op: ArrayOp, target: Target) -> Sequence[ir.Value]:
    """Emits the kernel ops that compute `op`, and returns its results."""
    raise NotImplementedError(op.OPERATION_NAME)
