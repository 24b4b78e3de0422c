"""Leaves to the host what all threads of a launch would work out alike.

A division by a run-time size takes some 200 cycles, and a kernel's first load can wait for ten in a row. So a
quotient of sizes becomes a further constant of the kernel, and any other division by a size a multiplication.
"""

from iree.compiler import ir

from tilegate.dialect.ir.dtypes import i1, i32, i64
from tilegate.dialect.ir.ops import name_of, producer
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.tile.alignment import constant_of
from tilegate.dialect.tile.values import Operand, Value, as_value, where
from tilegate.lowering.gpu.addresses import is_below
from tilegate.lowering.gpu.kernel import spare_constants

_QUOTIENT, _LESS = "({0} // {1})", "max(min({1} - {0}, 1), 0)"
_ON_INTEGERS = {
    "arith.addi": "({0} + {1})",
    "arith.subi": "({0} - {1})",
    "arith.muli": "({0} * {1})",
    "arith.divui": _QUOTIENT,
    "arith.remui": f"({{0}} - {_QUOTIENT} * {{1}})",
    "arith.minsi": "min({0}, {1})",
    "arith.maxsi": "max({0}, {1})",
    "arith.select": "({2} + {0} * ({1} - {2}))",
    "arith.extsi": "{0}",
    "arith.extui": "{0}",
    "nvvm.read.ptx.sreg.nctaid.x": "blocks",
}
_COMPARISONS = {2: _LESS, 4: _LESS.format("{1}", "{0}")}
"""By the number of `arith.cmpi`'s predicate."""
DIVISIONS = ("arith.divui", "arith.remui")
"""In the order of the results of `divide`."""
_RECIPROCAL = f"({2**32 - 1} // {{0}} - 1 // {{0}} * {2**32})"
"""The bits of (2^32 - 1) // divisor, as a signed number."""


class HostScalars:
    """Their `formulas` are over `blocks` and the kernel's constants `c0`, `c1`, ..., which they then join.

    The host works them out also for launches that do not run, so none divides by zero or overflows.
    """

    def __init__(self, body: ir.Block) -> None:
        self._body, self._room = body, spare_constants(body)
        constants = [argument for argument in body.arguments if argument.type == i32.mlir]
        self._spelled: dict[ir.Value, str | None] = {value: f"c{n}" for n, value in enumerate(constants)}
        self._given, self._passed = len(constants), dict[str, Value]()

    @property
    def formulas(self) -> list[str]:
        return list(self._passed)

    def divide(self, dividend: Operand, divisor: Value) -> tuple[Value, Value]:
        """The unsigned quotient and remainder of two i32s."""
        dividend = as_value(dividend)
        if constant_of(divisor.ir) is not None or not (below := self._spell_divisor(divisor)):
            return dividend // divisor, dividend % divisor
        above = self.spell(dividend)
        passed = self._pass(f"min({_QUOTIENT.format(above, below)}, {2**31 - 1})") if above else None
        if passed is not None:
            return passed, dividend - passed * divisor
        if (reciprocal := self._pass(_RECIPROCAL.format(below))) is None:
            return dividend // divisor, dividend % divisor
        # This is right, or one too small.
        guess = (dividend.to(i64, unsigned=True) * reciprocal.to(i64, unsigned=True) >> 32).to(i32)
        rest = dividend - guess * divisor
        is_right = is_below(rest, divisor)
        return where(is_right, guess, guess + 1), where(is_right, rest, rest - divisor)

    def spell(self, scalar: Operand) -> str | None:
        """As a formula, if the host can work it out."""
        if not isinstance(scalar, Value):
            return str(scalar) if scalar >= 0 else f"(0 - {-scalar})"
        if scalar.ir not in self._spelled:
            op = producer(scalar.ir)
            self._spelled[scalar.ir] = None if op is None else self._spell_result(op)
        return self._spelled[scalar.ir]

    def _spell_divisor(self, divisor: Value) -> str | None:
        formula = self.spell(divisor)
        return formula if constant_of(divisor.ir) else formula and f"max({formula}, 1)"

    def _spell_result(self, op: ir.OpView) -> str | None:
        if name_of(op) == "arith.constant":
            return None if dtype_of(op.result) == i1 else self.spell(op.attributes["value"].value)
        is_comparison = name_of(op) == "arith.cmpi"
        form = _COMPARISONS.get(op.attributes["predicate"].value) if is_comparison else None
        if not (form := form or _ON_INTEGERS.get(name_of(op))):
            return None
        operands = [self.spell(Value(operand)) for operand in op.operands]
        if name_of(op) in DIVISIONS:
            operands[1] = self._spell_divisor(Value(op.operands[1]))
        return form.format(*operands) if all(operands) else None

    def _pass(self, formula: str) -> Value | None:
        """None if the kernel has as many constants as it can take."""
        if formula not in self._passed and len(self._passed) < self._room:
            argument = self._body.add_argument(i32.mlir, ir.Location.current)
            self._spelled[argument] = f"c{self._given + len(self._passed)}"
            self._passed[formula] = Value(argument)
        return self._passed.get(formula)
