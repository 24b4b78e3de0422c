"""Switches a Transformers model to our operators, with one file for each kind of layer."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from itertools import filterfalse

from torch import distributed, nn

from tilegate.pytorch.patching import (
    attention,
    block_indexer,
    experts,
    forwards,
    indexer,
    recurrences,
    scaled_experts,
)
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.runtime.errors import InputError

Prepare = Callable[[nn.Module], Callable[[], None] | None]
"""What would change a module, if it is of that kind. It changes nothing yet."""
_EXPECTED = "expected one with mixture-of-experts layers, or linear, latent or sparse attention"


def patch(model: nn.Module, *, expert_group: distributed.ProcessGroup | None = None) -> list[str]:
    """Makes `model` run tilegate's operators, in place, and returns the names of the modules changed.

    With `expert_group`, this rank keeps only its `local_experts`, and all ranks of the group must
    then call the model together.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model: got a {type(model).__name__}; expected a torch.nn.Module")
    if any(map(forwards.is_installed, model.modules())) and expert_group is not None:
        raise InputError("expert_group: got one for a model that is patched; expected it in the first call")

    before = set(filter(forwards.is_installed, model.modules()))
    obstacles = _switch(model, _all_kinds(expert_group))
    reasons = {type(module).__name__: reason for module, reason in obstacles.items()}
    said = [f"{kind} stays as it is: {reason}" for kind, reason in reasons.items()]
    if not any(map(forwards.is_installed, model.modules())):
        problem = f"model: got a {type(model).__name__} with nothing to replace; {_EXPECTED}"
        raise InputError(". ".join([problem, *said]))
    for obstacle in said:
        warnings.warn(obstacle, stacklevel=2)
    return [name for name, own in model.named_modules() if forwards.is_installed(own) and own not in before]


def patch_copy(model: nn.Module, *, only_experts: bool = False) -> None:
    """For a model that is about to be compiled. What stays as it is gets a note, and no warning."""
    for module, reason in _switch(model, _experts(None) if only_experts else _all_kinds(None)).items():
        forwards.leave(module, experts.make_traceable(module, reason))


def _all_kinds(group: distributed.ProcessGroup | None) -> list[Prepare]:
    others = recurrences, attention, indexer, block_indexer
    return [*_experts(group), *(kind.prepare for kind in others), _refuse_unknown]


def _experts(group: distributed.ProcessGroup | None) -> list[Prepare]:
    return [
        *(partial(kind.prepare, group=group) for kind in (experts, scaled_experts)),
        _refuse_unknown_experts,
    ]


def _switch(model: nn.Module, kinds: list[Prepare]) -> dict[nn.Module, str]:
    """Changes the modules that it can, and says why each other one of those kinds stays as it is."""
    changes, obstacles = [], {}
    for module in filterfalse(forwards.is_installed, model.modules()):
        try:
            if change := next(filter(None, (prepare(module) for prepare in kinds)), None):
                if not forwards.has_own_forward(module):
                    raise Unsupported("something else has replaced its forward")
                changes.append(change)
        except Unsupported as reason:
            obstacles[module] = str(reason)
    for change in changes:
        change()
    return {module: reason for module, reason in obstacles.items() if not forwards.is_installed(module)}


# These go by looks alone, so that no such layer is left behind without a word.


def _refuse_unknown_experts(module: nn.Module) -> None:
    has_weights = any(True for _ in module.parameters(recurse=False)) or isinstance(module, nn.ModuleList)
    has_list = type(getattr(module, "experts", None)) in (nn.ModuleList, nn.ModuleDict)
    if has_list or (type(module).__name__.endswith("Experts") and has_weights):
        raise Unsupported("it is a mixture of experts of a form that we do not know")


def _refuse_unknown(module: nn.Module) -> None:
    name = type(module).__name__
    if "A_log" in module._parameters and not name.endswith("Gate"):
        raise Unsupported("it is a recurrence of a form that we do not know")
    if name.endswith("Indexer"):
        raise Unsupported("it is an indexer of a form that we do not know")
    if getattr(module, "indexer", None) is not None:
        raise Unsupported("it is sparse attention of a form that we do not know")
