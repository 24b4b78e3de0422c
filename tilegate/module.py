"""`compile` and `load`, and the module that both return."""

from __future__ import annotations

import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilegate.dialect.errors import CompileError
from tilegate.runtime import saved
from tilegate.runtime.errors import InputError
from tilegate.runtime.program import Program

if TYPE_CHECKING:
    from tilegate.driver import Pipeline


class Module:
    """A compiled program. `compile` and `load` make one."""

    def __init__(self, program: Program, pipeline: Pipeline | None = None) -> None:
        self._program, self._pipeline = program, pipeline

    def __call__(self, *arguments: Any) -> Any:
        """Runs through IREE, and returns the kind of array that the first argument is, on its device."""
        return self._program(*arguments)

    @property
    def target(self) -> str:
        return self._program.plan.target

    @property
    def stages(self) -> list[str]:
        """The names that `ir` takes, in order. A loaded module has none."""
        return list(self._pipeline.stages) if self._pipeline else []

    def ir(self, stage: str) -> str:
        """The MLIR of one stage. Written to a file, `compile` resumes from it."""
        return self._compiled().text_at(stage)

    def asm(self) -> str:
        """The PTX, AMD ISA or CPU assembly of all kernels."""
        return "\n".join(self._program.ptx.values()) or self._compiled().assembly()

    def explain(self) -> str:
        """Each launch with its schedule, tiling and memory, and the reasons for them."""
        return self._program.plan.explanation

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one .vmfb, for `load`. A failure leaves any earlier file as it was."""
        try:
            saved.write_atomically(_as_path(path).resolve(), self._program.vmfb)
        except OSError as problem:
            raise type(problem)(problem.errno, problem.strerror, os.fspath(path)) from None

    def __repr__(self) -> str:
        return f"<tilegate.Module ({', '.join(self._program.signature.names)}) for {self.target}>"

    def _compiled(self) -> Pipeline:
        if self._pipeline is None:
            raise InputError(f"{self._program.name} holds no IR or assembly; use the module from tg.compile")
        return self._pipeline


def compile(fn: Any, *arguments: Any, target: str | None = None) -> Module:
    """Compiles a Python function of tg operators, or the path of a .mlir file of any stage.

    Each argument of the function is given as a `Spec`, or as an example array, which fixes all
    its sizes. Any target compiles on any machine; left out, it is the best device present.
    """
    driver = import_compiler("driver")
    pipeline = driver.Pipeline(driver.read_program(fn, arguments), target)
    program = import_compiler("cache").fetch(pipeline.source, pipeline.target.name, pipeline.build)
    return Module(program, pipeline)


def load(path: str | os.PathLike[str]) -> Module:
    """A module that `Module.save` wrote. Neither this nor running it needs IREE's compiler."""
    try:
        vmfb = _as_path(path).read_bytes()
    except OSError as problem:
        raise InputError(f"path: cannot read {path}: {problem.strerror}") from None
    return Module(Program(vmfb, os.fspath(path)))


@cache
def import_compiler(name: str) -> Any:
    """One of our modules that needs the compiler, which a machine that only loads modules may lack."""
    try:
        return import_module(f"tilegate.{name}")
    except ModuleNotFoundError as problem:
        advice = "install tilegate with its dependencies, or run a saved module with tg.load"
        raise CompileError(f"compiling needs {problem.name}, which is not installed", help=advice) from None


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"path: got a {type(path).__name__}; expected a str or a Path")
    return Path(path)
