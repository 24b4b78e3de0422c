"""An NVIDIA kernel's prologue, which under programmatic dependent launch overlaps the kernel before."""

from itertools import takewhile

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, find, name_of, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.addresses import locate
from tilegate.lowering.gpu.thread import Thread
from tilegate.lowering.nvvm import inline_ptx
from tilegate.lowering.nvvm.thread import NvidiaThread
from tilegate.passes.layout.registers import launch_registers


def body(kernel: ir.OpView, common: Thread) -> None:
    thread = NvidiaThread(**vars(common), launch_registers=launch_registers(common.warps, common.target))
    ops = list(body_of(kernel).operations)
    prologue = list(takewhile(_is_independent, ops))
    while prologue and not _gains_by_starting_early(prologue[-1]):
        prologue.pop()
    thread.lower(prologue)
    if thread.target.has_dependent_launch:
        inline_ptx.emit("griddepcontrol.wait;")
    if not find(kernel, tile.LaunchDependents):
        launch_dependents(kernel, thread)
    thread.lower(ops[len(prologue) :])


def launch_dependents(op: ir.OpView, thread: Thread) -> None:
    if thread.target.has_dependent_launch:
        inline_ptx.emit("griddepcontrol.launch_dependents;")


def peek(op: tile.Peek, thread: Thread) -> ir.Value:
    """Past L1, where a stale line would be found again after the wait."""
    dtype = dtype_of(op.buffer)
    pointer, is_inside = locate(thread.buffer(op.buffer), dtype.bytes, list(map(thread.scalar, op.indices)))
    load = f"ld.volatile.global.b{dtype.bits} $0, [$1];"
    return llvm.zero_unless(is_inside, lambda: inline_ptx.emit(load, [pointer], outputs=[dtype.mlir]))[0]


def _gains_by_starting_early(op: ir.OpView) -> bool:
    set_up = tile.MakeTensorMap | tile.TmemReserve | tile.Channel | tile.Prefetch
    return any(isinstance(each, set_up) for each in (op, *walk(op)))


def _is_independent(op: ir.OpView) -> bool:
    """Of the kernel before. A prefetch is, whatever that writes, since L2 is coherent."""
    accesses = (tile.Read, tile.Load, tile.Store, tile.Copy, tile.Role, tile.LaunchDependents)
    return not any(type(each) in accesses for each in (op, *walk(op))) and name_of(op) != "func.return"
