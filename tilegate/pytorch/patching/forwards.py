"""Gives one module another `forward`, and leaves its class and all other instances alone."""

import inspect
from collections.abc import Callable, Collection, Mapping
from types import CellType, FunctionType
from typing import Any

from torch import nn


class Unsupported(Exception):
    """Says why a module of a known kind stays as it is."""


class Forward:
    """A module's own `forward`, in which some global names stand for something else.

    All that surrounds the operator, such as projections, masks and caches, stays Transformers' code.
    """

    def __init__(self, module: nn.Module, names: Mapping[str, Any]) -> None:
        self.module, self.names = module, names
        self.function = rebound(type(module).forward, names)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(self.module, *arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.names)


def uses(module: nn.Module, names: Collection[str]) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and set(names) <= set(code.co_names)


def require_use(module: nn.Module, names: Collection[str]) -> None:
    if not uses(module, names):
        raise Unsupported(f"in this version of Transformers it does not call {' and '.join(names)}")


def runs_as_written(module: nn.Module) -> bool:
    """Whether calling it only runs its class's `forward`. If so, we may do its work without calling it."""
    everywhere = nn.modules.module
    hooks = module._forward_hooks, module._forward_pre_hooks
    if any(hooks) or everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        return False
    if hook := getattr(module, "_hf_hook", None):  # Accelerate's may do no more than move the inputs
        return type(hook).__name__ == "AlignDevicesHook" and not hook.offload and has_own_forward(module)
    return has_own_forward(module)


def has_own_forward(module: nn.Module) -> bool:
    """Whether this instance has been given no other."""
    given = module.__dict__.get(_name_of_forward(module))
    return given is None or getattr(given, "__func__", None) is type(module).forward


def install(module: nn.Module, forward: Callable[..., Any]) -> None:
    setattr(module, _name_of_forward(module), forward)
    mark(module)


def mark(module: nn.Module) -> None:
    module._runs_tilegate = True


def leave(module: nn.Module, reason: str | None) -> None:
    """Notes, in a copy that is being compiled, why one of our operators does not run the module."""
    module._stays_because = reason


def why_left(module: nn.Module) -> str | None:
    return vars(module).get("_stays_because")


def observe(model: nn.Module, hook: Callable[..., None]) -> None:
    """Hooks its layers, but none whose work we may do: those have no parts, or only a `mark`."""
    for module in model.modules():
        if module._modules and not (is_installed(module) and has_own_forward(module)):
            module.register_forward_hook(hook)


def rebind(module: nn.Module, names: Mapping[str, Any]) -> None:
    """Adds to the names of its `Forward`, if it has one."""
    if isinstance(old := module.__dict__.get(_name_of_forward(module)), Forward):
        install(module, type(old)(module, {**old.names, **names}))


def is_installed(module: nn.Module) -> bool:
    return hasattr(module, "_runs_tilegate")


def _name_of_forward(module: nn.Module) -> str:
    """With a `device_map`, Accelerate owns `forward`, and calls the module's own by another name."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def rebound(function: Any, names: Mapping[str, Any]) -> FunctionType:
    """A copy of `function` and of the decorators around it."""
    scope, cells = function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = CellType(rebound(wrapped, names))
        cells = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        scope = {**scope, **names}
        del scope["__name__"]  # or torch.compile would look the names up in the original module
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
