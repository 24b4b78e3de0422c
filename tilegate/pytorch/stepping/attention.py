"""Attention layers, bound to paged caches through Transformers' attention and mask interfaces."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tilegate.frontend.operators.attention import paged_attention
from tilegate.frontend.operators.sparse_mla import sparse_mla_decode, write_mla_cache
from tilegate.pytorch import masks
from tilegate.pytorch.patching import choices, forwards, latent
from tilegate.pytorch.patching.attention import INTERFACE
from tilegate.pytorch.patching.choices import Chosen, Entries
from tilegate.pytorch.patching.forwards import Unsupported
from tilegate.pytorch.stepping import batch

_NAME = "tilegate_paged"
_KNOWN_TENSORS = {"s_aux", "indices", "block_indices", "position_ids", "cache_position"}


@dataclass(frozen=True)
class Mask:
    """What a model's mask means. It has no values."""

    reach: dict[str, Any]
    obstacle: str | None = None
    dtype: torch.dtype = torch.float32

    @classmethod
    def __torch_function__(cls, function: Any, kinds: Any, *_: Any, **__: Any) -> Any:
        if Entries not in kinds:
            raise Unsupported(f"its mask goes through {function.__name__}")
        return NotImplemented


def bind(model: nn.Module) -> None:
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _mask)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._attn_implementation_internal = _NAME  # the public setter checks for kernels
            continue
        names: dict[str, Any] = dict(choices.NAMES) if forwards.uses(module, choices.NAMES) else {}
        if forwards.uses(module, ["arange", "get_seq_length"]):
            names["torch"] = _TorchWithPositions()
        if forwards.uses(module, ["expand_kv"]) and latent.can_absorb(module):
            module.expand_kv = partial(latent.keys_and_values, module)
        if names or (forwards.is_installed(module) and forwards.uses(module, [INTERFACE])):  # by `patch`
            forwards.install(module, forwards.Forward(module, names))


class _TorchWithPositions:
    """For a layer that counts its tokens on from the length of the cache."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def arange(*bounds: Any, dtype: torch.dtype = torch.int64, **keywords: Any) -> Tensor:
        positions = batch.current().positions
        if len(bounds) == 1 and statically_known_true(bounds[0] == positions.shape[0]):
            return positions.to(dtype)
        return torch.arange(*bounds, dtype=dtype, **keywords)


def _mask(*, mask_function: Any, local_size: int | None = None, **_: Any) -> Mask:
    parts = masks.parts_of(mask_function) - masks.PACKING
    if (reach := masks.window_options(parts, local_size)) is None:
        return Mask({}, f"its mask is made of {', '.join(sorted(parts))}, not causal with at most a window")
    return Mask(reach)


def _attend(
    module: nn.Module, query: Tensor, key: Any, value: Any, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Tensors are [1, heads, tokens, d], and the result is [1, tokens, heads, d]."""
    if unknown := [
        n for n, given in options.items() if isinstance(given, Tensor) and n not in _KNOWN_TENSORS
    ]:
        raise Unsupported(f"its attention takes {unknown[0]}")
    scale, sinks = options.get("scaling") or query.shape[-1] ** -0.5, options.get("s_aux")
    if isinstance(key, Entries):
        window = _reach_of(module, attention_mask.beside)["window"]
        return _over_window_and_entries(module, query[0].transpose(0, 1), key, window, scale, sinks)[
            None
        ], None

    q, k, v = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    step, is_absorbed = batch.current(), "expand_kv" in vars(module)
    q = latent.absorb(module, q) if is_absorbed else q
    if options.get("indices") is not None:
        attention_mask = Chosen(options["indices"])
    if isinstance(attention_mask, Chosen):
        rows = step.cache_rows(attention_mask.by_head(k.shape[1])[0])
        if is_absorbed:
            cache = step.append(module, "keys", k[:, 0])
            out = sparse_mla_decode(q[:, None], cache, rows, scale, v.shape[2], sinks)[0][:, 0]
        else:
            out = _over_keys(module, q, k, v, rows, scale, sinks)
    else:
        softmax = {"scale": scale, "sinks": sinks, "softcap": options.get("softcap")}
        options = softmax | _reach_of(module, attention_mask)
        out = _over_pages(module, q, k, v, is_absorbed or key is value, options)
    return (latent.expand(module, out) if is_absorbed else out)[None], None


def _over_pages(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, keys_hold_values: bool, options: dict[str, Any]
) -> Tensor:
    step, window = batch.current(), options.get("window")
    keys = step.pages(module, "keys", k.shape[1:], k.dtype, window)
    tables = step.block_table(window), step.cu_seqlens, step.seq_lens
    if keys_hold_values:
        return paged_attention(q, k, None, keys, None, *tables, value_width=v.shape[2], **options)[0]
    values = step.pages(module, "values", v.shape[1:], v.dtype, window)
    return paged_attention(q, k, v, keys, values, *tables, **options)[0]


def _over_keys(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """rows is [T, kv heads, k]."""
    step, (queries, new), heads = batch.current(), choices.as_latent(q, k, v), k.shape[1]
    cache = step.pages(module, "rows", (heads, new.shape[2]), new.dtype).flatten(1, 2)[:, :, None]
    own = step.cache_rows(step.positions)[:, None, None].expand(-1, heads, 1)
    write_mla_cache(cache, new[:, 0], choices.latent_rows(own).flatten())
    out, lse = sparse_mla_decode(queries[:, None], cache, choices.latent_rows(rows), scale, v.shape[2])
    return choices.with_sinks(out.view(*q.shape[:2], -1), lse.view(*q.shape[:2], 1), sinks)


def _over_window_and_entries(
    module: nn.Module, q: Tensor, entries: Entries, window: int, scale: float, sinks: Tensor | None
) -> Tensor:
    assert entries.indices is not None
    step, dtype = batch.current(), entries.rows.dtype
    cache = step.append(module, "keys", entries.beside[0, 0].to(dtype), window)
    recent = step.positions[:, None] - torch.arange(window, dtype=torch.int32, device=q.device)
    return sparse_mla_decode(
        *(
            q[:, None].to(dtype),
            cache,
            step.cache_rows(recent, window=window)[:, None],
            scale,
            q.shape[2],
            sinks,
        ),
        extra_cache=entries.rows,
        extra_indices=entries.indices[:, None],
        extra_topk_length=entries.lengths,
    )[0][:, 0].to(q.dtype)


def _reach_of(module: nn.Module, mask: Any) -> dict[str, Any]:
    if mask is None and getattr(module, "is_causal", False):
        return {}
    if not isinstance(mask, Mask):
        raise Unsupported("it makes a mask of its own")
    if mask.obstacle:
        raise Unsupported(mask.obstacle)
    return mask.reach
