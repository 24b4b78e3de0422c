"""Places matrices and barriers in shared memory, reusing what is no longer needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import error_at, find, name_of, parent_of, symbol_name, walk
from tilegate.dialect.ir.sizes import round_up
from tilegate.dialect.targets import KIB, Target
from tilegate.passes.layout.scopes import ancestors, scopes_in, smem_reads, smem_writes
from tilegate.passes.manager import compiler_pass

SmemOp: TypeAlias = tile.SmemAlloc | tile.Channel | tile.MakeTensorMap | tile.TmemReserve


@dataclass(frozen=True)
class Chunk:
    size: int
    alignment: int
    owner: int | None = None
    """Only chunks of one owner can share memory, since owners run side by side."""
    lifetime: range = range(0)

    def clashes_with(self, other: "Chunk") -> bool:
        if self.owner is None or self.owner != other.owner:
            return True
        return self.lifetime.start < other.lifetime.stop and other.lifetime.start < self.lifetime.stop


def place(chunks: Sequence[Chunk]) -> list[int]:
    """An offset for each chunk. Placing the most aligned and largest first leaves the fewest gaps."""
    return first_fit(
        chunks, sorted(range(len(chunks)), key=lambda i: (-chunks[i].alignment, -chunks[i].size))
    )


def first_fit(chunks: Sequence[Chunk], order: Sequence[int]) -> list[int]:
    """In that order, each chunk takes the lowest offset that is free."""
    offsets: dict[int, int] = {}
    for index in order:
        chunk, offset = chunks[index], 0
        for other in sorted(offsets, key=offsets.__getitem__):
            if chunk.clashes_with(chunks[other]) and offsets[other] < offset + chunk.size:
                offset = max(offset, round_up(offsets[other] + chunks[other].size, chunk.alignment))
        offsets[index] = offset
    return [offsets[index] for index in range(len(chunks))]


@compiler_pass("plan-shared-memory")
def plan_shared_memory(module: ir.OpView, target: Target) -> None:
    """Give every allocation and channel its offset."""
    for kernel in tile.kernels(module):
        needed = allocate_smem(kernel)
        if excess := smem_excess(needed, target):
            note = "; ".join(tile.kernel_facts(kernel)["memory"])
            message = f"{symbol_name(kernel)} {excess}"
            raise error_at(kernel, message, note=note, help="use smaller tiles or narrower heads")
        if target.has_dependent_launch and tile.kernel_facts(kernel).get("per_sm") == 1:
            # Blocks that start early would otherwise pile up on the SMs that are free first.
            tile.record_facts(kernel, smem_bytes=max(needed, target.smem_bytes // 2 + KIB))


def allocate_smem(kernel: ir.OpView) -> int:
    """Returns the bytes that the kernel needs, however many they are."""
    for scope in scopes_in(kernel):
        for allocation in find(scope.op, tile.SmemAlloc) if scope.warpgroups > 1 else ():
            allocation.warpgroups = scope.warpgroups
    offsets = plan(kernel)
    for op, offset in offsets.items():
        op.offset = offset
    notes = [f"{_label(op)}: {op.bytes} B at {op.offset}" for op in sorted(offsets, key=offsets.__getitem__)]
    tile.record_facts(kernel, smem_bytes=planned_bytes(offsets), memory=notes)
    return planned_bytes(offsets)


def smem_excess(needed: int, target: Target) -> str | None:
    if needed <= target.smem_bytes:
        return None
    return f"needs {needed} B of shared memory; {target.name} has {target.smem_bytes} B"


def plan(kernel: ir.OpView, without: Sequence[tile.SmemAlloc] = ()) -> dict[SmemOp, int]:
    chunks: dict[SmemOp, Chunk] = {}
    chunks.update({op: Chunk(op.bytes, op.layout.alignment) for op in find(kernel, tile.SmemAlloc)})
    chunks.update({op: Chunk(op.bytes, op.BARRIER_BYTES) for op in find(kernel, tile.Channel)})
    chunks.update({op: Chunk(op.bytes, op.bytes) for op in find(kernel, tile.MakeTensorMap)})
    chunks.update({op: Chunk(op.bytes, op.bytes) for op in find(kernel, tile.TmemReserve)})
    for owner, scope in enumerate(scopes_in(kernel)):
        if scope.warpgroups > 1:  # they run side by side, so what one has freed another may still use
            continue
        for op, lifetime in _lifetimes(scope.op).items():
            chunks[op] = Chunk(op.bytes, op.layout.alignment, owner, lifetime)
    for op in without:
        del chunks[op]
    return dict(zip(chunks, place(list(chunks.values())), strict=True))


def planned_bytes(offsets: dict[SmemOp, int]) -> int:
    return max((offset + op.bytes for op, offset in offsets.items()), default=0)


def _label(op: SmemOp) -> str:
    if isinstance(op, tile.TmemReserve):
        return f"the address of {op.columns} columns of tensor memory"
    if isinstance(op, tile.MakeTensorMap):
        return f"tensor map {op.index}"
    return f"{op.label} barriers" if isinstance(op, tile.Channel) else op.label


def _lifetimes(scope: ir.OpView) -> dict[tile.SmemAlloc, range]:
    """From first to last use, in program order, of the allocations that a scope makes itself."""
    ops = walk(scope)
    position = {op: index for index, op in enumerate(ops)}
    uses: dict[tile.SmemAlloc, list[int]] = {op: [] for op in ops if isinstance(op, tile.SmemAlloc)}
    ends = {op: position[op] + len(walk(op)) for op in ops if name_of(op) == "scf.for"}
    for index, op in enumerate(ops):
        for view in smem_reads(op) + smem_writes(op):
            if view.allocation not in uses:
                continue
            # Memory made outside a loop must survive from one iteration to the next.
            moments, outer = [index], set(ancestors(view.allocation))
            if isinstance(op, tile.Mma) and op.is_async:
                wait = _finishing_wait(op, ops[index:])
                moments.append(position[wait] if wait else len(ops))
                outer &= set(ancestors(wait)) if wait else set()
            for loop in ends.keys() & set(ancestors(op)) - outer:
                moments += [position[loop], ends[loop]]
            uses[view.allocation] += moments
    return {op: range(min(moments), max(moments) + 1) for op, moments in uses.items() if moments}


def _finishing_wait(mma: tile.Mma, later: list[ir.OpView]) -> tile.MmaWait | None:
    """The first that is sure to run, unlike one in a condition or a loop of its own."""
    around = list(ancestors(mma))
    waits = (op for op in later if isinstance(op, tile.MmaWait) and not op.pending)
    return next((wait for wait in waits if parent_of(wait) in around), None)
