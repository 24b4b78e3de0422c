"""`Module`, the face of a loaded program and of the compiler's record of it, and `load`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tilegate.compiler import building
from tilegate.dialect.ir.errors import CompileError
from tilegate.frontend.hooks import FOREIGN_TENSORS
from tilegate.frontend.variants import Variants
from tilegate.runtime.errors import InputError
from tilegate.runtime.hal import IREE_VERSION
from tilegate.runtime.program import Program
from tilegate.runtime.quantized import arrays_in
from tilegate.runtime.saved import as_path, origin_of, write_file
from tilegate.runtime.weights import Weights, read_weights

if TYPE_CHECKING:
    from tilegate.compiler.driver import Pipeline


class Module:
    """A compiled program. `compile` and `load` make one."""

    def __init__(self, program: Program, pipeline: Pipeline | None = None) -> None:
        self._program, self._pipeline = program, pipeline
        self._variants = Variants(program, pipeline)
        if pipeline is not None:
            program.stage_text = pipeline.text_at
            if pipeline.weights is not None:
                program.weights = Weights(program.plan, pipeline.weights)

    def __call__(self, *arguments: Any) -> Any:
        """Returns the kind of array that the first argument is, on its device.

        On CUDA tensors it is queued on torch's current stream. Any other call runs through IREE, and waits.
        """
        program, inputs = self._program, self._program.weights.with_state(arguments)

        def run() -> Any:
            return self._variants.program_for(inputs)(*inputs)

        named = dict(zip(program.signature.names, arrays_in(arguments), strict=False))
        for foreign in FOREIGN_TENSORS if named else ():
            if foreign.claims(named):
                return foreign.call_module(named, run, bool(program.plan.updated))
        return run()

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

    def save(self, path: str | os.PathLike[str], *, weights: str | os.PathLike[str] | None = None) -> None:
        """Writes one .vmfb, for `load`, and a model's weights to the .safetensors file `weights`.

        A failure leaves the earlier file as it was.
        """
        if weights is not None:
            if as_path(weights, "weights").resolve() == as_path(path).resolve():
                raise InputError(f"weights: got {weights}, which is the module's own path; expected another")
            write_file(weights, self._program.weights.write)
        write_file(path, self._program.vmfb)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained HTML page that shows what the compiler did, and why."""
        pipeline = self._compiled()
        from tilegate.compiler.report import page

        write_file(path, page(pipeline, self._program.plan).encode())

    def autotune(self, *arguments: Any) -> Module:
        """This program with the tilings that are fastest on these arguments. The cache keeps the winners."""
        pipeline, program = self._compiled(), self._program
        inputs = program.signature.adopt(program.weights.with_state(arguments))
        from tilegate.compiler.tuning import tune

        is_model = pipeline.weights is not None or program.plan.weights or program.plan.calls
        tuned = tune(pipeline, inputs, program.weights if is_model else None)
        return Module(building.build(tuned), tuned)

    def _repr_html_(self) -> str | None:
        """A notebook shows the report, or else the plain text of a loaded module."""
        if self._pipeline is None:
            return None
        from tilegate.compiler.report import frame

        return frame(self._pipeline, self._program.plan)

    def __repr__(self) -> str:
        return f"<tilegate.Module ({', '.join(self._program.signature.names)}) for {self.target}>"

    def _compiled(self) -> Pipeline:
        if self._pipeline is None:
            raise InputError(f"{self._program.name} holds no IR or assembly; use the module from tg.compile")
        return self._pipeline


def load(
    path: str | os.PathLike[str], *, weights: str | os.PathLike[str] | Mapping[str, Any] | None = None
) -> Module:
    """A module that `Module.save` wrote. It needs IREE's compiler only if another IREE built it.

    A model's `weights` are a .safetensors file, or arrays by their keys.
    """
    return Module(load_program(path, weights))


def load_program(path: str | os.PathLike[str], weights: Any = None) -> Program:
    try:
        vmfb = as_path(path).read_bytes()
    except OSError as problem:
        raise InputError(f"path: cannot read {path}: {problem.strerror}") from None
    program = _program_for_this_iree(vmfb, os.fspath(path))
    if isinstance(weights, Mapping):
        program.weights = Weights(program.plan, weights)
    elif weights is not None:
        program.weights = read_weights(program.plan, as_path(weights, "weights"))
    return program


def _program_for_this_iree(vmfb: bytes, name: str) -> Program:
    origin = origin_of(vmfb, name)
    if origin.iree == IREE_VERSION or origin.graph is None:
        return Program(vmfb, name)
    try:
        building.require_compiler("install it, or load and save the file on a machine that has it")
        return building.rebuild(origin.graph, name)
    except CompileError as problem:
        raise InputError(
            f"{name} was built by IREE {origin.iree}, and must be built again for {IREE_VERSION}: {problem}"
        ) from None
