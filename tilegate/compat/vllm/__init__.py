"""The plugin for vLLM, which calls `register` in each of its processes.

Nothing of vLLM is imported or changed until `TILEGATE_VLLM` asks for it.
"""

import os
from functools import cache
from importlib import import_module, metadata

from tilegate.runtime.errors import InputError

SWITCH = "TILEGATE_VLLM"
PARTS = ("moe", "recurrent", "sparse_mla")
"""The modules that each replace one kind of layer."""
RELEASE = "0.35."


def register() -> None:
    if not (parts := chosen_parts()):
        return
    if not (version := metadata.version("vllm")).startswith(RELEASE):
        raise InputError(f"{SWITCH}: got vLLM {version}; expected {RELEASE}x, whose layers the plugin knows")
    from vllm import envs

    # vLLM hands its own variables to remote workers, and keys its compiled graphs by them.
    envs.environment_variables[SWITCH] = chosen_parts
    for part in parts:
        _replace_layers(part)


def chosen_parts() -> list[str]:
    if (setting := os.environ.get(SWITCH, "").strip()) in ("", "0", "1"):
        return list(PARTS) if setting == "1" else []
    if not (names := {name.strip() for name in setting.split(",")}) <= set(PARTS):
        raise InputError(f"{SWITCH}: got {setting!r}; expected 0, 1 or some of {','.join(PARTS)}")
    return [part for part in PARTS if part in names]


@cache
def _replace_layers(part: str) -> None:
    import_module(f"{__name__}.{part}").replace_layers()
