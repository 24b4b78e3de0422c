"""The threads that run an op, and the shared memory that it touches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import T, body_of, name_of, parent_of
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.types import space_of


@dataclass(frozen=True)
class Scope:
    """A role, or a whole kernel that has none: warps that run one program together."""

    op: ir.OpView
    warps: int

    @property
    def warpgroups(self) -> int:
        return self.op.warpgroups if self.is_role else 1

    @property
    def is_role(self) -> bool:
        return isinstance(self.op, tile.Role)


def roles_in(kernel: ir.OpView) -> list[tile.Role]:
    return [op for op in body_of(kernel).operations if isinstance(op, tile.Role)]


def scopes_in(kernel: ir.OpView) -> list[Scope]:
    roles = [Scope(role, role.warps) for role in roles_in(kernel)]
    return roles or [Scope(kernel, tile.kernel_facts(kernel)["warps"])]


def scopes(module: ir.OpView) -> list[Scope]:
    return [scope for kernel in tile.kernels(module) for scope in scopes_in(kernel)]


def ancestors(op: ir.OpView) -> Iterator[ir.OpView]:
    """The ops around `op`, from the nearest out to its kernel."""
    while name_of(op) != "func.func":
        op = parent_of(op)
        yield op


def through(
    op: ir.OpView, pending: frozenset[T], visit: Callable[[ir.Block, frozenset[T]], frozenset[T]]
) -> frozenset[T]:
    """What may be pending after a loop or a condition, whose body may not run at all.

    A loop's second iteration meets what its first left.
    """
    after = pending.union(*(visit(block, pending) for region in op.regions for block in region.blocks))
    return after | visit(body_of(op), after) if name_of(op) == "scf.for" and after != pending else after


def smem_reads(op: ir.OpView) -> list[SmemView]:
    if isinstance(op, tile.Mma | tile.TmemMma):
        return _views(*op.operands)
    return _views(op.source) if isinstance(op, tile.Load | tile.Copy) else []


def smem_writes(op: ir.OpView) -> list[SmemView]:
    return _views(op.destination) if isinstance(op, tile.Store | tile.Copy) else []


def _views(*values: ir.Value) -> list[SmemView]:
    return [SmemView.of(value) for value in values if space_of(value) == "smem"]
