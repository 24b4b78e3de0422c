"""`compile`, which picks a front end by what it is given and hands the graph to the compiler.

`lower` is not public, but the way in for tests and tools:

    module = lower(lambda x, w: x @ w.T, tg.Spec(("T", 64), "f32"), w, target="sm_80", stage="tile")
    with module.context:
        launches = find(module, tile.Launch)
"""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilegate.compiler import building, progress
from tilegate.dialect.ir.errors import CompileError
from tilegate.module import Module
from tilegate.runtime.errors import InputError
from tilegate.runtime.saved import as_path

if TYPE_CHECKING:
    from iree.compiler import ir

    from tilegate.compiler.driver import Pipeline
    from tilegate.generation.interface import Facts

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def compile(
    fn: Any, *arguments: Any, target: str | None = None, dump_dir: str | os.PathLike[str] | None = None
) -> Module:
    """Compiles a Python function of tg operators, a torch.nn.Module, or a .mlir file of any stage.

    Each argument of the function is given as a `Spec`, or as an example array, which fixes all
    its sizes. Any target compiles on any machine; left out, it is the best device present.
    `dump_dir` gets a numbered file of IR after every pass, and then the assembly.
    """
    building.require_compiler()
    from tilegate.compiler.dumps import Instruments

    instruments = None if dump_dir is None else Instruments(as_path(dump_dir, "dump_dir"))
    with progress.showing("Compiling", at_once=_is_model(fn)), _sparing_the_collector():
        pipeline = open_pipeline(fn, arguments, target)
        return Module(building.build(pipeline, instruments), pipeline)


def lower(program: Any, *arguments: Any, target: str | None = None, stage: str) -> ir.OpView:
    """The `builtin.module` op at `stage`, in a context of its own.

    It takes what `compile` takes, or a module op that was built by hand.
    """
    return open_pipeline(program, arguments, target).module_at(stage)


def open_pipeline(program: Any, arguments: Sequence[Any], target: str | None) -> Pipeline:
    from tilegate.compiler.driver import Pipeline
    from tilegate.dialect.targets import target_named

    if _is_model(program):
        from tilegate.pytorch.importer import import_model

        chosen = None if target is None else target_named(target).name  # before the export's many seconds
        module, weights = import_model(program, arguments)
        return Pipeline(module, chosen, type(program).__name__, weights=weights)
    file = Path(program) if isinstance(program, str | os.PathLike) else None
    name = file.stem if file else getattr(program, "__name__", "program")
    return Pipeline(read_program(program, arguments), target, name, file)


def read_program(program: Any, arguments: Sequence[Any]) -> ir.OpView:
    from iree.compiler import ir

    from tilegate.compiler.sources import parse_file
    from tilegate.frontend.tracing import trace_function

    if isinstance(program, ir.Module | ir.OpView | ir.Operation):
        return program.operation.opview
    if isinstance(program, str | os.PathLike):
        if arguments:
            raise InputError(f"arguments: got {len(arguments)}; expected none, since {program} has its types")
        return parse_file(Path(program))
    if not callable(program):
        expected = "a Python function of tg operators, a torch.nn.Module, or the path of a .mlir file"
        raise InputError(f"fn: got a {type(program).__name__}; expected {expected}")
    return trace_function(program, arguments)


@contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """A compile makes many objects, and Python would search all of torch's for garbage again and again."""
    with ExitStack() as cleanup:
        cleanup.callback(gc.set_threshold, *(thresholds := gc.get_threshold()))
        gc.set_threshold(thresholds[0] and _OBJECTS_BETWEEN_COLLECTIONS)
        if not gc.get_freeze_count():
            gc.freeze()
            cleanup.callback(gc.unfreeze)
        yield


def _is_model(program: Any) -> bool:
    return isinstance(program, getattr(sys.modules.get("torch.nn"), "Module", ()))


def compile_step(
    model: Any, target: str, dtype: Any, quantize: Any, page_size: int | None
) -> tuple[Module, Facts, str | None]:
    """A language model's step, and where its tokenizer may be."""
    building.require_compiler()
    from tilegate.compiler.driver import Pipeline
    from tilegate.dialect.targets import target_named

    chosen = target_named(target).name
    with progress.showing("Compiling", at_once=True), _sparing_the_collector():
        progress.note("reading the model")
        try:
            from tilegate.pytorch.stepping import import_step
        except ModuleNotFoundError as problem:
            help = "install tilegate[transformers], or load a folder from LanguageModel.save"
            raise CompileError(f"compiling a language model needs {problem.name}", help=help) from None
        step = import_step(model, dtype, quantize, page_size, is_for_host=chosen == "cpu")
        pipeline = Pipeline(step.module, chosen, step.name, weights=step.weights)
        return Module(building.build(pipeline), pipeline), step.facts, step.tokenizer
