"""Whether a layer is taken or left to vLLM, and the log of that."""

import re
from collections.abc import Callable, Mapping

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.platforms import current_platform

logger = init_logger("vllm.tilegate")  # vLLM shows only the loggers under its own
_logged: set[tuple[str, str | None]] = set()


def takes(layer: str, kind: str, obstacles: Mapping[str, object]) -> bool:
    """`obstacles` says which reasons to leave it hold. Only the first of like layers is logged."""
    has_kernels = current_platform.is_cuda() and current_platform.has_device_capability(80)
    everywhere = {
        "the device is no NVIDIA GPU from Ampere on": not (has_kernels or current_platform.is_cpu()),
        "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
    }
    reason = next((reason for reason, holds in {**everywhere, **obstacles}.items() if holds), None)
    if (entry := (re.sub(r"\d+", "", layer), reason)) not in _logged and not get_tensor_model_parallel_rank():
        _logged.add(entry)
        if reason is None:
            logger.info("tilegate takes %s and the layers like it (%s)", layer, kind)
        else:
            logger.warning("tilegate leaves %s and the layers like it (%s): %s", layer, kind, reason)
    return reason is None


def log_others(kind: str, is_other: Callable[[Module], bool]) -> None:
    """A class that a model brings passes through no registry. It shows as it joins its parent."""

    def look_at(_parent: Module, name: str, layer: Module | None) -> None:
        if layer is not None and type(layer).__module__.startswith("vllm.") and is_other(layer):
            takes(getattr(layer, "prefix", name), kind, {f"{type(layer).__name__} is the model's own": True})

    register_module_module_registration_hook(look_at)
