"""The "hal" stage: executables, and a host program that carries out the launch plan.

To the host an array is just its bytes, so a reshape is nothing. The caller owns all memory, and the
program is one list of commands, in order: IREE neither allocates nor schedules.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import stream

from tilegate.dialect import graph, tile
from tilegate.dialect.ir.dtypes import i1, i32, i64
from tilegate.dialect.ir.ops import MAIN, create, name_of, symbol
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.values import constant
from tilegate.lowering.host.bindings import merge_bindings
from tilegate.lowering.host.plan import Step, plan_launches, steps_of
from tilegate.lowering.host.standalone import build_standalone_entry
from tilegate.lowering.host.workspace import WORKSPACE_ALIGNMENT, slot_bytes
from tilegate.lowering.iree.calls import Commands, compile_calls
from tilegate.lowering.iree.devices import name_device
from tilegate.lowering.iree.executables import wrap_kernels
from tilegate.lowering.iree.indices import Indices
from tilegate.passes.manager import compiler_pass
from tilegate.runtime import saved
from tilegate.runtime.plan import CORES, ENTRY, SCRATCH, Dispatch, Plan

_READ, _READ_AND_WRITE = 1, 3  # #stream.resource_access
_WRONG_PHASE = "this module needs --compile-from=stream"
"""IREE's stream phase silently drops our commands. A compile from the start stops before it gets there,
and one from a phase in between gives a module that fails when it runs."""
_NO_PIPELINE = f'#util.preprocessing_pipeline<"{_WRONG_PHASE}">'


class Memory(NamedTuple):
    resource: ir.Value
    length: ir.Value


@compiler_pass("build-host-program")
def build_host_program(module: ir.OpView, target: Target) -> None:
    """Replace @main by a function that dispatches its launches, and IREE's kernels for its calls."""
    main = symbol(module, MAIN)
    plan, steps = plan_launches(main, target), steps_of(main)
    names = [*(entry.name for entry in plan.symbols), CORES]
    if target.is_gpu:
        plan = merge_bindings(module, plan)
    written = {step.kernel: _outputs(step) for step in steps if isinstance(step, tile.Launch)}
    name_device(module, target)
    with ir.InsertionPoint(main), main.location:
        commands = compile_calls(module, [s for s in steps if isinstance(s, graph.Call)], names, target)
        _build_scratch_entry(names, commands)
        _build_entry(plan, names, steps, written, commands)
        if not target.is_gpu:
            build_standalone_entry(plan)
    main.erase()
    if target.is_gpu:
        wrap_kernels(module, plan.dispatches, target)


def _outputs(launch: tile.Launch) -> int:
    return int(tile.kernel_facts(launch.function)["outputs"])


def _function(name: str, parameters: list[ir.Type], results: list[ir.Type], **attributes: Any) -> ir.Block:
    signature = ir.TypeAttr.get(ir.FunctionType.get(parameters, results))
    function = create("util.func", regions=1, sym_name=name, function_type=signature, **attributes)
    return function.regions[0].blocks.append(*parameters)


def _build_scratch_entry(names: Sequence[str], commands: Mapping[graph.Call, Commands]) -> None:
    guard = {"iree.abi.stub": ir.UnitAttr.get(), "preprocessing_pipeline": ir.Attribute.parse(_NO_PIPELINE)}
    body = _function(SCRATCH, [ir.IndexType.get()] * len(names), [ir.IndexType.get()], **guard)
    with ir.InsertionPoint(body):
        indices = Indices(dict(zip(names, body.arguments, strict=True)))
        create(
            "util.return", [reduce(partial(indices.apply, "addi"), _scratch(indices, commands), indices[0])]
        )


def _scratch(indices: Indices, commands: Mapping[graph.Call, Commands]) -> list[ir.Value]:
    """The bytes of each scratch buffer, for what calls compute on the way. They all have the same ones."""
    needs = [each.emit_scalars(list(indices.symbols.values())) for each in dict.fromkeys(commands.values())]
    unit = indices[WORKSPACE_ALIGNMENT]
    longest = (
        reduce(partial(indices.apply, "maxsi"), lengths, unit)
        for lengths in zip_longest(*needs, fillvalue=unit)
    )
    return [create("util.align", [length, unit], [unit.type]).result for length in longest]


