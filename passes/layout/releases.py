"""Keeps TMA from overwriting what a load has not read yet.

A thread's arrival at a barrier does not wait for its earlier loads. Other threads' stores queue up
behind those loads, but TMA's writes do not, and while wgmma keeps shared memory busy a
load can take longer than a copy from L2. A proxy fence waits for the loads, as does a use of their values.
"""

from functools import cache
from math import inf

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import find, name_of, parent_of, producer, users, walk
from tilegate.dialect.targets import WGMMA
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.alignment import constant_of
from tilegate.passes.dead_code import is_pure
from tilegate.passes.layout.barriers import overlap
from tilegate.passes.layout.scopes import Scope, smem_reads


def fence_releases(scope: Scope) -> None:
    if not (releases := find(scope.op, tile.Release)):
        return
    position = {op: index for index, op in enumerate(walk(scope.op))}

    @cache
    def consumed(value: ir.Value) -> float:
        """The position by which all that comes from `value` has been waited for."""
        return max((consumed_by(use.owner.opview, use.operand_number) for use in value.uses), default=0)

    def consumed_by(op: ir.OpView, operand: int) -> float:
        if isinstance(op, tile.Store) or _is_wgmma(op):
            return position[op]
        if name_of(op) == "scf.yield" and name_of(parent_of(op)) == "scf.if":
            return consumed(parent_of(op).results[operand])
        return consumed(op.result) if is_pure(op) else inf

    loads = [
        (op, smem_reads(op)) for op in position if isinstance(op, tile.Load | tile.Mma) and not _is_wgmma(op)
    ]
    for release in releases:
        copies = [op for op in users(release.channel) if isinstance(op, tile.Copy) and op.engine == "tma"]
        refilled = [SmemView.of(copy.destination) for copy in copies]
        for load, views in loads:
            if any(overlap(view, other) for view in views for other in refilled):
                end, is_ahead = consumed(load.result), all(_is_next_slot(view, release) for view in views)
                if end == inf or (position[load] < position[release] < end and not is_ahead):
                    release.needs_proxy_fence = True


def _is_next_slot(view: SmemView, release: tile.Release) -> bool:
    """Whether it looks at the item after the released one."""
    op = producer(release.item)
    is_before = op is not None and name_of(op) == "arith.subi" and constant_of(op.operands[1]) == 1
    return is_before and release.item.owner.operands[0] == view.item and view.allocation.slots > 1


def _is_wgmma(op: ir.OpView) -> bool:
    return isinstance(op, tile.Mma) and op.instruction == WGMMA
