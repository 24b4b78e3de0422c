"""Lowers copies by `cp.async`, and prefetches into L2."""

from math import gcd

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect import tile
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile import SmemView
from tilegate.dialect.tile.alignment import aligned_run
from tilegate.dialect.tile.layout import ROWS, Layout, SmemLayout
from tilegate.dialect.tile.types import shape_of
from tilegate.dialect.tile.values import Value, as_value, minimum, where
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.addresses import SmemAddresses, WindowAddresses
from tilegate.lowering.gpu.load_store import window_runs
from tilegate.lowering.gpu.thread import Thread, both, provided
from tilegate.lowering.nvvm import inline_ptx
from tilegate.lowering.nvvm.inline_ptx import smem_address

LINE_BYTES = 128


def copy(op: tile.Copy, thread: Thread) -> None:
    layout = Layout.parse(op.threads)
    destination = SmemAddresses(SmemView.of(op.destination), layout, thread)
    with provided(thread.holds_first_copy(layout)):
        for run, source, is_inside in window_runs(op.window, layout, thread):
            _cp_async(destination.pointer(run[0]), source, is_inside, len(run) * dtype_of(op.source).bytes)


def _cp_async(destination: ir.Value, source: ir.Value, is_inside: Value | None, size: int) -> None:
    """Starts to copy 4 or 16 bytes, or to write zeros without reading.

    Inline, since the dialect's op cannot ask L2 to fetch the rest of the line.
    """
    caches = "cg" if size == SmemLayout.VECTOR_BYTES else "ca"  # only whole vectors can bypass L1
    read = as_value(size) if is_inside is None else where(is_inside, size, 0)
    operands = [smem_address(destination), source, read.ir]
    inline_ptx.emit(f"cp.async.{caches}.shared.global.L2::128B [$0], [$1], {size}, $2;", operands)


def wait_all() -> None:
    nvvm.CpAsyncCommitGroupOp()
    nvvm.CpAsyncWaitGroupOp(0)


def prefetch(op: tile.Prefetch, thread: Thread) -> None:
    """Threads that have the same row share out its lines. It need not start on one.

    Bulk prefetches are slower: a warp issues those of its lanes one after another, in 1400 cycles.
    """
    layout, (rows, columns), window = Layout.parse(op.threads), shape_of(op.source), tile.window_of(op.source)
    addresses = WindowAddresses(window, layout, thread)
    vector = gcd(aligned_run(window) * addresses.element_bytes, SmemLayout.VECTOR_BYTES)
    last = columns * addresses.element_bytes - vector
    lines, sharers = ceil_div(last, LINE_BYTES) + 1, layout.threads // layout.span(ROWS)
    for row in layout.offsets(ROWS, rows):
        pointer, is_inside = addresses.row(row)
        for first in range(0, lines, sharers):
            line = thread.number // layout.span(ROWS) + first
            with provided(both(is_inside, line < lines if first + sharers > lines else None)):
                address = llvm.advance(pointer, minimum(line * LINE_BYTES, last))
                inline_ptx.emit("prefetch.global.L2 [$0];", [address])
