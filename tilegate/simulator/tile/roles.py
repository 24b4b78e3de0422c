"""Runs one block of a kernel. Each role is a coroutine that pauses while a channel holds it up."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.locations import source_line
from tilegate.dialect.ir.ops import body_of, error_at, find, name_of, parent_of, users
from tilegate.simulator.tile.arithmetic import Fault, Function
from tilegate.simulator.tile.ordering import Actor, Barriers, Channel
from tilegate.simulator.tile.semantics import AsyncMma, Role, item_of, meaning_of

# A paused role yields the op at which it stands, and the barriers and item that it waits for.
Progress = Generator[tuple[ir.OpView, Barriers, int], None, list[Any]]
_TAKE_ASYNC_MMAS = ("tile.mma", "tile.mma_wait", "scf.for", "scf.yield")
_CONTROL = ("scf.for", "scf.if", "scf.yield", "func.return", "tile.wait", "tile.acquire")


@dataclass(frozen=True)
class Step:
    """An op, read once so that running it need not ask MLIR anything. Values go by number."""

    op: ir.OpView
    name: str
    operands: list[int]
    results: list[int]
    bodies: list[Body]
    function: Function | None


@dataclass(frozen=True)
class Body:
    arguments: list[int]
    steps: list[Step]


class Kernel:
    def __init__(self, function: ir.OpView) -> None:
        self.function, self.numbers = function, dict[ir.Value, int]()
        self.prologue = self._read(body_of(function))
        self.warpgroups = [
            (
                f"warpgroup {warpgroup} of " * (role.warpgroups > 1) + f"the role {role.label!r}",
                warpgroup,
                self._read(body_of(role)),
            )
            for role in find(function, tile.Role)
            for warpgroup in range(role.warpgroups)
        ]
        self.channels = {
            self.numbers[op.result]: (
                op.label,
                op.slots,
                _parties(op, tile.Commit),
                _parties(op, tile.Release),
            )
            for op in find(function, tile.Channel)
        }

    def run_block(self, block: int, blocks: int, buffers: Sequence[np.ndarray]) -> None:
        actors: list[Actor] = []
        first = Role("the block", actors, block, blocks, 1 + len(self.warpgroups))
        others = [
            Role(name, actors, block, blocks, first.roles, warpgroup)
            for name, warpgroup, _ in self.warpgroups
        ]
        channels = {number: Channel(*facts, actors) for number, facts in self.channels.items()}
        values: dict[int, Any] = dict(channels)
        first.start()
        self._interleave({first: _run(self.prologue, buffers, first, values)})
        for role in others:
            role.start(after=first)
        bodies = zip(others, self.warpgroups, strict=True)
        self._interleave({role: _run(body, [], role, dict(values)) for role, (*_, body) in bodies})
        try:
            for role in (first, *others):
                role.require_finished()
            for channel in channels.values():
                channel.require_landed()
        except Fault as fault:
            raise error_at(self.function, str(fault)) from None

    def _interleave(self, running: dict[Role, Progress]) -> None:
        paused: dict[Role, tuple[ir.OpView, Barriers, int]] = {}
        while running:
            able = [role for role in running if role not in paused or _may_go_on(*paused[role])]
            if not able:
                raise _deadlock({role: paused[role] for role in running})
            for role in able:
                if obstacle := next(running[role], None):
                    paused[role] = obstacle
                else:
                    del running[role]

    def _read(self, block: ir.Block) -> Body:
        steps = []
        for op in block.operations:
            if not isinstance(op, tile.Role | tile.Channel):
                name = name_of(op)
                bodies = [self._read(inner) for region in op.regions for inner in region.blocks]
                function = None if name in _CONTROL else meaning_of(op)
                steps.append(
                    Step(op, name, self._number(op.operands), self._number(op.results), bodies, function)
                )
        return Body(self._number(block.arguments), steps)

    def _number(self, values: Sequence[ir.Value]) -> list[int]:
        return [self.numbers.setdefault(value, len(self.numbers)) for value in values]


def _run(body: Body, arguments: Sequence[Any], role: Role, values: dict[int, Any]) -> Progress:
    values.update(zip(body.arguments, arguments, strict=True))
    for step in body.steps:
        operands = [values[number] for number in step.operands]
        results: Sequence[Any] = ()
        try:
            if step.name not in _TAKE_ASYNC_MMAS and any(isinstance(value, AsyncMma) for value in operands):
                raise Fault("uses the result of an asynchronous MMA before its mma_wait")
            if step.function:
                result = step.function(role, *operands)
                results = result if isinstance(result, list) else [result]
            elif step.name == "scf.for":
                start, stop, stride, *results = operands
                for counter in range(start, stop, stride):
                    iter_args = [np.asarray(counter, start.dtype), *results]
                    results = yield from _run(step.bodies[0], iter_args, role, values)
            elif step.name == "scf.if":
                for branch in step.bodies[:1] if operands[0] else step.bodies[1:]:
                    results = yield from _run(branch, [], role, values)
            elif step.name in ("tile.wait", "tile.acquire"):
                channel, item = operands[0], item_of(operands[1])
                is_wait = step.name == "tile.wait"
                barriers, item = (channel.full, item) if is_wait else (channel.empty, item - channel.slots)
                if not barriers.is_complete(item):
                    yield step.op, barriers, item
                barriers.require_previous(role, item)
                barriers.pass_through(role, item)
            else:
                return operands
        except Fault as fault:
            raise error_at(
                step.op, f"{step.name} in {role.name}: {fault}", note=f"block {role.block}"
            ) from None
        values.update(zip(step.results, results, strict=False))
    return []


def _may_go_on(_op: ir.OpView, barriers: Barriers, item: int) -> bool:
    return barriers.is_complete(item)


def _deadlock(paused: dict[Role, tuple[ir.OpView, Barriers, int]]) -> CompileError:
    waits = [
        f"\n  {source_line(op.location)}: {role.name} waits for "
        f"{barriers.describe(item)} to be {barriers.verb}"
        for role, (op, barriers, item) in paused.items()
    ]
    return CompileError(f"deadlock in block {next(iter(paused)).block}:{''.join(waits)}")


def _parties(channel: tile.Channel, kind: type) -> int:
    """How many warpgroups do an op of `kind` to each of the channel's items."""

    def role_of(op: ir.OpView) -> ir.OpView:
        return op if isinstance(op, tile.Role) or name_of(op) == "func.func" else role_of(parent_of(op))

    def roles(kind: type) -> set[ir.Operation]:
        return {role_of(op).operation for op in users(channel.result) if isinstance(op, kind)}

    alone = roles(tile.Commit) if channel.round_robin else set()
    return sum(1 if role in alone else getattr(role.opview, "warpgroups", 1) for role in roles(kind))
