"""Binds the registers of inline PTX to slots, and turns its statements into steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import signature
from operator import itemgetter
from typing import Any

import numpy as np
from iree.compiler import ir

from tilegate.simulator.threads.common_ops import members_of
from tilegate.simulator.threads.faults import SimulationError, Site, require
from tilegate.simulator.threads.ptx.arithmetic import SPECIAL_REGISTERS
from tilegate.simulator.threads.ptx.instructions import Instruction, Opcode, look_up
from tilegate.simulator.threads.ptx.parsing import BasicBlock, basic_blocks, split_operands
from tilegate.simulator.threads.ptx.wgmma import settle
from tilegate.simulator.threads.registers import Array, InFlight, RegisterType, register_type
from tilegate.simulator.threads.scheduler import Code, Frame, Scope
from tilegate.simulator.threads.translator import Translator

Reader = Callable[[Scope], Any]
_DECLARED_TYPES = {"pred": "i1", "f32": "f32"} | {f"{k}{n}": f"i{n}" for k in "bus" for n in (16, 32, 64)}


def inline_assembly(translator: Translator, op: ir.Operation) -> None:
    constraints = [c for c in op.attributes["constraints"].value.split(",") if c and not c.startswith("~")]
    outputs = sum(constraint.startswith("=") for constraint in constraints)
    inputs = translator.operands(op)
    ties = {int(c): slot for c, slot in zip(constraints[outputs:], inputs, strict=True) if c.isdigit()}
    assembly = Assembly(translator, op, inputs, ties, is_volatile="has_side_effects" in op.attributes)
    assembly.translate(op.attributes["asm_string"].value)


class Assembly:
    """PTX text in place of `op`. `$0`, `$1`, ... are the op's results and then the `inputs`."""

    def __init__(
        self,
        translator: Translator,
        op: ir.Operation,
        inputs: Sequence[int],
        ties: dict[int, int] | None = None,
        is_volatile: bool = True,
    ) -> None:
        self.translator, self.op, self.is_volatile = translator, op, is_volatile
        members = members_of(op.result.type) if len(op.results) else []
        self.is_struct = members is not None
        kinds = [op.result.type] if members is None else members
        self.types = {f"${index}": register_type(str(kind)) for index, kind in enumerate(kinds)}
        self.outputs = list(self.types)
        self.slots = {f"${index}": slot for index, slot in enumerate(inputs, len(kinds))}
        self.slots |= {f"${index}": slot for index, slot in (ties or {}).items()}

    def translate(self, text: str) -> None:
        first, *others = blocks = basic_blocks(text)
        self._straight(first)
        if others:
            self._branching(blocks)
        if self.outputs:
            self._define_result()

    def _straight(self, block: BasicBlock) -> None:
        for negation, guard, opcode, operands in block.statements:
            if opcode.startswith(".reg"):
                self._declare(f"{opcode} {' '.join(operands)}")
                continue
            self.translator.site = Site(opcode, self.translator.site.location)
            if guard:
                self._guarded(guard, bool(negation), opcode, operands)
            else:
                self._statement(opcode, operands)

    def _branching(self, blocks: Sequence[BasicBlock]) -> None:
        """From the end of the first block on. Between blocks, each register is in a slot of its own."""
        homes, codes = {name: self.translator.new_slot() for name in self.types}, dict[int, Code]()
        for number, block in enumerate(blocks):
            with self.translator.nested() as codes[number]:
                if number:
                    self._straight(block)
                self.translator.emit(partial(_move, {home: self._slot(name) for name, home in homes.items()}))
                self.slots |= homes
                if block.successors:
                    choice = self._reader(block.choice or "0")
                    self.translator.emit(partial(_jump, codes, block.successors, choice))
        self.translator.emit(lambda scope: [Frame(codes[0], scope)])

    def _declare(self, declaration: str) -> None:
        _, kind, *names = declaration.replace(".", " ").split()
        require(kind in _DECLARED_TYPES, "unsupported", f"the simulator has no registers of type .{kind}")
        self.types |= dict.fromkeys(names, register_type(_DECLARED_TYPES[kind]))

    def _guarded(self, guard: str, is_negated: bool, opcode: str, operands: Sequence[str]) -> None:
        names = [name for name in _destinations(opcode, operands) if name != "_"]
        before = [self._slot(name) for name in names]

        def execute() -> list[int]:
            self._statement(opcode, operands)
            return [self.slots[name] for name in names]

        sides = (lambda: before, execute) if is_negated else (execute, lambda: before)
        after = [self.translator.new_slot() for _ in names]
        self.translator.branch(self._slot(guard), after, *sides)
        self.slots.update(zip(names, after, strict=True))

    def _statement(self, opcode: str, operands: Sequence[str]) -> None:
        known, match = _look_up(opcode, len(operands))
        if known.chips:
            self.translator.require_chip(known.chips)
        self.translator.shape.starts_early |= opcode.startswith("griddepcontrol")
        message = "has effects, so its inline assembly needs has_side_effects"
        require(known.is_pure or self.is_volatile, "illegal", message)
        readers = [self._reader(text) for text in operands[known.has_result and not known.accumulates :]]
        destinations = []
        for index, name in enumerate(_destinations(opcode, operands)):
            if name != "_":
                require(name in self.types, "illegal", f"{name} is not an output")
                self.slots[name] = self.translator.new_slot()
                destinations.append((index, self.slots[name], self.types[name]))
        run, site, named = known.run, self.translator.site, len(destinations)

        def step(scope: Scope) -> Any:
            scope.lanes.clocks.tick(site)
            outcome = run(scope.lanes, match, *[read(scope) for read in readers])
            if not isinstance(outcome, list):
                return outcome
            require(len(outcome) >= named, "illegal", "names more registers than it gives")
            for index, slot, kind in destinations:
                scope[slot] = _as_type(outcome[index], kind)
            return None

        self.translator.emit(step)

    def _slot(self, name: str) -> int:
        if name not in self.slots:
            require(name in self.types, "unsupported", f"the simulator cannot read the operand {name!r}")
            self.slots[name] = self.translator.constant(self.types[name].poison())
        self.translator.code.inputs.add(self.slots[name])
        return self.slots[name]

    def _reader(self, text: str) -> Reader:
        if text.startswith("{"):
            members = [self._reader(member) for member in split_operands(text[1:-1])]
            return lambda scope: [read(scope) for read in members]
        if text.startswith("["):
            return self._address(*split_operands(text[1:-1]))
        if text in SPECIAL_REGISTERS:
            return lambda scope: scope.lanes.spread(SPECIAL_REGISTERS[text](scope.lanes)).astype(np.int32)
        if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
            bits = np.uint32(int(text[2:], 16))
            return lambda scope: np.full(scope.lanes.size, bits).view(np.float32)
        if re.fullmatch(r"-?(\d+|0[xX][0-9a-fA-F]+)", text):
            number = int(text, 0)
            return lambda _: number
        return itemgetter(self._slot(text))

    def _address(self, address: str, coordinates: str | None = None) -> Reader:
        """Reads as 64-bit addresses, or, for a tensor, as a pair of those and the coordinates."""
        name, _, offset = address.replace(" ", "").partition("+")
        base, displacement = self._slot(name), np.int64(int(offset or "0", 0))
        if coordinates is None:
            return lambda scope: np.add(scope[base], displacement)
        read_coordinates = self._reader(coordinates)
        return lambda scope: (np.add(scope[base], displacement), read_coordinates(scope))

    def _define_result(self) -> None:
        slots, is_struct = [self._slot(name) for name in self.outputs], self.is_struct
        result = self.translator.define(self.op.result)
        is_tie = self.is_volatile  # nothing else keeps the uses of a register behind a wait

        def step(scope: Scope) -> None:
            values = [scope[slot] for slot in slots]
            values = settle(scope.lanes, values) if is_tie else values
            scope[result] = tuple(values) if is_struct else values[0]

        self.translator.emit(step)


