"""Switches a Transformers model to our operators, with one file for each kind of layer."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from torch import distributed, nn

from tilegate.pytorch.patching import experts, forwards, indexer, recurrences, sparse_attention
from tilegate.runtime.errors import InputError

_EXPECTED = "expected one with mixture-of-experts layers, linear attention or sparse latent attention"


def patch(model: nn.Module, *, expert_group: distributed.ProcessGroup | None = None) -> list[str]:
    """Makes `model` run tilegate's operators, in place, and returns the names of the modules changed.

    With `expert_group`, this rank keeps only its `local_experts`, and all ranks of the group must
    then call the model together.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model: got a {type(model).__name__}; expected a torch.nn.Module")
    if any(map(forwards.is_installed, model.modules())) and expert_group is not None:
        raise InputError("expert_group: got one for a model that is patched; expected it in the first call")

    changes, obstacles = {}, {}
    for name, module in model.named_modules():
        try:
            if not forwards.is_installed(module) and (change := _prepare(module, expert_group)):
                changes[name] = change
        except forwards.Unsupported as reason:
            obstacles[type(module).__name__] = f"{type(module).__name__} stays as it is: {reason}"
    if not changes and not any(map(forwards.is_installed, model.modules())):
        problem = f"model: got a {type(model).__name__} with nothing to replace; {_EXPECTED}"
        raise InputError(". ".join([problem, *obstacles.values()]))
    for obstacle in obstacles.values():
        warnings.warn(obstacle, stacklevel=2)
    for change in changes.values():
        change()
    return list(changes)


def _prepare(module: nn.Module, group: distributed.ProcessGroup | None) -> Callable[[], None] | None:
    """What would change the module, if it is of a kind that we know. This changes nothing yet."""
    change = (
        experts.prepare(module, group)
        or recurrences.prepare(module)
        or sparse_attention.prepare(module)
        or indexer.prepare(module)
    )
    if not change and (kind := _kind_of(module)):
        raise forwards.Unsupported(f"it is {kind} of a form that we do not know")
    if change and not forwards.has_own_forward(module):
        raise forwards.Unsupported("something else has replaced its forward")
    return change


def _kind_of(module: nn.Module) -> str | None:
    """By its looks alone, so that no such layer is left behind without a word."""
    name, own = type(module).__name__, dict(module.named_parameters(recurse=False))
    if name.endswith("Experts") and (own or isinstance(module, nn.ModuleList)):
        return "a mixture of experts"
    if "A_log" in own and not name.endswith("Gate"):
        return "a recurrence"
    return "an indexer" if name.endswith("Indexer") else None
