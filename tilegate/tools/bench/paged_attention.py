"""Attention over a paged cache, and the short convolution: their cases, and other libraries' kernels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import tilegate as tg
from tilegate import reference
from tilegate.tools.bench.attention import sdpa
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peer, Peers, as_eager_call, spread
from tilegate.tools.bench.limits import Demand

PAGE = 64


@dataclass(frozen=True)
class PagedLayers(Case):
    """Each sequence is `tokens` long with its `new` ones. Its pages are shuffled.

    Many layers run in turn, so that their caches come from memory and not from L2.
    """

    operator = "paged_layers"
    narrow_limit = 5e-3
    sequences: int
    tokens: int
    heads: int
    kv_heads: int
    width: int
    new: int = 1
    layers: int = 32

    def _draw(self) -> Arguments:
        pages, count = self.sequences * -(-self.tokens // PAGE), self.sequences * self.new
        q, k, v = (self._normal(count, heads, self.width) for heads in (self.heads, *[self.kv_heads] * 2))
        return {
            "tokens": [q, k, v],
            "tables": [
                torch.randperm(pages).int().view(self.sequences, -1),
                torch.arange(0, count + 1, self.new).int(),
                torch.full((self.sequences,), self.tokens).int(),
            ],
            "caches": [self._normal(pages, PAGE, self.kv_heads, self.width) for _ in range(2 * self.layers)],
        }

    def ours(self, arguments: Arguments) -> Call:
        arrays = [*arguments["tokens"], *arguments["tables"], *arguments["caches"]]
        axes = [*[("T",)] * 3, ("N", "M"), ("N+1",), ("N",), *[("P",)] * (2 * self.layers)]
        specs = [tg.Spec((*own, *x.shape[len(own) :]), x.dtype) for own, x in zip(axes, arrays, strict=True)]
        return as_eager_call(_attend, specs, arrays)

    def expected(self, arguments: Arguments) -> list[Expected]:
        rows = sorted({row - self.new for row in spread(self.new)})
        q, expected = arguments["tokens"][0][None], []
        for k, v in _gathered(**arguments):
            k, v = (x[-1:].double().cpu().numpy() for x in (k, v))
            stops = [self.tokens + row + 1 for row in rows]
            outs = [
                reference.attention(q[:, [r]], k[:, :s], v[:, :s])[0]
                for r, s in zip(rows, stops, strict=True)
            ]
            expected.append(Expected(rows, np.concatenate(outs)))
        return expected

    def demand(self, arguments: Arguments) -> Demand:
        elements = self.layers * self.sequences * self.tokens * self.width
        flops = 2 * elements * self.heads * (2 if self.new == 1 else self.tokens)
        return Demand(flops, 2 * elements * self.kv_heads * self.dtype.itemsize)


def _attend(q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, ...]:
    tables, layers = rest[:3], zip(rest[3::2], rest[4::2], strict=True)
    return tuple(tg.paged_attention(q, k, v, *caches, *tables)[0] for caches in layers)


def _gathered(tokens: list[Tensor], tables: list[Tensor], caches: list[Tensor]) -> list[list[Tensor]]:
    """Each layer's keys and values as [B, Tk, Hkv, d], with the new tokens."""
    block_table, cu_seqlens, seq_lens = tables

    def whole(cache: Tensor, new: Tensor) -> Tensor:
        old = cache[block_table].flatten(1, 2)[:, : seq_lens[0] - cu_seqlens[1]]
        return torch.cat([old, new.unflatten(0, (len(seq_lens), -1))], dim=1)

    return [list(map(whole, caches[first : first + 2], tokens[1:])) for first in range(0, len(caches), 2)]


def unpaged_sdpa(
    backend: SDPBackend, tokens: list[Tensor], tables: list[Tensor], caches: list[Tensor]
) -> Call:
    """Gathering the pages is not timed. A prompt's cache write is one plain copy; decoding has none."""
    q, new = tokens[0].unflatten(0, (len(tables[0]), -1)), torch.stack(tokens[1:])
    is_prompt = q.shape[1] > 1

    def layer(attend: Call) -> Tensor:
        if is_prompt:
            new.clone()
        return attend().flatten(0, 1)

    calls = [sdpa(backend, q, k, v, is_prompt) for k, v in _gathered(tokens, tables, caches)]
    return lambda: list(map(layer, calls))


