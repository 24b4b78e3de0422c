"""Works out what each commit publishes, and the arrival counts of each channel's full and empty barriers."""

from math import prod

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import error_at, find, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.layout import ROWS
from tilegate.dialect.tile.types import shape_of
from tilegate.passes.layout.barriers import async_proxy_reads, needs_proxy_fence
from tilegate.passes.layout.releases import fence_releases
from tilegate.passes.layout.scopes import Scope, scopes_in, smem_writes
from tilegate.passes.manager import compiler_pass


@compiler_pass("count-arrivals")
def count_arrivals(module: ir.OpView, target: Target) -> None:
    """Derive each channel's barriers from what the roles do with it."""
    for kernel in tile.kernels(module):
        async_reads = async_proxy_reads(kernel)
        published = {op for commit in find(kernel, tile.Commit) for op in _describe(commit, async_reads)}
        for copy in find(kernel, tile.Copy):
            if copy.channel is not None and copy not in published:
                raise error_at(copy, "no commit follows this copy at the same level of loops and conditions")
            if copy.multicast_blocks > 1:
                tile.channel_of(copy).multicast_blocks = copy.multicast_blocks
        for scope in scopes_in(kernel):
            fence_releases(scope)
            for channel in find(kernel, tile.Channel):
                _add_arrivals(channel, scope, target)


def _describe(commit: tile.Commit, async_reads: list[SmemView]) -> list[tile.Copy]:
    """An item is what its role wrote since acquiring it, or else since the channel's last commit."""
    before: list[ir.OpView] = []
    for op in commit.operation.block.operations:
        if op == commit:
            break
        begins_item = isinstance(op, tile.Acquire | tile.Commit) and op.channel == commit.channel
        before = [] if begins_item else [*before, op]
    copies = [op for op in before if isinstance(op, tile.Copy) and commit.channel in list(op.operands)]
    stores = [inner for op in before for inner in (op, *walk(op)) if isinstance(inner, tile.Store)]
    written = [view for store in stores for view in smem_writes(store)]

    if packing := tile.channel_of(commit).packing:
        _check_packed(commit, packing, copies, written)
    boxes = [copy.source for copy in copies if copy.engine == "tma"]
    commit.tx_bytes = sum(prod(shape_of(box)) * dtype_of(box).bytes for box in boxes)
    commit.has_cp_async = any(copy.engine == "cp.async" for copy in copies)
    commit.has_stores = bool(written) or not copies
    commit.needs_proxy_fence = needs_proxy_fence(written, async_reads)
    tile.channel_of(commit).carries_stores |= bool(written)
    return copies


def _check_packed(
    commit: tile.Commit, packing: tile.PackedRing, copies: list[tile.Copy], written: list[SmemView]
) -> None:
    """Only a tensor map can leave out the missing rows, where the next slot lies."""
    cut = [copy for copy in copies if SmemView.of(copy.shared).loses_rows]
    if len(cut) == 1 and not any(view.loses_rows for view in written):
        view, window = SmemView.of(cut[0].shared), cut[0].window
        is_box = cut[0].engine == "tma" and not (cut[0].multicast or window.stop or window.gathered_rows)
        top, bottom = view.origin[ROWS], view.origin[ROWS] + view.shape[ROWS]
        if is_box and top < packing.least and bottom == packing.choices[-1]:
            return
    raise error_at(commit, "one plain TMA copy must fill all the rows that a packed ring may lack")


def _add_arrivals(channel: tile.Channel, scope: Scope, target: Target) -> None:
    uses = [op for op in find(scope.op, tile.ChannelOp) if op.channel == channel.result]
    producers = 1 if channel.round_robin else scope.warpgroups
    if find(scope.op, tile.TmemMma):
        for op in uses:
            op.follows_mma = isinstance(op, tile.Commit | tile.Release)
        channel.full_arrivals += producers * any(isinstance(op, tile.Commit) for op in uses)
        channel.empty_arrivals += scope.warpgroups * any(isinstance(op, tile.Release) for op in uses)
        return
    commits = [op for op in uses if isinstance(op, tile.Commit)]
    for op in commits:  # an arrival for no cp.async or no stores costs little, and keeps the count alike
        op.has_cp_async = any(other.has_cp_async for other in commits)
        op.has_stores = any(other.has_stores for other in commits)
    # One thread arrives for all TMA copies, and each thread for its own cp.async and its stores.
    counts = {
        bool(op.tx_bytes) + scope.warps * target.lanes * (op.has_cp_async + op.has_stores) for op in commits
    }
    if len(counts) > 1:
        raise error_at(commits[-1], f"this role fills the channel {channel.label!r} in different ways")
    channel.full_arrivals += producers * sum(counts)
    consumers = (
        (producers if commits else scope.warpgroups)
        * scope.warps
        * (target.lanes if channel.is_released_by_threads else channel.multicast_blocks)
    )
    channel.empty_arrivals += consumers * any(isinstance(op, tile.Release) for op in uses)
    # Warps that add nothing to an item hold nobody up, so they could sleep through a whole phase.
    if commits and not any(op.has_stores or op.has_cp_async for op in commits):
        for op in uses:
            if isinstance(op, tile.Acquire):
                op.first_warp_only = True