def _build_entry(
    plan: Plan,
    names: Sequence[str],
    steps: Sequence[Step],
    written: Mapping[str, int],
    commands: Mapping[graph.Call, Commands],
) -> None:
    buffer_types = [ir.Type.parse("!hal.buffer")] * (plan.own + 1 + len(plan.weights))
    parameters = [ir.IndexType.get()] * len(names) + buffer_types + [i64.mlir] * len(plan.addressed)
    reflection = {"iree.reflection": {saved.SEAL_KEY: saved.BLANK_SEAL, saved.PLAN_KEY: plan.to_json()}}
    body = _function(ENTRY, parameters, [], **reflection)
    with ir.InsertionPoint(body):
        indices = Indices(dict(zip(names, body.arguments, strict=False)))
        indices.derive(plan.derived)
        given = list(body.arguments)[len(names) :]
        outside, places = _import_all(plan, given[: len(buffer_types)], indices, commands)
        halves = dict(zip(plan.addressed, map(_halves, given[len(buffer_types) :]), strict=True))
        scalars = [_scalars(dispatch, indices, halves) for dispatch in plan.dispatches]
        zero, (resources, lengths) = indices[0], zip(*outside, strict=True)
        timepoint = ir.Type.parse("!stream.timepoint")
        execute = stream.CmdExecuteOp(timepoint, resources, lengths)
        region = execute.regions[0].blocks.append(*(resource.type for resource in resources))
        inside = list(map(Memory, region.arguments, lengths))
        scratch = inside[max(places.values()) + 1 :]
        dispatches, calls = zip(plan.dispatches, scalars, strict=True), iter(plan.calls)
        with ir.InsertionPoint(region):
            for step in steps:
                if isinstance(step, graph.Call):
                    used = [inside[places[number]] for number in next(calls).buffers]
                    commands[step].emit([memory.resource for memory in used + scratch])
                    continue
                dispatch, (blocks, *constants) = next(dispatches)
                with step.location:
                    used = [inside[places[number]] for number in dispatch.buffers]
                    _dispatch(dispatch.kernel, blocks, constants, used, written[dispatch.kernel], zero)
            create("stream.yield")
        # Only a use of the memory keeps the wait.
        done = stream.TimepointAwaitOp([resources[-1].type], resources[-1:], lengths[-1:], execute.result)
        create("util.optimization_barrier", done.results, [done.result.type])
        if any(name_of(op) == "stream.cmd.dispatch" for op in region.operations):
            _fail_if_dropped(execute.result)
        create("util.return")


def _fail_if_dropped(timepoint: ir.Value) -> None:
    """The timepoint of no commands becomes a null fence."""
    kind = ir.Type.parse("!hal.fence")
    fences = [
        create("stream.timepoint.export", [timepoint], [kind]).result,
        create("util.null", [], [kind]).result,
    ]
    is_null = create("util.cmp.eq", fences, [i1.mlir]).result
    create("util.status.check_ok", create("arith.extui", [is_null], [i32.mlir]).results, message=_WRONG_PHASE)


def _import_all(
    plan: Plan, given: list[ir.Value], indices: Indices, commands: Mapping[graph.Call, Commands]
) -> tuple[list[Memory], dict[int, int]]:
    """Each resource, with the scratch last, and for each buffer the resource that holds it."""
    buffers, workspace = plan.buffers, given.pop(plan.own)
    whole = [*range(plan.own), *range(len(buffers) - len(plan.weights), len(buffers))]
    resources = [_import(buffer, indices[buffers[n].bytes]) for n, buffer in zip(whole, given, strict=True)]
    offset = indices[0]
    for length in [*(indices[length] for length in slot_bytes(plan)), *_scratch(indices, commands)]:
        part = create("hal.buffer.subspan", [workspace, offset, length], [workspace.type]).result
        resources.append(_import(part, length))
        offset = indices.apply("addi", offset, length)
    holders = [[number] for number in whole] + plan.slots
    return resources, {number: place for place, numbers in enumerate(holders) for number in numbers}


def _import(buffer: ir.Value, length: ir.Value) -> Memory:
    kind, as_bytes = ir.Type.parse("!stream.resource<external>"), ir.Type.parse("tensor<?xi8>")
    return Memory(stream.TensorImportOp(kind, buffer, as_bytes, [length], length).result, length)


def _halves(address: ir.Value) -> list[ir.Value]:
    high = create("arith.shrui", [address, constant(32, i64).ir], [address.type]).result
    return [create("arith.trunci", [half], [i32.mlir]).result for half in (address, high)]


def _scalars(dispatch: Dispatch, indices: Indices, halves: Mapping[int, list[ir.Value]]) -> list[ir.Value]:
    addresses = (half for number in dispatch.addressed for half in halves[number])
    return [indices[dispatch.blocks], *map(indices.as_i32, dispatch.constants), *addresses]


def _dispatch(
    kernel: str, blocks: ir.Value, constants: list[ir.Value], used: list[Memory], written: int, zero: ir.Value
) -> None:
    resources, lengths = zip(*used, strict=True)
    accesses = [_READ] * (len(used) - written) + [_READ_AND_WRITE] * written
    stream.CmdDispatchOp(
        [blocks],
        ir.ArrayAttr.get([ir.SymbolRefAttr.get([kernel, kernel])]),
        constants,
        resources,
        lengths,
        [zero] * len(used),
        lengths,
        ir.ArrayAttr.get([ir.Attribute.parse(f"{access} : i32") for access in accesses]),
    )
