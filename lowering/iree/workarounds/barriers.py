"""Leaves out the barrier after a command that turns out to be empty.

IREE skips such a command. In a CUDA graph its barrier then becomes a node that depends on nothing,
and all that follows runs beside all that went before.
"""

from itertools import pairwise

from iree.compiler import ir
from iree.compiler.dialects import hal  # noqa: F401  (it gives the operands their names)

from tilegate.dialect.ir.ops import body_of, create, name_of, symbol, walk

_BARRIER, _BARRIER_UNLESS_EMPTY = "hal.command_buffer.execution_barrier", "barrier_unless_empty"
_EXTENTS = {
    "hal.command_buffer.dispatch": "workgroup_x",
    "hal.command_buffer.copy_buffer": "length",
    "hal.command_buffer.fill_buffer": "length",
    "hal.command_buffer.update_buffer": "length",
}
# A call, since a branch at each of a model's thousand commands would be slow to compile.
_FUNCTION = f"""
util.func private @{_BARRIER_UNLESS_EMPTY}(%commands: !hal.command_buffer, %extent: index)
    attributes {{inlining_policy = #util.inline.never}} {{
  %zero = arith.constant 0 : index
  %has_run = arith.cmpi ne, %extent, %zero : index
  scf.if %has_run {{
    {_BARRIER}<%commands : !hal.command_buffer>
        source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer") flags("None")
  }}
  util.return
}}
"""


def fix_barriers(module: ir.OpView) -> None:
    """After IREE's HAL phase, where a barrier follows each command."""
    ops = [op for op in walk(module) if name_of(op) in (*_EXTENTS, _BARRIER)]
    pairs = [(op, after) for op, after in pairwise(ops) if name_of(op) != _BARRIER == name_of(after)]
    for command, barrier in pairs:
        operands = [barrier.operands[0], getattr(command, _EXTENTS[name_of(command)])]
        with ir.InsertionPoint(barrier):
            create("util.call", operands, callee=ir.FlatSymbolRefAttr.get(_BARRIER_UNLESS_EMPTY))
        barrier.erase()
    template = ir.Module.parse(_FUNCTION).operation.opview
    symbol(template, _BARRIER_UNLESS_EMPTY).clone(ip=ir.InsertionPoint(body_of(module)))
