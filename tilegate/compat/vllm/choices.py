"""Whether a layer is taken or left to vLLM, and the log of that."""

import re
from collections.abc import Mapping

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
