"""Scalars and vectors as Python objects whose operators emit ops, and loops over them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from math import gcd
from typing import Any, TypeAlias

from iree.compiler import ir

from tilegate.dialect.ir.ops import create

_INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
_FLOAT_PREDICATES = {"eq": 1, "sgt": 2, "sge": 3, "slt": 4}


def register_type(kind: str, lanes: int) -> ir.Type:
    return ir.Type.parse(f"vector<{lanes}x{kind}>" if lanes else kind)


@dataclass(frozen=True, eq=False)
class Register:
    ir: ir.Value
    kind: str
    """The element type, as MLIR spells it."""
    lanes: int = 0
    """0 for a scalar."""
    divisor: int = 1
    """For an index, a number that is known to divide it."""

    def apply(self, name: str, *others: Number, kind: str | None = None, **attributes: Any) -> Register:
        """An element-wise op on this register and `others`."""
        operands = [self.ir, *(self.like(other).ir for other in others)]
        return emit(name, operands, kind or self.kind, self.lanes, **attributes)

    def like(self, number: Number) -> Register:
        return number if isinstance(number, Register) else constant(number, self.kind, self.lanes)

    def compare(self, predicate: str, other: Number) -> Register:
        if self.kind == "f32":
            return self.apply("arith.cmpf", other, kind="i1", predicate=_FLOAT_PREDICATES[predicate])
        return self.apply("arith.cmpi", other, kind="i1", predicate=_INTEGER_PREDICATES.index(predicate))

    def select(self, if_true: Number, if_false: Register) -> Register:
        return emit(
            "arith.select", [self.ir, if_false.like(if_true).ir, if_false.ir], if_false.kind, if_false.lanes
        )

    def extreme(self, kind: str, other: Register) -> Register:
        """The "max" or "min". LLVM would narrow `maxnumf` to f16, and then call an fmaxf that IREE lacks."""
        wins = self.compare("sgt" if kind == "max" else "slt", other)
        return other.compare("eq", other).select(wins.select(self, other), self)

    def cast(self, name: str, kind: str) -> Register:
        return self.apply(f"arith.{name}", kind=kind)

    def fma(self, multiplier: Number, addend: Number) -> Register:
        return self.apply("vector.fma" if self.lanes else "math.fma", multiplier, addend)

    def minimum(self, other: Number) -> Register:
        return self.apply("arith.minsi", other)

    def maximum(self, other: Number) -> Register:
        return self.apply("arith.maxsi", other)

    def spread(self, lanes: int) -> Register:
        return emit("vector.broadcast", [self.ir], self.kind, lanes)

    def lane(self, position: Index) -> Register:
        dynamic, static = _position(position)
        return emit("vector.extract", [self.ir, *dynamic], self.kind, static_position=static)

    def with_lane(self, position: Index, scalar: Register) -> Register:
        dynamic, static = _position(position)
        return emit(
            "vector.insert", [scalar.ir, self.ir, *dynamic], self.kind, self.lanes, static_position=static
        )

    def shuffle(self, other: Register, picks: Sequence[int]) -> Register:
        """Lanes of this register, which count from 0, and of `other`, which follow."""
        mask = ir.DenseI64ArrayAttr.get(list(picks))
        return emit("vector.shuffle", [self.ir, other.ir], self.kind, len(picks), mask=mask)

    def interleave(self, other: Register) -> Register:
        return self.shuffle(other, [lane // 2 + lane % 2 * self.lanes for lane in range(2 * self.lanes)])

    def part(self, start: int, lanes: int) -> Register:
        """So many lanes from `start` on, with zeros past the last."""
        if (start, lanes) == (0, self.lanes):
            return self
        return self.shuffle(self.like(0), [min(start + lane, self.lanes) for lane in range(lanes)])

    def viewed(self, kind: str) -> Register:
        """The same bits, as lanes of another kind."""
        if kind == self.kind:
            return self
        # IREE's narrow-type emulation breaks a `vector.bitcast` of floats beside an integer conversion.
        return emit("llvm.bitcast", [self.ir], kind, self.lanes * _bits(self.kind) // _bits(kind))

    def _arithmetic(self, name: str, other: Number, neutral: int) -> Register:
        if self.kind == "f32":
            return self.apply(f"arith.{name}f", other)
        if other == neutral:
            return self
        divisor = self.divisor * divisor_of(other) if name == "mul" else divisor_of(self, other)
        return replace(self.apply(f"arith.{name}i", other), divisor=divisor)

    def __add__(self, other: Number) -> Register:
        return self._arithmetic("add", other, 0)

    def __sub__(self, other: Number) -> Register:
        return self._arithmetic("sub", other, 0)

    def __mul__(self, other: Number) -> Register:
        return self._arithmetic("mul", other, 1)

    def __truediv__(self, other: Number) -> Register:
        return self.apply("arith.divf", other)

    def __floordiv__(self, other: Number) -> Register:
        if other == 1:
            return self
        is_exact = isinstance(other, int) and self.divisor % other == 0
        divisor = self.divisor // divisor_of(other) if is_exact else 1
        return replace(self.apply("arith.divui", other), divisor=divisor)

    def __and__(self, other: Number) -> Register:
        return self.apply("arith.andi", other)

    def __or__(self, other: Number) -> Register:
        return self.apply("arith.ori", other)

    def __lshift__(self, bits: int) -> Register:
        return self.apply("arith.shli", bits)

    def __rshift__(self, bits: int) -> Register:
        return self.apply("arith.shrsi", bits)

    __radd__, __rmul__ = __add__, __mul__


Number: TypeAlias = Register | int | float
Index: TypeAlias = Register | int


def divisor_of(*numbers: Number) -> int:
    """A number that divides all of these integers."""
    return gcd(*(number.divisor if isinstance(number, Register) else int(number) for number in numbers))


def emit(name: str, operands: Sequence[ir.Value], kind: str, lanes: int = 0, **attributes: Any) -> Register:
    return Register(create(name, operands, [register_type(kind, lanes)], **attributes).result, kind, lanes)


def constant(number: float, kind: str, lanes: int = 0) -> Register:
    element = ir.Type.parse(kind)
    value = ir.FloatAttr.get(element, number) if kind[0] == "f" else ir.IntegerAttr.get(element, int(number))
    if lanes:
        value = ir.DenseElementsAttr.get_splat(register_type(kind, lanes), value)
    return emit("arith.constant", [], kind, lanes, value=value)


def vector_of(integers: Sequence[int], kind: str) -> Register:
    value = ir.Attribute.parse(f"dense<{list(integers)}> : {register_type(kind, len(integers))}")
    return emit("arith.constant", [], kind, len(integers), value=value)


def joined(vectors: Sequence[Register]) -> Register:
    """End to end."""
    return reduce(lambda head, tail: head.shuffle(tail, range(head.lanes + tail.lanes)), vectors)


def intrinsic(name: str, operands: Sequence[Register], kind: str, lanes: int) -> Register:
    return emit(
        "llvm.call_intrinsic",
        [operand.ir for operand in operands],
        kind,
        lanes,
        intrin=f"llvm.{name}",
        op_bundle_sizes=ir.DenseI32ArrayAttr.get([]),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([len(operands), 0]),
    )


def _bits(kind: str) -> int:
    return int(kind.lstrip("bfi"))


def index(number: Index) -> Register:
    """An integer as a 64-bit index."""
    if isinstance(number, int):
        return constant(number, "index")
    return number if number.kind == "index" else number.cast("index_cast", "index")


def _position(position: Index) -> tuple[list[ir.Value], ir.Attribute]:
    if isinstance(position, int):
        return [], ir.DenseI64ArrayAttr.get([position])
    return [position.ir], ir.DenseI64ArrayAttr.get([ir.ShapedType.get_dynamic_size()])


def _like(values: Sequence[ir.Value], models: Sequence[Register]) -> list[Register]:
    return [Register(value, model.kind, model.lanes) for value, model in zip(values, models, strict=True)]


Iteration = Callable[[Index, list[Register]], Sequence[Register]]


def fold(
    start: Index, stop: Index, step: Index, initial: Sequence[Register], iteration: Iteration
) -> list[Register]:
    """A loop that carries registers. `iteration` takes the counter and them, and returns the next."""
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and stop - start <= step:
        return list(iteration(start, list(initial)) if start < stop else initial)
    bounds = [bound if isinstance(bound, Register) else index(bound) for bound in (start, stop, step)]
    types = [register.ir.type for register in initial]
    op = create("scf.for", [register.ir for register in (*bounds, *initial)], types, regions=1)
    body = op.regions[0].blocks.append(bounds[0].ir.type, *types)
    with ir.InsertionPoint(body):
        counter, *carried = _like(body.arguments, [bounds[0], *initial])
        counter = replace(counter, divisor=divisor_of(start, step))
        create("scf.yield", [register.ir for register in iteration(counter, carried)])
    return _like(op.results, initial)


def loop(start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
    """`for i in loop(...)` emits its body once, inside an `scf.for` unless it runs just once."""
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= step:
        yield from range(start, stop, step)
        return
    op = create("scf.for", [index(bound).ir for bound in (start, stop, step)], regions=1)
    body = op.regions[0].blocks.append(ir.IndexType.get())
    with ir.InsertionPoint(body):
        yield Register(body.arguments[0], "index", divisor=divisor_of(start, step))
        create("scf.yield")


def chunks(total: int, size: int) -> Iterator[tuple[Index, int]]:
    """The start and size of each chunk of `total`: a loop over the whole ones, then what is left."""
    whole = total - total % size
    for start in loop(0, whole, size):
        yield start, size
    if whole < total:
        yield whole, total - whole


Branch = Callable[[], Sequence[Register] | None]


def choose(condition: Register, if_true: Branch, if_false: Branch) -> list[Register]:
    """An `scf.if` whose branches return alike registers, or nothing."""
    # The op's types are known only once a branch has been emitted.
    draft = create("scf.if", [condition.ir], regions=2)
    for region, branch in zip(draft.regions, (if_true, if_false), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            results = branch() or []
            create("scf.yield", [register.ir for register in results])
    if not results:
        return []
    op = create("scf.if", [condition.ir], [register.ir.type for register in results], regions=2)
    for old, new in zip(draft.regions, op.regions, strict=True):
        old.blocks[0].append_to(new)
    draft.erase()
    return _like(op.results, results)


@contextmanager
def when(condition: Register) -> Iterator[None]:
    op = create("scf.if", [condition.ir], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        create("scf.yield")


def likely(condition: Register) -> Register:
    """Tells LLVM which branch deserves the registers."""
    return condition.apply("llvm.intr.expect", 1)
