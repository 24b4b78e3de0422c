"""Attention layers, bound to paged caches through Transformers' attention and mask interfaces."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tilegate.frontend.operators.attention import paged_attention
from tilegate.frontend.operators.sparse_mla import sparse_mla_decode, write_mla_cache
from tilegate.pytorch import masks
from tilegate.pytorch.patching import forwards, latent
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.stepping import batch

_NAME = "tilegate_paged"
_KNOWN_TENSORS = {"s_aux", "indices", "position_ids", "cache_position"}


class Mask(NamedTuple):
    """What a model's mask means. It has no values."""

    window: int | None
    obstacle: str | None


def bind(model: nn.Module) -> None:
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _mask)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation_internal = _NAME  # the public setter checks for kernels
        if forwards.uses(module, ["expand_kv"]) and latent.can_absorb(module):
            module.expand_kv = partial(latent.keys_and_values, module)
            forwards.install(module, forwards.Forward(module, {"build_attention_mask_from_topk": _causal}))


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Mask:
    parts = masks.parts_of(mask_function) - masks.PACKING
    if masks.CAUSAL not in parts or parts - {masks.CAUSAL, masks.WINDOW, masks.BOTH}:
        return Mask(None, f"its mask is made of {', '.join(sorted(parts))}, not causal with at most a window")
    return Mask(local_size if masks.WINDOW in parts else None, None)


def _causal(*_: Any, **__: Any) -> Mask:
    return Mask(None, None)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Tensors are [1, heads, tokens, d], and the result is [1, tokens, heads, d]."""
    window, scale = _window_of(module, attention_mask), options.get("scaling") or query.shape[-1] ** -0.5
    if unknown := [
        n for n, given in options.items() if isinstance(given, Tensor) and n not in _KNOWN_TENSORS
    ]:
        raise Unsupported(f"its attention takes {unknown[0]}")
    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    step, sinks, is_absorbed = batch.current(), options.get("s_aux"), "expand_kv" in vars(module)
    if is_absorbed:
        q = latent.absorb(module, q)
    keys = step.pages(module, "keys", k.shape[1:], k.dtype, window)

    if (indices := options.get("indices")) is not None:
        if not is_absorbed or window:
            raise Unsupported("its attention is sparse, but not over all of a latent cache")
        write_mla_cache(keys, k[:, 0], step.cache_rows(step.positions[:, None])[:, 0])
        rows = step.cache_rows(indices[0])
        out = sparse_mla_decode(q[:, None], keys, rows[:, None], scale, v.shape[-1], sinks)[0][:, 0]
    else:
        tables = step.block_table(window), step.cu_seqlens, step.seq_lens
        attend = partial(
            paged_attention, scale=scale, window=window, sinks=sinks, softcap=options.get("softcap")
        )
        if is_absorbed:
            out = attend(q, k, None, keys, None, *tables, value_width=v.shape[-1])[0]
        else:
            out = attend(q, k, v, keys, step.pages(module, "values", v.shape[1:], v.dtype, window), *tables)[
                0
            ]
    return (latent.expand(module, out) if is_absorbed else out)[None], None


def _window_of(module: nn.Module, mask: Any) -> int | None:
    if mask is None and getattr(module, "is_causal", False):
        return None
    if not isinstance(mask, Mask):
        raise Unsupported("it makes a mask of its own")
    if mask.obstacle:
        raise Unsupported(mask.obstacle)
    return mask.window
