"""The "hal" stage: executables, and a host program that carries out the launch plan.

To the host an array is just its bytes, so a reshape is nothing. The caller owns all memory, and
every dispatch writes in place: IREE neither allocates nor copies.
"""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import flow, hal

from tilegate.dialect import tile
from tilegate.dialect.core import MAIN, create, find, symbol
from tilegate.dialect.targets import Target
from tilegate.lowering.bindings import merge_repeated_buffers
from tilegate.lowering.executables import wrap_kernels
from tilegate.lowering.indices import Indices
from tilegate.lowering.plan import plan_launches
from tilegate.lowering.standalone import build_standalone_entry
from tilegate.passes.manager import compiler_pass
from tilegate.runtime import saved
from tilegate.runtime.plan import CORES, ENTRY, Dispatch, Plan


@compiler_pass("build-host-program")
def build_host_program(module: ir.OpView, target: Target) -> None:
    """Replace @main by a function that dispatches its launches."""
    main = symbol(module, MAIN)
    plan = plan_launches(main, target)
    if target.is_gpu:
        plan = merge_repeated_buffers(module, plan)
    launches = [(launch.location, len(launch.results)) for launch in find(main, tile.Launch)]
    with ir.InsertionPoint(main), main.location:
        _build_entry(plan, launches)
        if not target.is_gpu:
            build_standalone_entry(plan)
    main.erase()
    if target.is_gpu:
        wrap_kernels(module, plan.dispatches, target)


def _build_entry(plan: Plan, launches: Sequence[tuple[ir.Location, int]]) -> None:
    names = [*(entry.name for entry in plan.symbols), CORES]
    own = len(plan.inputs) + len(plan.results)
    kept = [*plan.updated, *range(len(plan.inputs), own)]
    parameters = [ir.IndexType.get()] * len(names) + [ir.Type.parse("!hal.buffer")] * (own + 1)
    signature = ir.TypeAttr.get(ir.FunctionType.get(parameters, [_bytes()] * len(kept)))
    reflection = {"iree.reflection": {saved.SEAL_KEY: saved.BLANK_SEAL, saved.PLAN_KEY: plan.to_json()}}
    function = create("func.func", regions=1, sym_name=ENTRY, function_type=signature, **reflection)
    body = function.regions[0].blocks.append(*parameters)
    *buffers, workspace = list(body.arguments)[len(names) :]
    with ir.InsertionPoint(body):
        indices = Indices(dict(zip(names, body.arguments, strict=False)))
        lengths = [indices[array.bytes] for array in plan.buffers]
        tensors = [
            _import(
                array.name, buffer, length, is_written=number >= len(plan.inputs) or number in plan.updated
            )
            for number, (array, buffer, length) in enumerate(
                zip(plan.buffers, buffers, lengths, strict=False)
            )
        ]
        offset = indices[0]
        for array, length in zip(plan.temporaries, lengths[own:], strict=True):
            tensors.append(_import(array.name, workspace, length, is_written=True, offset=offset))
            offset = indices.apply("addi", offset, length)
        for dispatch, (location, written) in zip(plan.dispatches, launches, strict=True):
            with location:
                results = _dispatch(dispatch, written, indices, tensors, lengths)
            for number, result in zip(dispatch.buffers[-written:], results, strict=True):
                tensors[number] = result
        create("func.return", [tensors[number] for number in kept])


def _bytes() -> ir.Type:
    return ir.RankedTensorType.get([ir.ShapedType.get_dynamic_size()], ir.IntegerType.get_signless(8))


def _import(
    name: str, buffer: ir.Value, length: ir.Value, *, is_written: bool, offset: ir.Value | None = None
) -> ir.Value:
    kind = _bytes()
    return hal.TensorImportOp(
        kind, buffer, kind, [length], consume=is_written, byte_offset=offset, name=name
    ).result


def _dispatch(
    dispatch: Dispatch, written: int, indices: Indices, tensors: list[ir.Value], lengths: list[ir.Value]
) -> list[ir.Value]:
    i32, index = ir.IntegerType.get_signless(32), ir.IndexType.get()
    constants = [create("arith.index_cast", [indices[size]], [i32]).result for size in dispatch.constants]
    arguments = constants + [tensors[number] for number in dispatch.buffers]
    extents = [lengths[number] for number in dispatch.buffers]
    tied = [ir.IntegerAttr.get(index, place) for place in range(len(arguments) - written, len(arguments))]
    op = flow.DispatchOp(
        [_bytes()] * written,
        [indices[dispatch.blocks]],
        ir.ArrayAttr.get([ir.SymbolRefAttr.get([dispatch.kernel, dispatch.kernel])]),
        arguments,
        extents,
        extents[-written:],
        tied_operands=ir.ArrayAttr.get(tied),
    )
    return list(op.results)
