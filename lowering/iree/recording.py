"""Splits the host program into a function that records its commands, and one that replays them.

IREE's stream dialect cannot hand out a command buffer, so this happens after its HAL phase.
"""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect.ir.ops import body_of, create, name_of, symbol, walk
from tilegate.lowering.iree.tools import run_tool
from tilegate.lowering.iree.workarounds.barriers import fix_barriers
from tilegate.runtime.plan import ENTRY, RECORD, REPLAY

_RUN = """
util.func private @{record}({parameters}) -> !hal.command_buffer
util.func public @{run}({parameters}) {{
  %commands = util.call @{record}({arguments}) : ({types}) -> !hal.command_buffer
  util.call @{replay}(%commands) : (!hal.command_buffer) -> ()
  util.return
}}
util.func public @{replay}(%commands: !hal.command_buffer) {{
  %first = arith.constant 0 : index
  %any = arith.constant -1 : i64
  %forever = arith.constant -1 : i32
  %now = util.null : !hal.fence
  %device = hal.devices.get %first : !hal.device
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device>
      affinity(%any) wait(%now) signal(%done) commands(%commands) flags("None")
  %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "a kernel failed"
  util.return
}}
"""


def compile_with_recording(module: ir.OpView, flags: Sequence[str], is_for_gpu: bool) -> bytes:
    """The .vmfb of our stage "hal"."""
    phases = ["--compile-from=stream", "--compile-to=hal", "--emit-mlir-bytecode"]
    lowered = ir.Module.parse(run_tool("iree-compile", module, [*flags, *phases])).operation.opview
    with module.location:
        _split_entry(lowered)
        if is_for_gpu:
            fix_barriers(lowered)
    return run_tool("iree-compile", lowered, [*flags, "--compile-from=hal"])


def _split_entry(module: ir.OpView) -> None:
    functions = (op for op in body_of(module).operations if name_of(op) == "util.func")
    if not any(function.attributes["sym_name"].value == ENTRY for function in functions):
        return
    record = symbol(module, ENTRY)
    ends = [op for op in walk(record) if name_of(op) == "hal.command_buffer.finalize"]
    if len(ends) != 1:
        return  # IREE makes no command buffer for nothing, or for a lone copy
    commands, types = ends[0].operands[0], [argument.type for argument in body_of(record).arguments]
    commands.owner.attributes["modes"] = ir.Attribute.parse("0 : i32")  # no longer OneShot

    last_block = list(record.regions[0].blocks)[-1]
    while (op := last_block.operations[len(last_block.operations) - 1]) != ends[0]:
        op.erase()
    with ir.InsertionPoint(last_block):
        create("util.return", [commands])

    template = _parse_run(types)
    run = symbol(template, ENTRY).clone(ip=ir.InsertionPoint(record))
    symbol(template, REPLAY).clone(ip=ir.InsertionPoint(record))
    if "iree.reflection" in record.attributes:
        run.attributes["iree.reflection"] = record.attributes["iree.reflection"]
        del record.attributes["iree.reflection"]
    record.attributes["sym_name"] = ir.StringAttr.get(RECORD)
    record.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, [commands.type]))
    record.attributes["inlining_policy"] = ir.Attribute.parse("#util.inline.never")


def _parse_run(types: Sequence[ir.Type]) -> ir.OpView:
    names = [f"%argument{number}" for number in range(len(types))]
    text = _RUN.format(
        run=ENTRY,
        record=RECORD,
        replay=REPLAY,
        parameters=", ".join(f"{name}: {kind}" for name, kind in zip(names, types, strict=True)),
        arguments=", ".join(names),
        types=", ".join(map(str, types)),
    )
    return ir.Module.parse(text).operation.opview
