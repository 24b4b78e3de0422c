"""What a GPU vendor must supply. All else is written once, over layouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import DType, bf16, f32, i8, i16, i32
from tilegate.dialect.ir.ops import create
from tilegate.dialect.targets import MmaInstruction, Target
from tilegate.dialect.tile.layout import Position
from tilegate.dialect.tile.values import Operand, Value, maximum
from tilegate.lowering.gpu import llvm

Registers: TypeAlias = dict[Position, ir.Value]
"""One thread's share of a tile, by distance from the thread's origin."""
Exchange: TypeAlias = Literal["xor", "up"]
Rules: TypeAlias = Mapping[type | str, Callable[..., Any]]
"""By an op's class or name, its `rule(op, thread)`. That returns what stands for the result, or a list."""


class Backend(ABC):
    """Emits one kernel's instructions."""

    rules: ClassVar[Rules]
    has_dynamic_smem: ClassVar[bool]
    """Whether the launch gives the size of shared memory, rather than the kernel."""

    def __init__(self) -> None:
        self._packed: dict[tuple[ir.Value, ...], ir.Value] = {}

    @abstractmethod
    def thread_id(self) -> Value: ...

    @abstractmethod
    def block_id(self) -> Value: ...

    @abstractmethod
    def block_count(self) -> Value: ...

    @abstractmethod
    def barrier(self, number: Operand, threads: int) -> None:
        """Number 0 is for the whole block."""

    @abstractmethod
    def read_lane(self, word: Value, lane: Value) -> Value:
        """Another lane's i32."""

    @abstractmethod
    def special_function(self, name: str, x: ir.Value) -> ir.Value:
        """exp2, log2, rsqrt or reciprocal, to within about two units in the last place."""

    @abstractmethod
    def mma(
        self,
        unit: MmaInstruction,
        dtype: DType,
        lhs: Sequence[ir.Value],
        rhs: Sequence[ir.Value],
        acc: Sequence[ir.Value],
    ) -> list[ir.Value]:
        """One matrix instruction. `lhs` and `acc` come row by row, and `rhs` column by column."""

    def mark_kernel(self, function: ir.OpView, facts: dict[str, Any], target: Target) -> None:  # noqa: B027
        """Adds the attributes that the vendor's assembler needs."""

    def exchange(self, value: Value, lane: Value, mode: Exchange, distance: int) -> Value:
        """The i32 or f32 of another lane than this `lane`. "up" from below the first gives anything."""
        word = self.shuffle(Value(llvm.bitcast(value.ir, i32.mlir)), lane, mode, distance)
        return Value(llvm.bitcast(word.ir, value.ir.type))

    def shuffle(self, word: Value, lane: Value, mode: Exchange, distance: int) -> Value:
        return self.read_lane(word, lane ^ distance if mode == "xor" else maximum(lane - distance, 0))

    def pack(self, elements: Sequence[ir.Value]) -> ir.Value:
        packed = self._packed.get(tuple(elements))
        return llvm.vector(elements) if packed is None else packed

    def unpack(self, packed: ir.Value) -> list[ir.Value]:
        """Remembers where the elements came from, so that packing them again is free."""
        kind = packed.type
        narrow = next((t for t in (i8, bf16) if getattr(kind, "element_type", None) == t.mlir), None)
        if narrow and kind.shape[0] > 2:
            # They are converted two at a time, and multiplied a word at a time.
            whole = i32 if kind.shape[0] * narrow.bits > i32.bits else i16
            group = whole.bits // narrow.bits
            parts = llvm.elements(llvm.bitcast(packed, llvm.vector_type(kind.shape[0] // group, whole)))
            elements = [
                e for part in parts for e in self.unpack(llvm.bitcast(part, llvm.vector_type(group, narrow)))
            ]
        else:
            elements = llvm.elements(packed)
        self._packed[tuple(elements)] = packed
        return elements

    def word(self, elements: Sequence[ir.Value]) -> ir.Value:
        return llvm.bitcast(self.pack(elements), i32.mlir)

    def convert(self, values: Sequence[ir.Value], old: DType, new: DType) -> list[ir.Value]:
        """One or two floats in another type, together where one instruction takes both."""
        if (
            (old, new) == (bf16, f32) and len(values) == 2 and tuple(values) in self._packed
        ):  # LLVM would first move the upper half
            word = Value(self.word(values))
            return [llvm.bitcast(bits.ir, f32.mlir) for bits in (word << 16, word & -(1 << 16))]
        if new.bits > old.bits:
            return [create("llvm.fpext", [value], [new.mlir]).result for value in values]
        # Not `arith.truncf`, which IREE would do in software.
        return self.unpack(
            create("llvm.fptrunc", [llvm.vector(values)], [llvm.vector_type(len(values), new)]).result
        )
