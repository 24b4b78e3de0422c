"""Orders the shared-memory accesses of the threads within each role."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import takewhile
from typing import Literal, TypeAlias

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import Op, body_of, name_of, users, walk
from tilegate.dialect.targets import WGMMA, Target
from tilegate.dialect.tile import SmemView
from tilegate.passes.layout.scopes import scopes_in, smem_reads, smem_writes, through
from tilegate.passes.manager import compiler_pass


@dataclass(frozen=True)
class Access:
    """One that some threads may not have finished yet."""

    kind: Literal["read", "store", "cp.async", "tma store", "async mma"]
    view: SmemView
    op: ir.OpView

    @property
    def writes(self) -> bool:
        return self.kind in ("store", "cp.async")

    def conflicts_with(self, earlier: "Access") -> bool:
        is_rewrite = self.op == earlier.op and self.kind == "store"  # each thread overwrites its own
        is_ordered = earlier.kind == "async mma" or is_rewrite
        return (self.writes or earlier.writes) and not is_ordered and overlap(self.view, earlier.view)


Pending: TypeAlias = frozenset[Access]


def overlap(a: SmemView, b: SmemView) -> bool:
    if a.allocation != b.allocation:
        first, second = sorted((a.allocation, b.allocation), key=lambda allocation: allocation.offset)
        return second.offset < first.offset + first.bytes
    spans = zip(a.origin, a.extents, b.origin, b.extents, strict=True)
    return all(start < other + size and other < start + extent for start, extent, other, size in spans)


def _is_refilled(view: SmemView, channel: ir.Value) -> bool:
    """Whether the channel's copies, or the stores between its acquires and commits, cover `view`."""
    producers = users(channel)
    for acquire in [op for op in producers if isinstance(op, tile.Acquire)]:
        ops = list(acquire.operation.block.operations)
        producers += takewhile(lambda op: not isinstance(op, tile.Commit), ops[ops.index(acquire) :])
    columns = set(range(view.origin[1], view.origin[1] + view.extents[1]))
    for part in (part for op in producers for part in smem_writes(op) if part.allocation == view.allocation):
        if part.origin[0] <= view.origin[0] <= part.origin[0] + part.extents[0] - view.extents[0]:
            columns -= set(range(part.origin[1], part.origin[1] + part.extents[1]))
    return not columns


def needs_proxy_fence(written: Iterable[SmemView], async_reads: list[SmemView]) -> bool:
    return any(
        view.allocation == read.allocation and overlap(view, read) for view in written for read in async_reads
    )


def async_proxy_reads(kernel: ir.OpView) -> list[SmemView]:
    """What wgmma, tcgen05 or TMA reads. They see ordinary stores only after a proxy fence."""
    return [
        view
        for op in walk(kernel)
        if (isinstance(op, tile.Mma) and op.instruction == WGMMA)
        or isinstance(op, tile.TmemMma)
        or (isinstance(op, tile.Copy) and op.engine == "tma")
        for view in smem_reads(op)
    ]


@compiler_pass("insert-barriers")
def insert_barriers(module: ir.OpView, target: Target) -> None:
    """Put a barrier between any two accesses of a role that touch the same bytes, if one writes."""
    for kernel in tile.kernels(module):
        # A ring's slot reaches other roles through a commit, which has a fence of its own.
        outside_rings = [view for view in async_proxy_reads(kernel) if view.item is None]
        for scope in scopes_in(kernel):
            sweep = _Sweep(async_proxy_reads(scope.op) + outside_rings)
            pending = sweep.visit(body_of(scope.op), frozenset())
            if any(access.kind == "tma store" for access in pending):
                with ir.InsertionPoint(body_of(scope.op)), scope.op.location:
                    tile.TmaStoreWait.build()


@dataclass(frozen=True)
class _Sweep:
    async_reads: list[SmemView]
    accesses: Callable[[ir.OpView], list[Access]] = field(default_factory=lambda: cache(_accesses))
    """A loop is swept twice, and so an inner one four times."""

    def visit(self, block: ir.Block, pending: Pending) -> Pending:
        for op in list(block.operations):
            if isinstance(op, Op):
                pending = self._after(op, self._guard(op, pending))
            elif len(op.regions):
                pending = through(op, self._before_loop(op, pending), self.visit)
        return pending

    def _before_loop(self, op: ir.OpView, pending: Pending) -> Pending:
        """A loop that only reads needs its barrier once, and not in every iteration."""
        inner = walk(op) if name_of(op) == "scf.for" else []
        accesses = [access for each in inner for access in self.accesses(each)]
        is_ordered = any(isinstance(each, tile.Barrier | tile.ChannelOp) for each in inner)
        if is_ordered or any(access.writes for access in accesses):
            return pending
        if not any(access.conflicts_with(earlier) for access in accesses for earlier in pending):
            return pending
        with ir.InsertionPoint(op), op.location:
            return self._after(tile.Barrier.build(), pending)

    def _guard(self, op: ir.OpView, pending: Pending) -> Pending:
        """Inserts what must come before `op`."""
        conflicts = {
            earlier for access in self.accesses(op) for earlier in pending if access.conflicts_with(earlier)
        }
        if isinstance(op, tile.Release):
            outbound = {access for access in pending if access.kind == "tma store"}
            conflicts = {a for a in outbound if a.view.item is not None or _is_refilled(a.view, op.channel)}
        if conflicts:
            with ir.InsertionPoint(op), op.location:
                if any(access.kind == "tma store" for access in conflicts):
                    pending = self._after(tile.TmaStoreWait.build(), pending)
                pending = self._after(tile.Barrier.build(), pending)
        return pending

    def _after(self, op: ir.OpView, pending: Pending) -> Pending:
        match op:
            case tile.Barrier():
                written = [access for access in pending if access.writes]
                if any(access.kind == "cp.async" for access in written):
                    op.waits_cp_async = True
                if needs_proxy_fence((access.view for access in written), self.async_reads):
                    op.needs_proxy_fence = True
                return frozenset(a for a in pending if a.kind in ("tma store", "async mma"))
            case tile.Wait():
                # A producer refills memory only after all its consumers have released it.
                kept = (a for a in pending if a.view.item is not None or not _is_refilled(a.view, op.channel))
                return frozenset(kept)
            case tile.TmaStoreWait():
                return frozenset(replace(a, kind="read") if a.kind == "tma store" else a for a in pending)
            case tile.MmaWait():
                running = {access for access in pending if access.kind == "async mma"}
                finished = {replace(access, kind="read") for access in running}
                return (pending if op.pending else pending - running) | finished
        return pending | set(self.accesses(op))


def _accesses(op: ir.OpView) -> list[Access]:
    if isinstance(op, tile.Copy):
        if op.channel is not None or op.is_prefetch:
            return []
        return [Access("cp.async" if op.is_inbound else "tma store", SmemView.of(op.shared), op)]
    if isinstance(op, tile.Store) and op.is_prefetch:
        return []
    is_async = isinstance(op, tile.Mma) and op.is_async
    reads = [Access("async mma" if is_async else "read", view, op) for view in smem_reads(op)]
    return reads + [Access("store", view, op) for view in smem_writes(op)]
