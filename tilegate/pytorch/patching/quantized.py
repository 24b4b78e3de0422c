"""The experts that Transformers itself keeps in FP8 or in MXFP4."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.dialect.formats import BLOCK_ROWS, FORMATS
from tilegate.frontend.operators.moe import moe
from tilegate.frontend.operators.quantized import Quantized
from tilegate.pytorch.patching import forwards
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.runtime.errors import InputError

_PROJECTIONS = ("gate_up_proj", "down_proj")


def is_fp8(module: nn.Module) -> bool:
    return hasattr(module, "down_proj_scale_inv") and module.down_proj.itemsize == 1


def check_fp8(module: nn.Module) -> None:
    for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
        if type(getattr(module, name).data) is not Tensor:
            raise Unsupported(f"{name} is a {type(getattr(module, name).data).__name__}")
        try:
            fp8_weight(module, name)
        except InputError as problem:
            raise Unsupported(f"{name} fits none of our formats ({problem})") from None


def fp8_weight(module: nn.Module, name: str) -> Quantized:
    """DeepSeek-V4 has MXFP4 in the same kind of module."""
    values, scales = getattr(module, name).detach(), getattr(module, f"{name}_scale_inv").detach()
    if values.dtype == torch.int8:
        return Quantized("mxfp4", values, scales if scales.itemsize == 1 else scales.to(torch.float8_e8m0fnu))
    if module.block_size is None:
        return Quantized("fp8", values, scales.flatten(1).float())
    (height, width), rows = module.block_size, values.shape[1]
    if height >= rows and scales.shape[1] == 2:  # the gate has one, and the linear part another
        height = rows // 2
    if height != BLOCK_ROWS or width != FORMATS["fp8_block"].block:
        scales = scales.float().repeat_interleave(height, 1)[:, :rows]
    return Quantized("fp8_block" if width == FORMATS["fp8_block"].block else "fp8_group", values, scales)


def prepare_mxfp4(module: nn.Module) -> Callable[[], None] | None:
    """The block around the experts calls Triton's kernels itself, so it changes too."""
    if type(module).__name__ not in ("Mxfp4GptOssMLP", "Mxfp4GptOssExperts"):
        return None
    experts = getattr(module, "experts", module)
    if any(getattr(experts, f"{name}_precision_config") is None for name in _PROJECTIONS):
        raise Unsupported("its weights are not loaded")
    if experts is not module:
        return partial(forwards.install, module, partial(_route, module))

    def change() -> None:
        for name in _PROJECTIONS:
            _unswizzle(module, name)
        forwards.install(module, partial(_mxfp4_experts, module))

    return change


class _Plain:
    """Stands for a tensor of Triton's in no special layout, so that Transformers can still save it."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    @property
    def storage(self) -> Any:
        return SimpleNamespace(data=self.rows.mT, layout=SimpleNamespace(unswizzle_data=Tensor.detach))


def _unswizzle(module: Any, name: str) -> None:
    inner, hidden = module.intermediate_size, module.hidden_size
    rows, depth = (hidden, inner) if name == "down_proj" else (2 * inner, hidden)

    def plain(tensor: Any, columns: int) -> _Plain:
        return _Plain(
            tensor.storage.layout.unswizzle_data(tensor.storage.data).mT[:, :rows, :columns].contiguous()
        )

    precision = getattr(module, f"{name}_precision_config")
    precision.weight_scale = plain(precision.weight_scale, depth // FORMATS["mxfp4"].block)
    setattr(module, name, plain(getattr(module, name), depth // 2))


def _route(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    logits, weights, ids = module.router(x := hidden_states.flatten(0, -2))
    return module.experts(x, ids, weights).view_as(hidden_states), logits


def _mxfp4_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    w_gate_up, w_down = (
        Quantized(
            "mxfp4", getattr(module, name).rows, getattr(module, f"{name}_precision_config").weight_scale.rows
        )
        for name in _PROJECTIONS
    )
    gate = {"alpha": module.alpha, "beta": 1.0, "limit": module.limit, "interleaved": True}
    biases = {"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
    return moe(hidden_states, w_gate_up, w_down, top_k_index, top_k_weights, **gate, **biases)
