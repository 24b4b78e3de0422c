"""A CPU module's second entry, @main, which IREE's stock tools can call.

It takes and returns buffer views. It reads the symbols off their shapes, allocates the results and
the workspace, and calls the first entry.
"""

from functools import partial, reduce
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import hal

from tilegate.dialect import dtypes
from tilegate.dialect.core import MAIN, create
from tilegate.lowering.indices import Indices
from tilegate.runtime.plan import CORES, ENTRY, Array, Plan

_HOST_VISIBLE_MEMORY = 0x32  # DeviceLocal | HostVisible
_ANY_USAGE = 0x0900_0C03  # Transfer | DispatchStorage | Mapping


def build_standalone_entry(plan: Plan) -> None:
    view = ir.Type.parse("!hal.buffer_view")
    signature = ir.FunctionType.get([view] * len(plan.inputs), [view] * len(plan.outputs))
    function = create("func.func", regions=1, sym_name=MAIN, function_type=ir.TypeAttr.get(signature))
    body = function.regions[0].blocks.append(*signature.inputs)
    with ir.InsertionPoint(body):
        views, indices = list(body.arguments), Indices({})
        device = _apply("hal.devices.get", [indices[0]], "!hal.device")
        for symbol in plan.symbols:
            extent = _apply(
                "hal.buffer_view.dim",
                [views[symbol.input]],
                "index",
                index=ir.Attribute.parse(f"{symbol.axis} : index"),
            )
            size = indices.apply("floordivsi", indices.apply("subi", extent, symbol.offset), symbol.slope)
            indices.symbols[symbol.name] = indices.apply("maxsi", size, 0)
        indices.symbols[CORES] = _workers(device)
        for array, given in zip(plan.inputs, views, strict=True):
            shape = [indices[size] for size in array.shape]
            create("hal.buffer_view.assert", [given, *_format(array), *shape], message=array.name)

        workspace = reduce(
            partial(indices.apply, "addi"), [indices[t.bytes] for t in plan.temporaries], indices[1]
        )
        buffers = [_apply("hal.buffer_view.buffer", [given], "!hal.buffer") for given in views]
        buffers += [_allocate(device, indices[result.bytes]) for result in plan.results]
        arguments = [*indices.symbols.values(), *buffers, _allocate(device, workspace)]
        _call_and_wait(arguments, len(plan.updated) + len(plan.results))

        outputs = []
        for output in plan.outputs:
            array, shape = plan.buffers[output.buffer], [indices[size] for size in output.shape]
            place = [buffers[output.buffer], indices[0], indices[array.bytes]]
            outputs.append(
                _apply("hal.buffer_view.create", [*place, *_format(array), *shape], "!hal.buffer_view")
            )
        create("func.return", outputs)


def _call_and_wait(arguments: list[ir.Value], written: int) -> None:
    kinds = [ir.Type.parse("tensor<?xi8>")] * written
    call = create("func.call", arguments, kinds, callee=ir.FlatSymbolRefAttr.get(ENTRY))
    for tensor in call.results:
        length = create("tensor.dim", [tensor, Indices({})[0]], [ir.IndexType.get()]).result
        exported = hal.TensorExportOp(ir.Type.parse("!hal.buffer"), tensor, tensor.type, [length]).result
        create("util.optimization_barrier", [exported], [exported.type])


def _workers(device: ir.Value) -> ir.Value:
    kinds = [ir.IntegerType.get_signless(1), ir.IntegerType.get_signless(32)]
    one = ir.IntegerAttr.get(kinds[1], 1)
    query = create(
        "hal.device.query", [device], kinds, category="hal.dispatch", key="concurrency", default_value=one
    )
    return create("arith.index_cast", [query.results[1]], [ir.IndexType.get()]).result


def _allocate(device: ir.Value, size: ir.Value) -> ir.Value:
    allocator = _apply("hal.device.allocator", [device], "!hal.allocator")
    any_queue = _apply("arith.constant", [], "i64", value=-1)
    memory = _apply("hal.memory_type", [], "i32", type=ir.Attribute.parse(f"{_HOST_VISIBLE_MEMORY} : i32"))
    usage = _apply("hal.buffer_usage", [], "i32", usage=ir.Attribute.parse(f"{_ANY_USAGE} : i32"))
    return _apply("hal.allocator.allocate", [allocator, any_queue, memory, usage, size], "!hal.buffer")


def _format(array: Array) -> list[ir.Value]:
    element = ir.TypeAttr.get(dtypes.BY_NAME[array.dtype].mlir)
    return [_apply("hal.element_type", [], "i32", type=element), _apply("hal.encoding_type", [], "i32")]


def _apply(name: str, operands: list[ir.Value], kind: str, **attributes: Any) -> ir.Value:
    return create(name, operands, [ir.Type.parse(kind)], **attributes).result
