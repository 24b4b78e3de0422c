"""Decides how shared memory is arranged, and which engine carries each copy."""

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import find, producer, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.alignment import aligned_run
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Digit, Layout, SmemLayout
from tilegate.dialect.tile.types import shape_of
from tilegate.passes.layout.scopes import Scope, ancestors, scopes, smem_reads, smem_writes
from tilegate.passes.manager import compiler_pass

WORD_BYTES = 4
RAGGED_AXES = 2
"""Axes that a tensor map spends on letting each copy bring its own last row."""


@compiler_pass("choose-swizzles")
def choose_swizzles(module: ir.OpView, target: Target) -> None:
    """Give each matrix in shared memory the widest swizzle that its rows allow."""
    views = [view for op in walk(module) for view in smem_reads(op) + smem_writes(op)]
    # A swizzle avoids bank conflicts among eight rows. Where fewer are used at a time, it only costs.
    tall = {view.allocation for view in views if view.extents[ROWS] >= SmemLayout.PERIOD_ROWS}
    for allocation in tall:
        choose_swizzle(allocation)
    # Each lane reads a long run of a dot's vector, which would start in the same bank as its neighbours'.
    for load in (producer(dot.vector) for dot in find(module, tile.Dot)):
        for allocation in (view.allocation for view in (smem_reads(load) if load else ())):
            if allocation.layout.shape[ROWS] == 1 and allocation.layout.pitch % SmemLayout.SWIZZLES[0] == 0:
                allocation.swizzle_bytes = SmemLayout.SWIZZLES[0]
    for mma in find(module, tile.TmemMma):
        for scales in mma.scales:
            SmemView.of(scales).allocation.holds_scales = True


def choose_swizzle(allocation: tile.SmemAlloc) -> None:
    rows, columns = shape_of(allocation.result)
    row_bytes = columns * dtype_of(allocation.result).bytes
    if rows % SmemLayout.PERIOD_ROWS == 0:
        allocation.swizzle_bytes = next((width for width in SmemLayout.SWIZZLES if row_bytes % width == 0), 0)


@compiler_pass("choose-copy-engines")
def choose_copy_engines(module: ir.OpView, target: Target) -> None:
    """Prefer TMA, then cp.async, then loads and stores through registers."""
    for kernel in tile.kernels(module):
        for hint in find(kernel, tile.Prefetch):
            _share_out(hint, kernel, target)
    for scope in scopes(module):
        for copy in find(scope.op, tile.Copy):
            if target.has_tma and not copy.without_tma and _suits_tma(copy, scope, target):
                copy.engine = "tma"
                if copy.window.gathered_rows is not None:
                    issuers = shape_of(copy.source)[ROWS] // target.tma_gather_rows
                    copies = Digit(scope.warps * target.lanes // issuers)
                    copy.threads = str(Layout.of([Digit(issuers, ROWS, target.tma_gather_rows), copies]))
            elif target.has_cp_async and copy.is_inbound and _is_vectorizable(copy):
                copy.engine = "cp.async"
                copy.threads = str(_copy_layout(copy, scope, target))
            elif copy.channel is not None and _is_vectorizable(copy, WORD_BYTES):
                # Single words are slow, but through registers the role would wait for each item's.
                copy.engine = "cp.async"
                copy.threads = str(_copy_layout(copy, scope, target, WORD_BYTES))
            else:
                with ir.InsertionPoint(copy), copy.location:
                    tl.Matrix(copy.destination).store(tl.Matrix(copy.source).load())
                copy.erase()


def _share_out(hint: tile.Prefetch, kernel: ir.OpView, target: Target) -> None:
    """Outside the roles, the whole block prefetches."""
    if not target.has_cp_async:
        hint.erase()
        return
    role = next((op for op in ancestors(hint) if isinstance(op, tile.Role)), None)
    warps = role.warps if role else tile.kernel_facts(kernel)["warps"]
    hint.threads = str(Layout.blocked((shape_of(hint.source)[ROWS], 1), 1, target.lanes, warps))


def _is_vectorizable(copy: tile.Copy, vector_bytes: int = SmemLayout.VECTOR_BYTES) -> bool:
    view, dtype = SmemView.of(copy.shared), dtype_of(copy.source)
    row_sizes = (aligned_run(copy.window), view.origin[COLUMNS], view.allocation.layout.shape[COLUMNS])
    is_verbatim = dtype == dtype_of(copy.destination) and not view.is_transposed
    return is_verbatim and all(size * dtype.bytes % vector_bytes == 0 for size in row_sizes)


def _suits_tma(copy: tile.Copy, scope: Scope, target: Target) -> bool:
    """A load must complete on a channel. Stores gain only where a role can go on meanwhile."""
    window, view = copy.window, SmemView.of(copy.shared)
    layout = view.allocation.layout
    multicast_blocks = tile.cluster_size(copy) if copy.multicast else 1
    axes = len(window.extents) + (0 if window.stop is None else RAGGED_AXES)
    return (
        (copy.channel is not None if copy.is_inbound else scope.is_role)
        and _is_vectorizable(copy)
        and window.row_axis is not None
        and window.paged_axis is None
        and (window.gathered_rows is None or _suits_tma_gather(copy, target))
        and axes <= target.tma_max_rank
        and view.shape[ROWS] <= target.tma_max_box_rows * multicast_blocks
        and view.shape[ROWS] % (layout.PERIOD_ROWS * multicast_blocks) == 0
        and layout.swizzle_bytes > 0
        and view.origin[ROWS] % layout.PERIOD_ROWS == 0
        and view.origin[COLUMNS] % layout.panel_columns == view.shape[COLUMNS] % layout.panel_columns == 0
    )


def _suits_tma_gather(copy: tile.Copy, target: Target) -> bool:
    """Each lane of one warp asks for a few rows of a matrix."""
    is_plain_load = copy.is_inbound and not copy.multicast and len(copy.window.extents) == 2
    return (
        target.tma_gather_rows > 0
        and is_plain_load
        and target.tma_gather_rows * target.lanes % shape_of(copy.source)[ROWS] == 0
    )


def _copy_layout(
    copy: tile.Copy, scope: Scope, target: Target, vector_bytes: int = SmemLayout.VECTOR_BYTES
) -> Layout:
    """Neighbouring lanes take one cache line of a row; if they took more, each would track more rows."""
    (rows, columns), element_bytes = shape_of(copy.source), dtype_of(copy.source).bytes
    line = target.cache_line_bytes // element_bytes
    shape = (rows, line if columns % line == 0 else columns)
    return Layout.blocked(shape, vector_bytes // element_bytes, target.lanes, scope.warps)
