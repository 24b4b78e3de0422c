"""Takes a program through the stages. Not public, but the way in for tests and tools:

    module = lower(lambda x, w: x @ w.T, tg.Spec(("T", 64), "f32"), w, target="sm_80", stage="tile")
    with module.context:
        launches = find(module, tile.Launch)

`lower` takes what `tg.compile` takes, or a module op that was built by hand, and returns the
`builtin.module` op at that stage, in a context of its own.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iree.compiler import ir

from tilegate import tracing
from tilegate.dialect import kernels, tile  # noqa: F401  (importing a dialect registers its ops)
from tilegate.dialect.bytecode import from_bytecode, to_bytecode
from tilegate.dialect.core import MAIN, TARGET_ATTRIBUTE, new_context, symbol, to_attribute, verify
from tilegate.dialect.errors import CompileError
from tilegate.dialect.targets import Target, target_named
from tilegate.lowering import toolchain
from tilegate.lowering.signature import record_promises
from tilegate.passes.manager import Pass, run_passes
from tilegate.runtime.arrays import spec_of
from tilegate.runtime.devices import best_target
from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program

STAGE_ATTRIBUTE = "tg.stage"


def lower(program: Any, *arguments: Any, target: str | None = None, stage: str) -> ir.OpView:
    return Pipeline(read_program(program, arguments), target).module_at(stage)


def read_program(program: Any, arguments: Sequence[Any]) -> ir.OpView:
    if isinstance(program, ir.Module | ir.OpView | ir.Operation):
        return program.operation.opview
    if isinstance(program, str | os.PathLike):
        if arguments:
            raise InputError(f"arguments: got {len(arguments)}; expected none, since {program} has its types")
        return _parse_file(Path(program))
    if not callable(program) or hasattr(program, "state_dict"):
        expected = "a Python function of tg operators, or the path of a .mlir file"
        raise InputError(f"fn: got a {type(program).__name__}; expected {expected}")
    names = tracing.parameter_names(program, len(arguments))
    specs = [spec_of(name, argument) for name, argument in zip(names, arguments, strict=True)]
    return tracing.trace(program, specs, names)


class Pipeline:
    """One program for one target. Each stage is made when it is first asked for, and kept."""

    def __init__(self, module: ir.OpView, target: str | None) -> None:
        first = _text_attribute(module, STAGE_ATTRIBUTE) or "graph"
        self.target = _choose_target(module, first, target)
        stages = ("graph", "kernels", "tile", "layout", self.target.backend, "hal")
        if first not in stages:
            raise CompileError(f"{STAGE_ATTRIBUTE} is {first!r}", help=f"use one of {', '.join(stages)}")
        self.stages = stages[stages.index(first) :]
        with module.context:
            module.attributes[TARGET_ATTRIBUTE] = to_attribute(self.target.name)
            module.attributes[STAGE_ATTRIBUTE] = to_attribute(first)
            if first == "graph":
                record_promises(symbol(module, MAIN))
        self.source = to_bytecode(module)
        self._snapshots = {first: self.source}

    def module_at(self, stage: str) -> ir.OpView:
        """A copy of the module at `stage`, which the caller may change."""
        if stage not in self.stages:
            raise InputError(f"stage: got {stage!r}; expected one of {', '.join(self.stages)}")
        way = self.stages[: self.stages.index(stage) + 1]
        start = max(i for i, name in enumerate(way) if name in self._snapshots)
        module = from_bytecode(self._snapshots[way[start]])
        for name in way[start + 1 :]:
            try:
                run_passes(module, _passes_for(name, self.target))
            except ir.MLIRError as problem:
                raise CompileError(f"cannot make the stage {name!r}", note=str(problem)) from None
            with module.context:
                module.attributes[STAGE_ATTRIBUTE] = to_attribute(name)
            self._snapshots[name] = to_bytecode(module)
        return module

    def text_at(self, stage: str) -> str:
        return str(self.module_at(stage).get_asm(enable_debug_info=True))

    def build(self) -> Program:
        vmfb, ptx = toolchain.compile_module(self.module_at("hal"), self.target)
        return Program(vmfb, "the compiled module", ptx)

    def assembly(self) -> str:
        return toolchain.assembly(self.module_at("hal"), self.target)


def _passes_for(stage: str, target: Target) -> Sequence[Pass | str]:
    # Imported here, so that a compile that the cache answers never loads the passes.
    if stage == "vector":
        from tilegate.lowering.cpu import lower_to_vectors

        return [lower_to_vectors]
    if stage in ("nvvm", "rocdl"):
        from tilegate.lowering.gpu import lower_to_threads

        return [lower_to_threads]
    if stage == "hal":
        from tilegate.lowering.host import build_host_program

        return [build_host_program]
    from tilegate.passes.stages import passes_for

    return passes_for(stage, target)


def _choose_target(module: ir.OpView, stage: str, asked: str | None) -> Target:
    written = _text_attribute(module, TARGET_ATTRIBUTE)
    target = target_named(asked if asked is not None else written or best_target())
    if stage != "graph" and written and target_named(written) != target:
        raise CompileError(
            f"target: got {asked!r}, but this {stage!r} stage was made for {written}",
            help=f'use target="{written}", or start from the stage "graph"',
        )
    return target


def _parse_file(path: Path) -> ir.OpView:
    try:
        source = path.read_bytes()
    except OSError as problem:
        raise InputError(f"fn: cannot read {path}: {problem.strerror}") from None
    with new_context():
        try:
            module = ir.Module.parseFile(str(path)).operation.opview if source.strip() else None
        except ir.MLIRError as problem:
            raise CompileError(f"{path} is not valid MLIR", note=str(problem)) from None
    if module is None:
        raise CompileError(f"{path} is empty", help="write a module with a func.func @main")
    with module.context:
        verify(module)
    return module


def _text_attribute(module: ir.OpView, key: str) -> str | None:
    return str(module.attributes[key]).strip('"') if key in module.attributes else None
