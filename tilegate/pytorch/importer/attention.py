"""Gives a Transformers model our dense attention, through its attention and mask interfaces.

The model builds its usual mask, which also says what it means if `tg.attention` can mean the same.
Then nothing reads the mask's values, and they are never computed.
"""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.dialect.graph.attention import WIDEST_HEAD
from tilegate.frontend.operators.attention import attention
from tilegate.pytorch import masks
from tilegate.pytorch.patching import sparse_attention

_NAME = "tilegate"
_PLAIN = {masks.BOTH, masks.CAUSAL, "bidirectional_mask_function"}


def is_of_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


def install(model: nn.Module) -> None:
    """For one pass without a cache. It changes the model's configuration."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _mask)
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    for part in parts:
        part.config.use_cache = False
        part.config._was_eager = part.config._attn_implementation == "eager"
    for part in parts:
        if part._can_set_attn_implementation():
            part.config._attn_implementation_internal = _NAME  # the public setter reaches all parts
            part.register_forward_pre_hook(_note_positions, with_kwargs=True)
    for module in model.modules():
        sparse_attention.replace_dense_indexer(module)


def _note_positions(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Only positions from the caller can pack several sequences into a row."""
    given = inspect.signature(model.forward).bind_partial(*arguments, **keywords).arguments
    model.config._may_be_packed = (given | keywords).get("position_ids") is not None


def _mask(
    *, mask_function: Any, config: Any, attention_mask: Tensor | None = None, **others: Any
) -> Tensor | None:
    from transformers.masking_utils import sdpa_mask

    others |= {"allow_is_causal_skip": False}
    is_seen = sdpa_mask(mask_function=mask_function, config=config, attention_mask=attention_mask, **others)
    if is_seen is None:
        return None
    dtype = others.get("dtype", torch.float32)
    mask = (~is_seen).to(dtype) * torch.finfo(dtype).min  # as the eager implementation takes it
    parts = masks.parts_of(mask_function) - (
        set() if getattr(config, "_may_be_packed", True) else masks.PACKING
    )
    is_causal = masks.CAUSAL in parts
    has_offsets = others.get("q_offset", 0) != 0 or others.get("kv_offset", 0) != 0
    if parts <= _PLAIN | ({masks.WINDOW} if is_causal else set()) and not has_offsets:
        window = others["local_size"] if masks.WINDOW in parts else None
        mask._meaning = {"key_mask": attention_mask, "causal": is_causal, "window": window}
    return mask


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Tensors are [batch, heads, tokens, d], and the result is [batch, tokens, heads, d]."""
    meaning = getattr(attention_mask, "_meaning", None)
    own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if attention_mask is None:  # then every implementation but the eager one asks the module
        said, config = options.get("is_causal"), getattr(module, "config", None)
        is_causal = getattr(module, "is_causal", True) if said is None else said
        meaning = {"causal": is_causal and not getattr(config, "_was_eager", False)}
        own = None if meaning["causal"] else own
    is_plain = (
        options.get("softcap") is None and options.get("position_bias") is None and not options.get("dropout")
    )
    if meaning is None or not is_plain or max(key.shape[-1], value.shape[-1]) > WIDEST_HEAD:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return (own or sdpa_attention_forward)(module, query, key, value, attention_mask, **options)
    q, k, v = (tensor.transpose(1, 2).to(value.dtype) for tensor in (query, key, value))
    return attention(q, k, v, scale=options.get("scaling"), sinks=options.get("s_aux"), **meaning), None
