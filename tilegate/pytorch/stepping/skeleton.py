"""A copy of a model without its weights, which we are free to change."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tilegate.pytorch.quantization.packed import is_transposed
from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import dtype_name

Readers = dict[str, Callable[[], Tensor]]
_FLOATS = ("bf16", "f16", "f32")
_UNBOUNDED_CONTEXT = 2**20
"""For a model that has no positions."""


class Skeleton(NamedTuple):
    model: Any
    """Its parameters and buffers are on the meta device."""
    readers: Readers
    """For each of their keys, a function that gives the tensor."""
    tokenizer: str | None
    """Where the model's own may be."""


class Weights(Mapping[str, Tensor]):
    """Each is read when it is asked for, in the type that the step takes, and is not kept."""

    def __init__(self, traced: Mapping[str, Tensor], readers: Readers, is_for_host: bool) -> None:
        self._traced, self._readers, self._is_for_host = traced, readers, is_for_host

    def __getitem__(self, key: str) -> Tensor:
        expected = self._traced[key]
        tensor = (self._readers[key]() if expected.is_meta else expected).detach()
        return tensor.to("cpu" if self._is_for_host else tensor.device, expected.dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._traced)

    def __len__(self) -> int:
        return len(self._traced)


def skeleton_of(model: Any, dtype: torch.dtype | None) -> Skeleton:
    if not isinstance(model, PreTrainedModel) or model.config.is_encoder_decoder or not model.can_generate():
        expected = "a hub name, a folder, or a causal language model of Transformers"
        raise InputError(f"model: got a {type(model).__name__}; expected {expected}")
    tensors = tensors_of(model)
    if unloaded := [key for key, tensor in tensors.items() if tensor.is_meta]:
        raise InputError(f"model: {unloaded[0]} is offloaded or has no values; give the checkpoint's folder")
    if stored := [
        key for key, weight in model.named_parameters() if weight.itemsize == 1 or key.endswith("_packed")
    ]:
        raise InputError(f"model: {stored[0]} is quantised; give the checkpoint's folder")
    ours = copy.deepcopy(model, {id(tensor): _on_meta(tensor) for tensor in tensors.values()}).eval()
    for module in ours.modules():
        if vars(module).pop("_hf_hook", None):  # Accelerate's, which moves tensors between devices
            module.forward = vars(module).pop("_old_forward")
    if dtype is not None and dtype != model.dtype:
        set_dtype(ours, dtype)
    readers: Readers = {key: tensor.detach for key, tensor in tensors.items()}
    return Skeleton(ours, readers, model.name_or_path or None)


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied one is there under each of its keys."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def torch_dtype(given: Any) -> torch.dtype | None:
    if given is not None and dtype_name(given) not in _FLOATS:
        raise InputError(f'dtype: got {given!r}; expected "bf16", "f16" or "f32"')
    return None if given is None else arrays.torch_dtype(dtype_name(given))


def set_dtype(model: Any, dtype: torch.dtype) -> None:
    """As `from_pretrained` does: tables such as RoPE's stay in f32, and so does what the model names."""
    kept = model._get_dtype_plan(dtype)
    for key, parameter in model.named_parameters():
        if parameter.is_floating_point():
            own = (kept[pattern] for pattern in kept if re.search(pattern.replace("*", ".*"), key))
            parameter.data = parameter.data.to(next(own, dtype))


def store_rows_first(model: nn.Module) -> None:
    """Some weights are [in, out]. As transposed views they are rearranged once, and not at every step."""
    for module in model.modules():
        if is_transposed(module):
            for weight in module.parameters(recurse=False):
                if weight.ndim == (2 if isinstance(module, Conv1D) else 3):
                    weight.data = weight.data.mT.contiguous().mT


def fix_frequencies(skeleton: Skeleton) -> int:
    """Returns the context within which no token's rotation depends on the longest sequence of its batch."""
    config = skeleton.model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or _UNBOUNDED_CONTEXT
    for module in skeleton.model.modules():
        if not (kinds := getattr(module, "rope_type", None)) or not hasattr(module, "config"):
            continue
        parameters = module.config.rope_parameters
        each = [parameters] if isinstance(kinds, str) else [parameters[name] for name in kinds]
        for own in filter(lambda own: own.get("rope_type") == "longrope", each):
            context = min(context, own["original_max_position_embeddings"])
        module.rope_type = "default" if isinstance(kinds, str) else dict.fromkeys(kinds, "default")
    for key in [key for key in skeleton.readers if key.endswith("original_inv_freq")]:
        skeleton.readers[key.removesuffix("original_inv_freq") + "inv_freq"] = skeleton.readers[key]
    return context


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device="meta")
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty
