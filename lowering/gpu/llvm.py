"""Pointers, packed words and structs in the `llvm` dialect."""

from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm

from tilegate.dialect.ir.dtypes import DType, i8, i32
from tilegate.dialect.ir.ops import create
from tilegate.dialect.tile.values import Operand, Value, constant

GLOBAL, SHARED = 1, 3
_DYNAMIC_INDEX = -(2**31)


def pointer_type(space: int) -> ir.Type:
    return ir.Type.parse(f"!llvm.ptr<{space}>")


def vector_type(count: int, dtype: DType) -> ir.Type:
    """A scalar for a count of 1. LLVM has no FP8, so that is held as its bits."""
    element = (i8 if dtype.bits == 8 else dtype).mlir
    return ir.VectorType.get([count], element) if count > 1 else element


def struct_type(fields: Sequence[ir.Type]) -> ir.Type:
    return ir.Type.parse(f"!llvm.struct<({', '.join(map(str, fields))})>")


def advance(pointer: ir.Value, *byte_offsets: Operand) -> ir.Value:
    """Offsets are added one by one, so that a last, constant one can end up in the instruction."""
    for offset in byte_offsets:
        if isinstance(offset, Value):
            pointer = llvm.GEPOp(pointer.type, pointer, [offset.ir], [_DYNAMIC_INDEX], i8.mlir, 0).result
        elif offset:
            pointer = llvm.GEPOp(pointer.type, pointer, [], [offset], i8.mlir, 0).result
    return pointer


def address(pointer: ir.Value, dtype: DType) -> Value:
    return Value(create("llvm.ptrtoint", [pointer], [dtype.mlir]).result)


def bitcast(value: ir.Value, kind: ir.Type) -> ir.Value:
    return value if value.type == kind else create("llvm.bitcast", [value], [kind]).result


def vector(elements: Sequence[ir.Value]) -> ir.Value:
    if len(elements) == 1:
        return elements[0]
    result = create("llvm.mlir.poison", [], [ir.VectorType.get([len(elements)], elements[0].type)]).result
    for index, element in enumerate(elements):
        result = create(
            "llvm.insertelement", [result, element, constant(index, i32).ir], [result.type]
        ).result
    return result


def elements(packed: ir.Value) -> list[ir.Value]:
    if not isinstance(packed.type, ir.VectorType):
        return [packed]
    kind, (count,) = packed.type.element_type, packed.type.shape
    return [create("llvm.extractelement", [packed, constant(i, i32).ir], [kind]).result for i in range(count)]


def fields(struct: ir.Value, kinds: Sequence[ir.Type]) -> list[ir.Value]:
    """The fields of an instruction's result, which is no struct if it has only one."""
    if len(kinds) == 1:
        return [struct]
    return [llvm.ExtractValueOp(kind, struct, [index]).result for index, kind in enumerate(kinds)]


def load(pointer: ir.Value, count: int, dtype: DType) -> ir.Value:
    return llvm.LoadOp(vector_type(count, dtype), pointer, alignment=count * dtype.bytes).result


def store(pointer: ir.Value, packed: ir.Value, alignment: int) -> None:
    llvm.StoreOp(packed, pointer, alignment=alignment)


def zero_unless(condition: Value | None, compute: Callable[[], Sequence[ir.Value]]) -> list[ir.Value]:
    """What `compute` emits if the condition holds, and else zeros without running it."""
    if condition is None:
        return list(compute())
    # The results' types are known only once the body exists, so it is built in a stand-in.
    draft = create("scf.if", [condition.ir], regions=2)
    body = draft.regions[0].blocks.append()
    with ir.InsertionPoint(body):
        kinds = [value.type for value in create("scf.yield", compute()).operands]
    branch = create("scf.if", [condition.ir], kinds, regions=2)
    body.append_to(branch.regions[0])
    draft.erase()
    with ir.InsertionPoint(branch.regions[1].blocks.append()):
        create("scf.yield", [create("llvm.mlir.zero", [], [kind]).result for kind in kinds])
    return list(branch.results)


def retype(function: ir.OpView) -> None:
    """After its body has gained or lost arguments."""
    function.attributes["function_type"] = function_type(list(function.regions[0].blocks[0].arguments.types))


def function_type(parameters: Sequence[ir.Type]) -> ir.Attribute:
    return ir.TypeAttr.get(ir.Type.parse(f"!llvm.func<void ({', '.join(map(str, parameters))})>"))


def extreme_or_nan(kind: str, a: Value, b: Value) -> Value:
    """The "max" or "min". IREE would lower `arith.maximumf` to libdevice's fmax, which passes over NaN."""
    return Value(create(f"llvm.intr.{kind}imum", [a.ir, b.ir], [a.ir.type]).result)
