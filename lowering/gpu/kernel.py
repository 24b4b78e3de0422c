"""Lowers a kernel's frame: its function, its arguments and its shared memory."""

from collections.abc import Iterator, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm as llvm_dialect

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.ops import body_of, create, symbol_name
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.types import MemoryType
from tilegate.dialect.tile.values import Operand, Value, address_arithmetic, as_value, sharing_constants
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.backend import Backend
from tilegate.lowering.gpu.thread import Buffer, Thread

SMEM_ALIGNMENT = 1024
MOST_BINDINGS, MOST_CONSTANTS = 16, 64
"""The buffers and 32-bit constants that IREE passes to a GPU kernel. Further buffers take two constants."""


def lower_kernels(module: ir.OpView, target: Target, backend: type[Backend]) -> None:
    declared: set[str] = set()
    is_dynamic = backend.has_dynamic_smem
    launches = tile.launches_by_kernel(module)
    for kernel in tile.kernels(module):
        smem = "shared_memory" if is_dynamic else f"{symbol_name(kernel)}_shared_memory"
        with ir.InsertionPoint(kernel), kernel.location:
            if smem not in declared:
                _declare_smem(smem, 0 if is_dynamic else tile.kernel_facts(kernel)["smem_bytes"], is_dynamic)
                declared.add(smem)
            _lower_kernel(kernel, target, backend(), smem, launches.get(symbol_name(kernel), []))
        kernel.erase()


def _declare_smem(name: str, size: int, is_dynamic: bool) -> None:
    linkage = ir.Attribute.parse(f"#llvm.linkage<{'external' if is_dynamic else 'private'}>")
    kind = ir.Type.parse(f"!llvm.array<{size} x i8>")
    llvm_dialect.GlobalOp(kind, name, linkage, addr_space=llvm.SHARED, alignment=SMEM_ALIGNMENT)


def _lower_kernel(
    kernel: ir.OpView, target: Target, backend: Backend, smem_name: str, launches: Sequence[tile.Launch]
) -> None:
    buffers, facts = list(body_of(kernel).arguments), tile.kernel_facts(kernel)
    arrays, constants = list(map(MemoryType.of, buffers)), _first_equal_constants(launches)
    kinds = [llvm.pointer_type(llvm.GLOBAL)] * len(buffers) + [i32.mlir] * sum(a.constants for a in arrays)
    function = llvm_dialect.LLVMFuncOp(kernel.attributes["sym_name"], llvm.function_type(kinds))
    function.attributes[tile.KERNEL_ATTRIBUTE] = kernel.attributes[tile.KERNEL_ATTRIBUTE]
    backend.mark_kernel(function, facts, target)
    body = function.regions[0].blocks.append(*kinds)
    with ir.InsertionPoint(body), sharing_constants(body), address_arithmetic():
        smem = llvm_dialect.AddressOfOp(llvm.pointer_type(llvm.SHARED), smem_name).result
        number = backend.thread_id()
        # Reading it from one lane tells the assembler that the whole warp agrees on it.
        warp = backend.read_lane(number // target.lanes, as_value(0))
        thread = Thread(target, backend, smem, number, warp, facts["warps"])
        given = (Value(body.arguments[len(buffers) + place]) for place in constants)
        extents = [[next(given) if size is None else size for size in array.extents] for array in arrays]
        for buffer, pointer, array, shape in zip(buffers, body.arguments, arrays, extents, strict=False):
            thread.lowered[buffer] = _buffer(pointer, shape, array, given)
        thread.lower([kernel])
    llvm.retype(function)


def spare_constants(body: ir.Block) -> int:
    constants = list(body.arguments.types).count(i32.mlir)
    return MOST_CONSTANTS - constants - 2 * max(len(body.arguments) - constants - MOST_BINDINGS, 0)


def _buffer(
    pointer: ir.Value, extents: Sequence[Operand], array: MemoryType, constants: Iterator[Value]
) -> Buffer:
    if (strides := array.strides) is None:
        return Buffer(pointer, extents)
    if strides.start:
        pointer = llvm.advance(pointer, strides.start * array.dtype.bytes)
    steps = {axis: next(constants) for axis in strides.axes}
    return Buffer(pointer, extents, steps, strides.alignment, strides.paged_axis, strides.page_rows)


def _first_equal_constants(launches: Sequence[tile.Launch]) -> list[int]:
    """For each extent or stride, the first that equals it in every launch. One register then serves both."""
    sizes = list(zip(*(op.constants for op in launches), strict=True))
    return list(map(sizes.index, sizes))


def body(kernel: ir.OpView, thread: Thread) -> None:
    thread.lower(body_of(kernel))


def return_(op: ir.OpView, thread: Thread) -> None:
    create("llvm.return")


def block_id_or_count(op: ir.OpView, thread: Thread) -> ir.Value:
    return (thread.backend.block_id() if isinstance(op, tile.BlockId) else thread.backend.block_count()).ir


def warpgroup_id(op: tile.WarpgroupId, thread: Thread) -> ir.Value:
    return as_value(thread.warpgroup).ir


def extent(op: tile.Extent, thread: Thread) -> ir.Value:
    return as_value(thread.buffer(op.buffer).extents[op.axis]).ir


def barrier(op: tile.Barrier, thread: Thread) -> None:
    thread.backend.barrier(thread.barrier, thread.warps * thread.target.lanes)
