"""Declares passes and runs them in MLIR's pass manager."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir, passmanager

from tilegate.dialect.core import TARGET_ATTRIBUTE, error_at, name_of, verify, walk
from tilegate.dialect.targets import Target, target_named

Rewrite = Callable[[ir.OpView, Target], None]


@dataclass(frozen=True)
class Pass:
    name: str
    rewrite: Rewrite
    removes: tuple[type, ...] = ()

    def __call__(self, operation: ir.Operation, _handle: object) -> None:
        module = operation.opview
        with module.context, module.location:
            self.rewrite(module, target_of(module))
            for op in walk(module) if self.removes else ():
                if isinstance(op, self.removes):
                    raise error_at(op, f"{self.name} left a {name_of(op)} behind")


def compiler_pass(name: str, removes: Sequence[type] = ()) -> Callable[[Rewrite], Pass]:
    """A pass reads only the module and its target; `removes` lists ops that must not outlive it."""
    return lambda rewrite: Pass(name, rewrite, tuple(removes))


def target_of(module: ir.OpView) -> Target:
    return target_named(module.attributes[TARGET_ATTRIBUTE].value)


def run_passes(module: ir.OpView, passes: Sequence[Pass | str]) -> None:
    """Runs our passes, and MLIR's own where a string names one, then our verifiers."""
    manager = passmanager.PassManager("builtin.module", module.context)
    for entry in passes:
        if isinstance(entry, str):
            manager.add(entry)
        else:
            manager.add(entry, entry.name, entry.name)
    manager.run(module)
    with module.context:
        verify(module)
