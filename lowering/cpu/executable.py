"""Replaces each kernel by an executable that IREE's LLVM back end compiles as it stands."""

import operator
from collections.abc import Iterator
from functools import reduce

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, create, error_at, symbol_name
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.types import MemoryType
from tilegate.lowering.cpu.arithmetic import buffer_kind
from tilegate.lowering.cpu.kernel import Lowering
from tilegate.lowering.cpu.promotion import promote_smem, split_copies
from tilegate.lowering.cpu.registers import Register, index
from tilegate.lowering.cpu.windows import Buffer
from tilegate.passes.layout.fp8 import emulate_fp8
from tilegate.passes.manager import compiler_pass
from tilegate.runtime.devices import WORKER_SCRATCH_BYTES

_EXECUTABLE = """
stream.executable private @"{name}" {{
  stream.executable.export public @"{name}" workgroups(%blocks: index) -> (index, index, index) {{
    %one = arith.constant 1 : index
    stream.return %blocks, %one, %one : index, index, index
  }}
  builtin.module {{
    func.func @"{name}"({arguments}) attributes {{
      translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>
    }} {{ return }}
  }}
}}
"""


@compiler_pass("lower-to-vectors")
def lower_to_vectors(module: ir.OpView, target: Target) -> None:
    """Turn each kernel into loops that one thread runs on vector registers."""
    for kernel in tile.kernels(module):
        split_copies(kernel)
        emulate_fp8.rewrite(kernel, target)
        promote_smem(kernel)
        arrays = [MemoryType.of(argument) for argument in body_of(kernel).arguments]
        executable, body = _empty_executable(kernel, arrays)
        with ir.InsertionPoint.at_block_terminator(body), kernel.location:
            lowering = Lowering(kernel, target)
            lowering.block(body_of(kernel), _buffers(body, arrays))
        scratch_bytes = lowering.scratch.finish()
        if scratch_bytes > WORKER_SCRATCH_BYTES:
            raise error_at(
                kernel,
                f"the tiles of {kernel.attributes['sym_name'].value} need {scratch_bytes >> 10} KiB; "
                f"a CPU worker has {WORKER_SCRATCH_BYTES >> 10} KiB",
                help="use narrower rows or a smaller tiling",
            )
        tile.record_facts(
            executable, **tile.kernel_facts(kernel) | {"threads": 1, "smem_bytes": scratch_bytes}
        )
        kernel.erase()


def _empty_executable(kernel: ir.OpView, arrays: list[MemoryType]) -> tuple[ir.OpView, ir.Block]:
    """An executable beside the kernel, and the empty body of its function."""
    types = ["i32"] * sum(array.constants for array in arrays) + ["!stream.binding"] * len(arrays)
    arguments = ", ".join(f"%argument{number}: {kind}" for number, kind in enumerate(types))
    parsed = ir.Module.parse(_EXECUTABLE.format(name=symbol_name(kernel), arguments=arguments))
    executable = parsed.body.operations[0].clone(ip=ir.InsertionPoint(kernel))
    return executable, body_of(body_of(body_of(executable).operations[1]).operations[0])


def _buffers(body: ir.Block, arrays: list[MemoryType]) -> list[Buffer]:
    arguments = iter(body.arguments)
    shapes = [
        tuple(
            index(Register(next(arguments), "i32")) if extent is None else extent for extent in array.extents
        )
        for array in arrays
    ]
    strides = [_element_strides(array, arguments) for array in arrays]
    buffers = []
    for array, extents, steps, binding in zip(arrays, shapes, strides, arguments, strict=True):
        flat = ir.Type.parse(f"memref<?x{buffer_kind(array.dtype)}>")
        page_rows, start = (array.strides.page_rows, array.strides.start) if array.strides else (1, 0)
        size = index(reduce(operator.mul, extents, 1)) + start
        for axis, stride in steps.items():  # a bound will do
            size += stride * reduce(operator.mul, extents[: axis + 1])
        memory = create("stream.binding.subspan", [binding, index(0).ir, size.ir], [flat]).result
        buffers.append(Buffer(memory, extents, array.dtype, steps, page_rows, start))
    return buffers


def _element_strides(array: MemoryType, constants: Iterator[ir.Value]) -> dict[int, Register]:
    unit = array.strides.alignment // array.dtype.bytes if array.strides else 1
    return {axis: index(Register(next(constants), "i32")) * unit for axis in array.strided_axes}
