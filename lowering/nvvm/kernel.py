"""An NVIDIA kernel's prologue, which under programmatic dependent launch overlaps the kernel before."""

from functools import partial
from itertools import takewhile

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, find, name_of, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.types import space_of
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.addresses import locate
from tilegate.lowering.gpu.thread import Thread
from tilegate.lowering.nvvm import inline_ptx
from tilegate.lowering.nvvm.host_scalars import HostScalars
from tilegate.lowering.nvvm.thread import NvidiaThread
from tilegate.passes.layout.registers import launch_registers


def body(kernel: ir.OpView, common: Thread) -> None:
    lowered, registers = ir.InsertionPoint.current.block, launch_registers(kernel, common.target)
    thread = NvidiaThread(**vars(common), launch_registers=registers, host=HostScalars(lowered))
    ops = list(body_of(kernel).operations)
    settled = {body_of(kernel).arguments[place] for place in tile.kernel_facts(kernel).get("settled", ())}
    prologue = list(takewhile(partial(_is_independent, settled=settled), ops))
    if not any(map(_gains_by_starting_early, prologue)):
        prologue = []
    thread.lower(prologue)
    if thread.target.has_dependent_launch:
        inline_ptx.emit("griddepcontrol.wait;")
    if not find(kernel, tile.LaunchDependents):
        launch_dependents(kernel, thread)
    thread.lower(ops[len(prologue) :])
    is_safe = _touches_nothing(prologue) and len(thread.passed_maps) == len(thread.tensor_maps)
    tile.record_facts(
        lowered.owner,
        host_scalars=thread.host.formulas or None,
        passed_maps=thread.passed_maps or None,
        may_follow_anything=(is_safe and thread.target.has_dependent_launch) or None,
    )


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
    set_up = tile.MakeTensorMap | tile.TmemReserve | tile.Channel | tile.LaunchDependents
    return any(isinstance(each, set_up | tile.Prefetch | tile.Read | tile.Load) for each in (op, *walk(op)))


def _touches_nothing(prologue: list[ir.OpView]) -> bool:
    """Nor lets the next kernel start, whose own prologue may read the inputs."""
    ops = (each for op in prologue for each in (op, *walk(op)))
    return not any(isinstance(op, tile.Read | tile.Load | tile.LaunchDependents) for op in ops)


def _is_independent(op: ir.OpView, settled: set[ir.Value]) -> bool:
    """Of the kernel before. A prefetch is, whatever that writes, since L2 is coherent."""
    match op:
        case tile.Peek():
            return True
        case tile.Read():
            return op.buffer in settled
        case tile.Load():
            return space_of(op.source) == "window" and tile.window_of(op.source).buffer in settled
        case tile.Store() | tile.Copy() | tile.Role():
            return False
    inner = (each for region in op.regions for block in region.blocks for each in block.operations)
    return name_of(op) != "func.return" and all(_is_independent(each, settled) for each in inner)
