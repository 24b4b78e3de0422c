"""The experts of any model that follows Transformers' experts interface."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.utils import parametrize

from tilegate.frontend.operators.moe import moe
from tilegate.pytorch.parallel import expert_parallel_moe, local_experts
from tilegate.pytorch.patching import forwards, quantized
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.patching.gates import Gate
from tilegate.pytorch.quantization.packed import Packed, is_transposed
from tilegate.runtime.errors import InputError


def prepare(module: nn.Module, group: distributed.ProcessGroup | None) -> Callable[[], None] | None:
    if of_mxfp4 := quantized.prepare_mxfp4(module):
        _require_no_group(group)
        return of_mxfp4
    if not all(hasattr(module, flag) for flag in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return None
    if "use_experts_implementation" not in type(module).forward.__code__.co_qualname:
        raise Unsupported("it has a forward of its own")
    if isinstance(obstacle := (gate := Gate(module)).options(module), str):
        raise Unsupported(obstacle)
    if quantized.is_fp8(module):
        _require_no_group(group)
        quantized.check_fp8(module)
        return partial(forwards.install, module, partial(_forward, module, gate, moe))
    if group is not None and getattr(module, "has_post_expert_norm", False):
        raise Unsupported("its experts' norms cannot be shared out")
    if group is not None and parametrize.is_parametrized(module):
        raise Unsupported("its parametrised weights cannot be shared out")
    check_weights(module, are_shared_out=group is not None)
    operator: Callable[..., Tensor] = moe
    kept = None
    if group is not None:
        kept = local_experts(count := len(module.down_proj), group)
        operator = partial(expert_parallel_moe, num_experts=count, group=group)

    def change() -> None:
        rearrange(module, kept)
        forwards.install(module, partial(_forward, module, gate, operator))

    return change


def check_weights(module: nn.Module, are_shared_out: bool = False) -> None:
    for name, weight in module.named_parameters(recurse=False):
        if type(weight.data) is not Tensor or weight.dtype not in (torch.float32, torch.bfloat16, torch.half):
            raise Unsupported(f"{name} is a {type(weight.data).__name__} of {weight.dtype}")
        if weight.is_meta and (not _as_rows(module, weight).is_contiguous() or are_shared_out):
            raise Unsupported(f"{name} has to be rearranged, but is not loaded")


def _require_no_group(group: distributed.ProcessGroup | None) -> None:
    if group is not None:
        raise Unsupported("its quantised weights cannot be shared out")


def _forward(
    module: nn.Module,
    gate: Gate,
    operator: Callable[..., Tensor],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    if isinstance(options := gate.options(module), str):
        if operator is not moe:
            raise InputError(
                f"{type(module).__name__} has changed since its experts were shared out: {options}"
            )
        output: Tensor = type(module).forward(module, hidden_states, top_k_index, top_k_weights)
        return output
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w_gate_up, w_down = operand(module, first), operand(module, "down_proj")
    if module.has_bias:
        options = options | {
            "gate_up_bias": getattr(module, f"{first}_bias"),
            "down_bias": module.down_proj_bias,
        }
    x = hidden_states if quantized.is_fp8(module) else hidden_states.to(module.down_proj.dtype)
    order = weight.order if isinstance(weight := getattr(module, first), Packed) else None
    has_norm = getattr(module, "has_post_expert_norm", False)
    if order is None and not has_norm:
        return operator(x, w_gate_up, w_down, top_k_index, top_k_weights, **options).to(hidden_states.dtype)
    # Each expert has an order of its inputs or a norm of its own, so each choice becomes a token.
    x, ids = x[:, None].expand(*top_k_index.shape, -1), top_k_index.reshape(-1, 1)
    if order is not None:
        x = x.gather(2, order[top_k_index.clamp(0, len(order) - 1)])
    y = operator(
        x.flatten(0, 1), w_gate_up, w_down, ids, torch.ones_like(ids, dtype=torch.float32), **options
    )
    if has_norm:
        y = module._apply_post_expert_norm(y, ids[:, 0].clamp(0, module.num_experts - 1))
    return (y.view(x.shape) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def make_traceable(module: nn.Module, reason: str) -> str:
    """For a copy's module that stays as it is. In Transformers' other ways, sizes depend on the routing."""
    if not (hasattr(module, "_apply_gate") and hasattr(module, "config")):
        return reason
    module.config = copy.copy(module.config)
    module.config._experts_implementation_internal = "batched_mm"
    return f"{reason}, so the weights of each token's experts are gathered"


def operand(module: nn.Module, name: str) -> Any:
    if quantized.is_fp8(module):
        return quantized.fp8_weight(module, name)
    weight = getattr(module, name)
    return weight.rows() if isinstance(weight, Packed) else _as_rows(module, weight)


def rearrange(module: nn.Module, kept: slice | None = None) -> None:
    """Replaces the parameters, one at a time, by the experts that are `kept`, laid out for `tg.moe`.

    A transposed one becomes a transposed view of memory in our order. It so keeps its shape and
    its values, and checkpoints load and save as before.
    """
    for name in [name for name, _ in module.named_parameters(recurse=False)]:
        old = getattr(module, name)
        rows = _as_rows(module, old.data[kept or slice(None)])
        if kept:
            rows = rows.clone(memory_format=torch.contiguous_format)
            setattr(module, name, nn.Parameter(_as_rows(module, rows), old.requires_grad))
        elif not rows.is_contiguous():
            old.data = _as_rows(module, rows.contiguous())  # for all modules that share the parameter


def _as_rows(module: nn.Module, tensor: Tensor) -> Tensor:
    """A view with a row for each output of an expert; or, of such a view, the module's own shape."""
    return tensor.mT if is_transposed(module) and tensor.ndim == 3 else tensor
