"""Variants of one kernel. Each has a guard, takes over the results of the one before, and just one runs."""

import re
from typing import TypeVar

from iree.compiler import ir

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.kernels import KernelOp

K = TypeVar("K", bound=KernelOp)


def guard_of(condition: Size) -> str | None:
    """The option `only_if`."""
    return None if condition == 1 else str(condition)


def within(op: KernelOp, condition: Size) -> str | None:
    """The guard of a variant of `op`, which may be a variant itself. `T > 16` needs no `T > 1` beside it."""
    outer, inner = (re.match(r"(.+?) > (\d+)($| and )", str(guard)) for guard in (op.only_if, condition))
    is_implied = outer and inner and not outer[3] and outer[1] == inner[1] and int(outer[2]) <= int(inner[2])
    return guard_of(condition if is_implied else sizes.parse(op.only_if) * condition)


def under(op: K, condition: Size) -> K | None:
    """A copy at the insertion point that runs only if `condition` holds, unless that never does."""
    return None if condition == 0 else op.like(op.inputs, only_if=within(op, condition))


def results_of(op: KernelOp | None) -> dict[str, ir.Value]:
    """As inputs, they are what the next variant takes over."""
    return dict(zip(op.output_types, op.results, strict=True)) if op else {}