def flash_attention_3(tokens: list[Tensor], tables: list[Tensor], caches: list[Tensor]) -> Call:
    """With the cache write, as vLLM runs it. All layers share its slots and its plan, which are not timed."""
    from vllm._custom_ops import reshape_and_cache_flash
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    (q, k, v), (block_table, cu_seqlens, seq_lens) = tokens, tables
    new, length, one = int(cu_seqlens[1]), int(seq_lens[0]), q.new_ones((), dtype=torch.float32)
    positions = torch.arange(length - new, length, device=q.device)
    slots = (block_table[:, positions // PAGE] * PAGE + positions % PAGE).flatten()
    options = {"cu_seqlens_q": cu_seqlens, "causal": True, "max_seqlen_q": new, "max_seqlen_k": length}
    heads = {"num_heads_q": q.shape[1], "num_heads_kv": k.shape[1], "headdim": q.shape[2]}
    options["scheduler_metadata"] = get_scheduler_metadata(
        len(seq_lens), cache_seqlens=seq_lens, page_size=PAGE, **heads, **options
    )

    def layer(k_cache: Tensor, v_cache: Tensor) -> Any:
        reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", one, one)
        return flash_attn_varlen_func(
            q, k_cache, v_cache, seqused_k=seq_lens, block_table=block_table, fa_version=3, **options
        )

    return lambda: list(map(layer, caches[::2], caches[1::2]))


@dataclass(frozen=True)
class ShortConvolution(Case):
    operator = "causal_conv"
    narrow_limit = 3e-3
    updated = ("pool",)
    sequences: int
    tokens: int
    channels: int

    def _draw(self) -> Arguments:
        return {
            "x": self._normal(self.sequences * self.tokens, self.channels),
            "weight": self._normal(self.channels, 4),
            "bias": None,
            "cu_seqlens": torch.arange(self.sequences + 1).int() * self.tokens,
            "pool": self._normal(self.sequences, 3, self.channels),
            "slots": torch.randperm(self.sequences).int(),
            "activation": "silu",
        }

    def expected(self, arguments: Arguments) -> list[Expected]:
        some = (..., slice(128))
        narrow = {name: arguments[name][some] for name in ("x", "pool")} | {
            "weight": arguments["weight"][:128]
        }
        return [Expected(some, values) for values in reference.causal_conv(**arguments | narrow)]

    def demand(self, arguments: Arguments) -> Demand:
        return Demand(0, 2 * (arguments["x"].nbytes + arguments["pool"].nbytes))


HEADS = {"P1": (32, 4, 128), "P2": (32, 8, 128), "P3": (16, 2, 256)}
GPU_CASES: dict[str, Case] = {
    f"{name}-{label}": case
    for name, heads in HEADS.items()
    for label, case in {
        **{str(sequences): PagedLayers(sequences, 1024, *heads) for sequences in (1, 8, 32)},
        "long": PagedLayers(1, 32768, *heads, layers=4),
        "prefill": PagedLayers(1, 8192, *heads, new=8192, layers=1),
    }.items()
} | {"C1": ShortConvolution(1, 8192, 8192)}
CPU_SHAPES: dict[str, Case] = {
    "paged-decode": PagedLayers(1, 1024, 16, 8, 64, layers=24),
    "paged-prefill": PagedLayers(1, 1024, 16, 8, 64, new=1024, layers=1),
}
_FLASH: dict[str, Peer] = {"SDPA, flash": partial(unpaged_sdpa, SDPBackend.FLASH_ATTENTION)}
CPU_PEERS: Peers = {"paged_layers": _FLASH}
_CUDNN: dict[str, Peer] = {"SDPA, cuDNN": partial(unpaged_sdpa, SDPBackend.CUDNN_ATTENTION)}
GPU_PEERS: Peers = {"paged_layers": _CUDNN | _FLASH | {"FlashAttention-3": flash_attention_3}}
