"""Gives a Transformers model our dense attention, through its attention and mask interfaces.

The model builds its usual mask, which also says what it means if `tg.attention` can mean the same.
Then nothing reads the mask's values, and they are never computed.
"""

import inspect
import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.dialect.graph.attention import WIDEST_HEAD
from tilegate.frontend.operators.attention import attention
from tilegate.pytorch import masks
from tilegate.pytorch.patching import compression, forwards, older_indexer
from tilegate.pytorch.patching.attention import INTERFACE

_NAME = "tilegate"
_BIDIRECTIONAL = {masks.BOTH, "bidirectional_mask_function"}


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
        older_indexer.replace_dense_indexer(module)
        compression.allow_any_length(module)
        is_attention = type(module).__name__.endswith("Attention") and forwards.uses(module, ["softmax"])
        if is_attention and not forwards.uses(module, [INTERFACE]):
            forwards.leave(module, "it does without the attention interface, so all its scores are stored")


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
    reach = {} if parts <= _BIDIRECTIONAL else masks.window_options(parts, others.get("local_size"))
    has_offsets = others.get("q_offset", 0) != 0 or others.get("kv_offset", 0) != 0
    if reach is not None and not has_offsets:
        mask._meaning = {"key_mask": attention_mask, "causal": masks.CAUSAL in parts} | reach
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
    meaning = masks.meaning_of(attention_mask)
    own = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    if attention_mask is None:  # then every implementation but the eager one asks the module
        said, config = options.get("is_causal"), getattr(module, "config", None)
        is_causal = getattr(module, "is_causal", True) if said is None else said
        meaning = {"causal": is_causal and not getattr(config, "_was_eager", False)}
        own = None if meaning["causal"] else own
    if obstacle := _obstacle(meaning, key, value, options):
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        forwards.leave(module, f"{obstacle}, so all its scores are stored")
        return (own or sdpa_attention_forward)(module, query, key, value, attention_mask, **options)
    q, k, v = (tensor.transpose(1, 2).to(value.dtype) for tensor in (query, key, value))
    assert meaning is not None
    attend = partial(
        attention, scale=options.get("scaling"), sinks=options.get("s_aux"), softcap=options.get("softcap")
    )
    if not meaning.get("chunked") or (key_mask := meaning["key_mask"]) is None:
        return attend(q, k, v, **meaning), None
    padding = (key_mask.cumsum(1) == 0).sum(1, keepdim=True)  # chunks begin at the first token
    q, k, v, key_mask = (_rolled(tensor, padding) for tensor in (q, k, v, key_mask))
    return _rolled(attend(q, k, v, **meaning | {"key_mask": key_mask}), q.shape[1] - padding), None


def _obstacle(
    meaning: dict[str, Any] | None, key: Tensor, value: Tensor, options: dict[str, Any]
) -> str | None:
    if meaning is None:
        return "its mask says more than causality, padding and a window"
    if extra := masks.further_term(options):
        return f"its attention takes {extra}"
    if isinstance(key.shape[1], torch.SymInt):
        return "its number of heads varies"
    width = max(key.shape[-1], value.shape[-1])
    return f"its heads are wider than {WIDEST_HEAD}" if width > WIDEST_HEAD else None


def _rolled(x: Tensor, steps: Tensor) -> Tensor:
    """Each sequence of x [batch, tokens, ...] to the left, by steps [batch, 1]."""
    owners, places = (torch.arange(extent, device=x.device) for extent in x.shape[:2])
    return x[owners[:, None], (places + steps) % x.shape[1]]
