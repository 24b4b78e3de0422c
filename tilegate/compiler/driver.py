"""Takes a module through the stages.

A module says how far it has come: `tg.stage` is its last whole stage, and `tg.passes` lists the
passes of the next one that have run. So its text can be compiled onward after any pass.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from iree.compiler import ir

from tilegate.compiler import cache, extensions, progress
from tilegate.dialect import kernels, tile  # noqa: F401  (importing a dialect registers its ops)
from tilegate.dialect.ir.bytecode import from_bytecode, to_bytecode
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.ops import (
    MAIN,
    TARGET_ATTRIBUTE,
    TUNED_ATTRIBUTE,
    error_at,
    from_attribute,
    symbol,
    to_attribute,
    walk,
)
from tilegate.dialect.ir.printing import text_of
from tilegate.dialect.targets import TARGETS, Target, target_named
from tilegate.lowering.host.signature import record_promises
from tilegate.lowering.iree import toolchain
from tilegate.passes.kernels.numbered_winners import label_winners
from tilegate.passes.manager import Pass, check, diagnosing, run_pass, target_of
from tilegate.runtime import saved
from tilegate.runtime.devices import best_target
from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program

STAGE_ATTRIBUTE, PASSES_ATTRIBUTE = "tg.stage", "tg.passes"


class Step(NamedTuple):
    """A pass that has just run. The next one goes on to change `module`."""

    ran: Pass | str
    module: ir.OpView
    seconds: float
    finished: str | None
    """The stage that this pass completed, if it did."""


class Pipeline:
    """One program for one target. Each stage is made when it is first asked for, and kept."""

    def __init__(
        self,
        module: ir.OpView,
        target: str | None,
        name: str = "program",
        file: Path | None = None,
        weights: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.file, self.weights = name, file, weights
        with module.context, diagnosing(module, "the driver"):
            stage, done = _progress(module)
            self.is_graph, self.is_within_a_stage = stage == "graph" and not done, bool(done)
            self.target = _choose_target(module, target, self.is_graph)
            stages = stages_of(self.target)
            if stage not in stages:
                message = f"{STAGE_ATTRIBUTE} is {stage!r}"
                raise error_at(module, message, help=f"use one of {', '.join(stages)}")
            self.stages = stages[stages.index(stage) + bool(done) :]
            module.attributes[TARGET_ATTRIBUTE] = to_attribute(self.target.name)
            _record_progress(module, stage, done)
            if self.is_graph:
                record_promises(symbol(module, MAIN))
                label_winners(module, self.target)
            elif done:
                _passes_due(module)
        self.runs_users_code = extensions.affect(map(type, walk(module)))
        self.source = to_bytecode(module)
        self._snapshots = {} if done else {stage: self.source}

    @property
    def identity(self) -> bytes:
        """What the cache knows it by. Only running a user's schedule tells what that does today."""
        if not self.runs_users_code:
            return self.source
        self.module_at("hal")
        return self.source + self._snapshots["hal"]

    def first_module(self) -> ir.OpView:
        return from_bytecode(self.source)

    def module_at(self, stage: str) -> ir.OpView:
        """A copy of the module at `stage`, which the caller may change."""
        module = from_bytecode(self.latest(self._way_to(stage)))
        for _ in self._advance(module, stage):
            pass
        return module

    def text_at(self, stage: str) -> str:
        return text_of(self.module_at(stage))

    def steps(self, until: str = "hal") -> Iterator[Step]:
        """Runs every pass from the source on, whatever has been made before."""
        self._way_to(until)
        return self._advance(self.first_module(), until)

    def latest(self, stages: Sequence[str]) -> bytes:
        """The last of `stages` that has been made, or else the source."""
        return next((self._snapshots[s] for s in reversed(stages) if s in self._snapshots), self.source)

    def build(self) -> Program:
        module = self.module_at("hal")
        progress.note("IREE and LLVM")
        with diagnosing(module, "IREE"):
            vmfb, ptx = toolchain.compile_module(module, self.target, cache.fetch_parts)
        graph = text_of(self.first_module(), with_locations=False) if self.is_graph else None
        return Program(saved.seal(vmfb, saved.Origin(toolchain.VERSION, graph)), "the compiled module", ptx)

    def listings(self) -> dict[str, str]:
        return toolchain.listings(self.module_at("hal"), self.target)

    def assembly(self) -> str:
        return "\n".join(self.listings().values())

    def _way_to(self, stage: str) -> Sequence[str]:
        if stage not in self.stages:
            raise InputError(f"stage: got {stage!r}; expected one of {', '.join(self.stages)}")
        return self.stages[: self.stages.index(stage) + 1]

    def _advance(self, module: ir.OpView, until: str) -> Iterator[Step]:
        for step in advance(module, until):
            if step.finished and step.finished not in self._snapshots:
                self._snapshots[step.finished] = to_bytecode(module)
            yield step