def _as_type(value: Array | InFlight, kind: RegisterType) -> Array | InFlight:
    if isinstance(value, InFlight):
        return value
    return value.astype(np.int64) if kind.dtype == np.int64 else kind.from_bits(value)


@cache
def _look_up(opcode: str, operands: int) -> tuple[Instruction, Opcode]:
    known, match = look_up(opcode)
    try:
        signature(known.run).bind(*range(2 + operands - (known.has_result and not known.accumulates)))
    except TypeError:
        raise SimulationError("illegal", f"{opcode} does not take {operands} operands") from None
    return known, match


def _destinations(opcode: str, operands: Sequence[str]) -> list[str]:
    known, _ = _look_up(opcode, len(operands))
    return re.findall(r"[\w$%]+", operands[0]) if known.has_result else []


def _move(sources: dict[int, int], scope: Scope) -> None:
    """The predicate of a `try_wait` never gets a value."""
    scope.update({target: scope[source] for target, source in sources.items() if source in scope})


def _jump(codes: dict[int, Code], successors: Sequence[int], choice: Reader, scope: Scope) -> list[Frame]:
    chosen = np.unique(choice(scope)).astype(int).tolist()
    require(len(chosen) == 1, "illegal", "the threads disagree at a uniform branch")
    require(0 <= chosen[0] < len(successors), "illegal", f"a jump table has no entry {chosen[0]}")
    return [Frame(codes[successors[chosen[0]]], scope)]
