"""The ops of `arith`, `math` and `llvm` that kernels use on every GPU."""

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import llvm

from tilegate.dialect.ir.ops import symbol
from tilegate.simulator.threads.faults import SimulationError, require
from tilegate.simulator.threads.machine import Lanes
from tilegate.simulator.threads.registers import Array, RegisterType, bytes_of, register_type, unsigned
from tilegate.simulator.threads.translator import Rule, Translator

_GLOBAL_POINTER, _SHARED_POINTER = "!llvm.ptr<1>", "!llvm.ptr<3>"
_WIDEST_ACCESS = 16
_DYNAMIC_INDEX = -(2**31)


def _on_unsigned(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def _dividing(function: Callable[..., Array]) -> Callable[..., Array]:
    def divide(a: Array, b: Array) -> Array:
        require(np.count_nonzero(b) == np.size(b), "illegal", "divides an integer by zero")
        return function(a, b)

    return divide


def _in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *operands: function(*(x.astype(np.float64) for x in operands)).astype(operands[0].dtype)


def _select(condition: Array, if_true: Array, if_false: Array) -> Array:
    return np.where(condition[:, None] if condition.ndim < if_true.ndim else condition, if_true, if_false)


fused_multiply_add = _in_double(lambda a, b, c: a * b + c)

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "arith.addi llvm.add arith.addf llvm.fadd": np.add,
    "arith.subi llvm.sub arith.subf llvm.fsub": np.subtract,
    "arith.muli llvm.mul arith.mulf llvm.fmul": np.multiply,
    "arith.divf llvm.fdiv": np.divide,
    "arith.remf llvm.frem": np.fmod,
    "arith.negf llvm.fneg": np.negative,
    "arith.divui llvm.udiv": _dividing(_on_unsigned(np.floor_divide)),
    "arith.remui llvm.urem": _dividing(_on_unsigned(np.remainder)),
    "arith.divsi llvm.sdiv": _dividing(lambda a, b: (a - np.fmod(a, b)) // b),
    "arith.remsi llvm.srem": _dividing(np.fmod),
    "arith.andi llvm.and": np.bitwise_and,
    "arith.ori llvm.or": np.bitwise_or,
    "arith.xori llvm.xor": np.bitwise_xor,
    "arith.shli llvm.shl": np.left_shift,
    "arith.shrsi llvm.ashr": np.right_shift,
    "arith.shrui llvm.lshr": _on_unsigned(np.right_shift),
    "arith.maxsi llvm.intr.maximum": np.maximum,
    "arith.minsi llvm.intr.minimum": np.minimum,
    "arith.maxui": _on_unsigned(np.maximum),
    "arith.minui": _on_unsigned(np.minimum),
    "arith.maxnumf llvm.intr.maxnum": np.fmax,
    "arith.minnumf llvm.intr.minnum": np.fmin,
    "arith.select llvm.select": _select,
    "math.fma llvm.intr.fma": fused_multiply_add,
    "math.absf math.absi llvm.intr.fabs": np.abs,
    "math.exp": np.exp,
    "math.exp2 llvm.intr.exp2": np.exp2,
    "math.log": np.log,
    "math.log2 llvm.intr.log2": np.log2,
    "math.sqrt llvm.intr.sqrt": np.sqrt,
    "math.rsqrt": _in_double(lambda x: 1 / np.sqrt(x)),
    "math.tanh": np.tanh,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.copysign": np.copysign,
}

_CONVERSIONS: dict[str, Callable[[Array, Any], Array]] = {
    "arith.extf arith.truncf llvm.fpext llvm.fptrunc arith.fptosi llvm.fptosi llvm.ptrtoint": (
        lambda x, to: x.astype(to)
    ),
    "arith.extsi llvm.sext arith.index_cast arith.sitofp llvm.sitofp": (
        lambda x, to: -x.astype(to) if x.dtype == bool else x.astype(to)
    ),
    "arith.extui llvm.zext arith.uitofp llvm.uitofp llvm.inttoptr": lambda x, to: unsigned(x).astype(to),
    "arith.trunci llvm.trunc": lambda x, to: (x & 1 if to.kind == "b" else x).astype(to),
}

_ORDERINGS = (np.less, np.less_equal, np.greater, np.greater_equal)


def _compare_integers(translator: Translator, op: ir.Operation) -> None:
    predicate = op.attributes["predicate"].value  # eq, ne, four signed orderings, four unsigned ones
    relation = (np.equal, np.not_equal, *_ORDERINGS, *_ORDERINGS)[predicate]
    translator.compute(op, relation if predicate < 6 else lambda a, b: relation(unsigned(a), unsigned(b)))


def _compare_floats(translator: Translator, op: ir.Operation) -> None:
    ordered: list[Callable[..., Array]] = [
        lambda a, b: np.zeros(a.shape, bool),
        np.equal,
        np.greater,
        np.greater_equal,
        np.less,
        np.less_equal,
        lambda a, b: np.less(a, b) | np.greater(a, b),
        lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    ]
    # The unordered predicates follow: eq, gt, ge, lt, le, ne, uno, true. Each negates an ordered one.
    predicate = op.attributes["predicate"].value
    if predicate < len(ordered):
        translator.compute(op, ordered[predicate])
    else:
        opposite = ordered[(6, 5, 4, 3, 2, 1, 7, 0)[predicate - len(ordered)]]
        translator.compute(op, lambda a, b: ~opposite(a, b))


def _constant(translator: Translator, op: ir.Operation) -> None:
    kind, attribute = translator.type_of(op.result), op.attributes["value"]
    if not kind.shape:
        numbers = attribute.value
    elif attribute.is_splat:
        numbers = [attribute.get_splat_value().value] * kind.shape[0]
    else:
        numbers = list(attribute)
    translator.define(op.result, translator.constant(np.array([numbers]).astype(kind.dtype)))


def members_of(kind: ir.Type) -> list[ir.Type] | None:
    return list(llvm.StructType(kind).body) if str(kind).startswith("!llvm.struct") else None


def _filled(fill: Callable[[RegisterType], Array]) -> Rule:
    def value(kind: ir.Type) -> Any:
        members = members_of(kind)
        return fill(register_type(str(kind))) if members is None else tuple(map(value, members))

    def rule(translator: Translator, op: ir.Operation) -> None:
        translator.define(op.result, translator.constant(value(op.result.type)))

    return rule


def _address_of(translator: Translator, op: ir.Operation) -> None:
    require(str(op.result.type) == _SHARED_POINTER, "unsupported", "only shared memory can be a global")
    declaration = symbol(
        enclosing(op, "builtin.module").opview, op.attributes["global_name"].value
    ).attributes
    shape, kind = translator.shape, str(declaration["global_type"].value)
    shape.smem_start = declaration["alignment"].value if "alignment" in declaration else 1
    if (array := re.fullmatch(r"!llvm.array<(\d+) x (\w+)>", kind)) and int(array[1]):
        shape.smem_bytes = int(array[1]) * register_type(array[2]).bytes
    translator.define(op.result, translator.constant(np.array([shape.smem_start])))


def enclosing(op: ir.Operation, name: str) -> ir.Operation:
    return op if op.name == name else enclosing(op.parent, name)


def _element_pointer(translator: Translator, op: ir.Operation) -> None:
    indices = list(op.attributes["rawConstantIndices"])
    require(len(indices) == 1, "unsupported", "the simulator knows getelementptr with one index only")
    size = np.int64(register_type(str(op.attributes["elem_type"].value)).bytes)
    if indices[0] != _DYNAMIC_INDEX:
        translator.compute(op, lambda base: base + indices[0] * size)
    else:
        translator.compute(op, np.add if size == 1 else lambda base, index: base + index * size)


def _insert_element(vector: Array, element: Array, index: Array) -> Array:
    vector = vector.copy()
    vector[:, index[0]] = element
    return vector


def _at_fixed_index(function: Callable[..., Array]) -> Rule:
    def rule(translator: Translator, op: ir.Operation) -> None:
        owner = op.operands[-1].owner
        is_fixed = not isinstance(owner, ir.Block) and owner.name.endswith(".constant")
        require(is_fixed, "unsupported", "the simulator indexes vectors by constants only")
        translator.compute(op, function)

    return rule


def _position(op: ir.Operation) -> int:
    position = op.attributes["position"]
    require(len(position) == 1, "unsupported", "the simulator has no nested structs")
    return int(position[0])


def _insert_value(translator: Translator, op: ir.Operation) -> None:
    index = _position(op)
    translator.compute(op, lambda struct, member: (*struct[:index], member, *struct[index + 1 :]))


class _Transfer:
    """A load or a store, in the chunks that the hardware would move."""

    def __init__(self, translator: Translator, op: ir.Operation, value: ir.Value, pointer: ir.Value) -> None:
        self.kind = translator.type_of(value)
        alignment = op.attributes["alignment"].value if "alignment" in op.attributes else _WIDEST_ACCESS
        self.width = min(alignment, self.kind.bytes & -self.kind.bytes, _WIDEST_ACCESS)
        self.offsets = range(0, self.kind.bytes, self.width)
        space = str(pointer.type)
        if space not in (_GLOBAL_POINTER, _SHARED_POINTER):
            raise SimulationError("unsupported", f"the simulator has no memory behind {space}")
        self.is_smem = space == _SHARED_POINTER
        if self.is_smem:
            translator.shape.cell_bytes = min(translator.shape.cell_bytes, self.width)

    def load(self, lanes: Lanes, addresses: Array) -> Array:
        chunks = [self._read(lanes, addresses + offset) for offset in self.offsets]
        return self.kind.from_bits(chunks[0] if len(chunks) == 1 else np.hstack(chunks))

    def _read(self, lanes: Lanes, addresses: Array) -> Array:
        if not self.is_smem:
            return lanes.memory.read(addresses, self.width)
        data = lanes.block.smem.read(addresses, self.width, lanes.accessors())
        lanes.count_bank_conflicts(addresses, self.width)
        return data

    def store(self, lanes: Lanes, value: Array, addresses: Array) -> None:
        for offset in self.offsets:
            chunk = bytes_of(value)[:, offset : offset + self.width]
            if self.is_smem:
                lanes.block.smem.write(addresses + offset, chunk, lanes.accessors())
                lanes.count_bank_conflicts(addresses + offset, self.width)
            else:
                lanes.memory.write(addresses + offset, chunk)


def keyword(op: ir.Operation, name: str) -> str:
    """The case of an enumeration, as in `#nvvm<shfl_kind bfly>`."""
    return str(op.attributes[name]).replace("<", " ").split()[-1].rstrip(">")


def computing(function: Callable[..., Any]) -> Rule:
    return lambda translator, op: translator.compute(op, function)


def performing(function: Callable[..., Any]) -> Rule:
    return lambda translator, op: translator.perform(op, function)


def reading(register: Callable[[Lanes], Array | int]) -> Rule:
    """For a special register, such as the thread's index."""

    def rule(translator: Translator, op: ir.Operation) -> None:
        dtype = translator.type_of(op.result).dtype
        translator.perform(op, lambda lanes: lanes.spread(register(lanes)).astype(dtype))

    return rule


def _converting(convert: Callable[[Array, Any], Array]) -> Rule:
    def rule(translator: Translator, op: ir.Operation) -> None:
        dtype = translator.type_of(op.result).dtype
        translator.compute(op, lambda value: convert(value, dtype))

    return rule


_RULES: dict[str, Rule] = {
    **{names: computing(function) for names, function in _FUNCTIONS.items()},
    **{names: _converting(convert) for names, convert in _CONVERSIONS.items()},
    "arith.bitcast llvm.bitcast": lambda t, op: t.compute(op, t.type_of(op.result).from_bits),
    "arith.cmpi llvm.icmp": _compare_integers,
    "arith.cmpf llvm.fcmp": _compare_floats,
    "arith.constant llvm.mlir.constant": _constant,
    "llvm.mlir.poison llvm.mlir.undef ub.poison": _filled(RegisterType.poison),
    "llvm.mlir.zero": _filled(lambda kind: np.zeros((1, *kind.shape), kind.dtype)),
    "llvm.mlir.addressof": _address_of,
    "llvm.getelementptr": _element_pointer,
    "llvm.insertelement": _at_fixed_index(_insert_element),
    "llvm.extractelement": _at_fixed_index(lambda vector, index: vector[:, index[0]]),
    "llvm.insertvalue": _insert_value,
    "llvm.extractvalue": lambda t, op: t.compute(op, operator.itemgetter(_position(op))),
    "llvm.load": lambda t, op: t.perform(op, _Transfer(t, op, op.result, op.operands[0]).load),
    "llvm.store": lambda t, op: t.perform(op, _Transfer(t, op, op.operands[0], op.operands[1]).store),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