def stages_of(target: Target) -> tuple[str, ...]:
    return ("graph", "kernels", "tile", "layout", target.backend, "hal")


def advance(module: ir.OpView, until: str) -> Iterator[Step]:
    while _progress(module)[0] != until:
        yield take_step(module, _passes_due(module)[0])


def take_step(module: ir.OpView, entry: Pass | str) -> Step:
    """Runs any pass. If it is the one that was due, the module records its progress."""
    start, due, finished = time.perf_counter(), _passes_due(module), None
    stage, done = _progress(module)
    progress.note(str(entry))
    run_pass(module, entry)
    with module.context:
        if due == [entry]:
            check(module)
            finished = _stage_after(stage, target_of(module))
            _record_progress(module, finished, [])
        elif due[:1] == [entry]:
            _record_progress(module, stage, [*done, str(entry)])
    return Step(entry, module, time.perf_counter() - start, finished)


def passes_run(module: ir.OpView) -> int:
    """How many passes lie between the stage "graph" and this module."""
    target, (stage, done) = target_of(module), _progress(module)
    stages = stages_of(target)
    return len(done) + sum(len(passes_for(name, target)) for name in stages[1 : stages.index(stage) + 1])


def all_passes() -> dict[str, tuple[str, Pass | str]]:
    """By name and in order, each with the first stage that it leads to."""
    found: dict[str, tuple[str, Pass | str]] = {}
    targets = sorted(TARGETS.values(), key=lambda target: not target.is_gpu)
    for stages in list(zip(*map(stages_of, targets), strict=True))[1:]:
        for stage, target in zip(stages, targets, strict=True):
            for entry in passes_for(stage, target):
                found.setdefault(str(entry), (stage, entry))
    return found


def passes_for(stage: str, target: Target) -> list[Pass | str]:
    # Imported here, so that a compile that the cache answers never loads the passes.
    from tilegate.compiler import pipeline

    return pipeline.passes_for(stage, target)


def _stage_after(stage: str, target: Target) -> str:
    stages = stages_of(target)
    return stages[stages.index(stage) + 1]


def _passes_due(module: ir.OpView) -> list[Pass | str]:
    """What remains to be run of the next stage's passes."""
    target, (stage, done) = target_of(module), _progress(module)
    passes = [] if stage == "hal" else passes_for(_stage_after(stage, target), target)
    names = list(map(str, passes))
    if done and done != names[:-1][: len(done)]:
        help = f"after the stage {stage!r} it lists the first few of {names}"
        raise error_at(module, f"{PASSES_ATTRIBUTE} is {done}", help=help)
    return passes[len(done) :]


def _progress(module: ir.OpView) -> tuple[str, list[str]]:
    return _attribute(module, STAGE_ATTRIBUTE) or "graph", _attribute(module, PASSES_ATTRIBUTE) or []


def _record_progress(module: ir.OpView, stage: str, done: list[str]) -> None:
    module.attributes[STAGE_ATTRIBUTE] = to_attribute(stage)
    module.attributes[PASSES_ATTRIBUTE] = to_attribute(done)
    if not done:
        del module.attributes[PASSES_ATTRIBUTE]


def _choose_target(module: ir.OpView, asked: str | None, is_graph: bool) -> Target:
    written = _attribute(module, TARGET_ATTRIBUTE)
    if written is not None and str(written).lower() not in TARGETS:
        raise error_at(module, f"{written!r} is not a target", help=f"use one of {', '.join(TARGETS)}")
    target = target_named(asked if asked is not None else written or best_target())
    if written and target_named(written) != target:
        if not is_graph:
            raise CompileError(
                f"target: got {asked!r}, but this {_progress(module)[0]!r} stage was made for {written}",
                help=f'use target="{written}", or start from the stage "graph"',
            )
        if TUNED_ATTRIBUTE in module.attributes:
            del module.attributes[TUNED_ATTRIBUTE]
    return target


def _attribute(module: ir.OpView, key: str) -> Any:
    return from_attribute(module.attributes[key]) if key in module.attributes else None
