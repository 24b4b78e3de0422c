"""Sparse attention: its cases, other libraries' GPU kernels, and Transformers' CPU code."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from tilegate import reference
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peers, spread
from tilegate.tools.bench.limits import Demand

PEER_HEADS = 64
"""What servers pad fewer heads to."""
PAGE_SIZE = 64
LATENT, ROTARY = 512, 64


@dataclass(frozen=True)
class SparseMla(Case):
    operator = "sparse_mla"
    narrow_limit = 3.7e-3
    tokens: int
    rows: int
    heads: int
    d_qk: int
    topk: int
    length: int | None = None
    """Every token's topk_length, if one is given."""

    @property
    def peer_group(self) -> str:
        return "few heads" if self.heads < PEER_HEADS else self.operator

    def _draw(self) -> Arguments:
        lengths = {"topk_length": torch.full((self.tokens,), self.length).int()} if self.length else {}
        return lengths | {
            "q": self._normal(self.tokens, self.heads, self.d_qk),
            "kv": self._normal(self.rows, 1, self.d_qk),
            "indices": torch.rand(self.tokens, 1, self.rows).topk(self.topk).indices.int(),
            "sm_scale": self.d_qk**-0.5,
        }

    def expected(self, arguments: Arguments) -> list[Expected]:
        tokens = spread(self.tokens)
        per_token = arguments.keys() & {"q", "indices", "topk_length"}
        sliced = arguments | {name: arguments[name][tokens] for name in per_token}
        return [Expected(tokens, values) for values in reference.sparse_mla(**sliced)]

    def demand(self, arguments: Arguments) -> Demand:
        q, slots = arguments["q"], self.tokens * (self.length or self.topk)
        moved = q.numel() + self.tokens * self.heads * LATENT + min(self.rows, slots) * self.d_qk
        return Demand(2 * slots * self.heads * (self.d_qk + LATENT), moved * q.itemsize)


@dataclass(frozen=True)
class Decode(Case):
    """One token of each request, over its own rows of an FP8 cache."""

    operator = "sparse_mla_decode"
    narrow_limit = 3.7e-3
    requests: int
    rows: int
    heads: int
    topk: int
    d_qk: int = 576

    def _draw(self) -> Arguments:
        own_rows = torch.rand(self.requests, 1, self.rows).topk(self.topk).indices
        return {
            "q": self._normal(self.requests, 1, self.heads, self.d_qk),
            "cache": self._cache((self.requests * self.rows // PAGE_SIZE, PAGE_SIZE)),
            "indices": (own_rows + self.rows * torch.arange(self.requests)[:, None, None]).int(),
            "sm_scale": self.d_qk**-0.5,
        }

    def _cache(self, pages: tuple[int, int]) -> Tensor:
        codes = self._normal(*pages, self.d_qk - ROTARY).to(torch.float8_e4m3fn).view(torch.uint8)
        rotary = self._normal(*pages, ROTARY).view(torch.uint8)
        if self.d_qk == 576:
            return torch.cat([codes, (torch.rand(*pages, 4) + 0.5).view(torch.uint8), rotary], 2)[:, :, None]
        exponents = torch.randint(126, 129, (*pages, 8), dtype=torch.uint8)
        return torch.cat([torch.cat([codes, rotary], 2).flatten(1), exponents.flatten(1)], 1).view(
            *pages, 1, -1
        )

    def expected(self, arguments: Arguments) -> list[Expected]:
        requests = spread(self.requests)
        sliced = {name: arguments[name][requests] for name in ("q", "indices")} | {
            "cache": arguments["cache"].cpu()
        }
        return [Expected(requests, values) for values in reference.sparse_mla_decode(**arguments | sliced)]

    def demand(self, arguments: Arguments) -> Demand:
        slots = self.requests * self.topk
        return Demand(2 * slots * self.heads * (self.d_qk + LATENT), slots * arguments["cache"].shape[3])


@dataclass(frozen=True)
class TopK(Case):
    operator = "top_k_indices"
    narrow_limit = 0.0
    rows: int
    columns: int
    k: int

    def _draw(self) -> Arguments:
        return {"scores": torch.randn(self.rows, self.columns), "k": self.k}

    def expected(self, arguments: Arguments) -> list[Expected]:
        rows = spread(self.rows)
        return [Expected(rows, reference.top_k_indices(arguments["scores"][rows], self.k))]

    def demand(self, arguments: Arguments) -> Demand:
        return Demand(self.rows * self.columns, 4 * self.rows * (self.columns + self.k))


@dataclass(frozen=True)
class IndexerScores(Case):
    """DeepSeek-V3.2's, in FP8, for the last tokens of one prompt."""

    operator = "lightning_scores"
    narrow_limit = 1e-3
    tokens: int
    keys: int
    heads: int = 64
    width: int = 128

    def _draw(self) -> Arguments:
        return {
            "q": self._normal(self.tokens, self.heads, self.width).to(torch.float8_e4m3fn),
            "keys": self._normal(self.keys, self.width).to(torch.float8_e4m3fn),
            "weights": torch.randn(self.tokens, self.heads),
            "key_scales": torch.rand(self.keys) + 0.5,
            "lengths": torch.arange(self.keys - self.tokens, self.keys).int() + 1,
        }

    def ours(self, arguments: Arguments) -> Call:
        scores = super().ours(arguments)
        return lambda: scores()[:, : self.keys - self.tokens]

    def through_iree(self, arguments: Arguments) -> Call:
        scores = super().through_iree(arguments)
        return lambda: scores()[:, : self.keys - self.tokens]

    def expected(self, arguments: Arguments) -> list[Expected]:
        """Of the keys that every token sees, as the others' scores may be -inf."""
        tokens = spread(self.tokens)
        sliced = {name: arguments[name][tokens] for name in ("q", "weights", "lengths")}
        return [
            Expected(tokens, reference.lightning_scores(**arguments | sliced)[:, : self.keys - self.tokens])
        ]

    def demand(self, arguments: Arguments) -> Demand:
        flops = 2 * int(arguments["lengths"].sum()) * self.heads * self.width
        return Demand(flops, self.keys * (self.width + 4 * self.tokens), is_fp8=True)


def _flash_mla() -> ModuleType:
    return import_module(
        "flash_mla" if find_spec("flash_mla") else "vllm.third_party.flashmla.flash_mla_interface"
    )


def flash_mla(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, topk_length: Tensor | None = None
) -> Call:
    return partial(_flash_mla().flash_mla_sparse_fwd, q, kv, indices, sm_scale, topk_length=topk_length)


def padded_flash_mla(q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float) -> Call:
    """The padding itself is not timed."""
    heads = q.shape[1]
    attend = flash_mla(torch.cat([q] * (PEER_HEADS // heads), 1), kv, indices, sm_scale)
    return lambda: [result[:, :heads] for result in attend()]


def gather_only(q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float) -> Call:
    from tilegate.tools.bench.gather import gather

    return partial(gather, kv, indices)


def flash_mla_decode(q: Tensor, cache: Tensor, indices: Tensor, sm_scale: float) -> Call:
    library, page_bytes = _flash_mla(), cache[0].numel()
    if cache.shape[3] == 584:  # it needs such pages a multiple of 576 bytes apart
        cache = torch.nn.functional.pad(cache.flatten(1), (0, -page_bytes % 576))[:, :page_bytes].view(
            cache.shape
        )
    plan, _ = library.get_mla_metadata()
    sparse = {"softmax_scale": sm_scale, "is_fp8_kvcache": True, "indices": indices}
    return partial(library.flash_mla_with_kvcache, q, cache, None, None, 512, plan, **sparse)


def torch_top_k(scores: Tensor, k: int) -> Call:
    """Its order is arbitrary, so there are no results to compare."""

    def call() -> None:
        scores.topk(k, sorted=False)

    return call


def deep_gemm_scores(q: Tensor, keys: Tensor, weights: Tensor, key_scales: Tensor, lengths: Tensor) -> Call:
    from deep_gemm import fp8_mqa_logits

    starts, seen_by_all = torch.zeros_like(lengths), len(keys) - len(q)
    return lambda: fp8_mqa_logits(q, (keys, key_scales), weights, starts, lengths)[:, :seen_by_all]


def sparse_attention(implementation: str, q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float) -> Call:
    """DeepSeek-V3.2 expands every cached row into per-head keys and values, and masks dense attention.

    Its queries and outputs are in the expanded space, so there are no results to compare.
    """
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as model

    heads = q.shape[1]
    config = model.DeepseekV32Config(num_attention_heads=heads, num_key_value_heads=heads)
    config._attn_implementation = implementation
    module = model.DeepseekV32Attention(config, layer_idx=0).to(q.dtype).eval()
    attend = model.ALL_ATTENTION_FUNCTIONS.get_interface(implementation, model.eager_attention_forward)
    queries = q[None, :, :, : module.qk_head_dim].transpose(1, 2).contiguous()
    latent, rotary = kv.transpose(0, 1)[None].split([module.kv_lora_rank, module.qk_rope_head_dim], dim=-1)

    def call() -> None:
        keys, values = module.expand_kv(latent, rotary)
        mask = model.build_attention_mask_from_topk(config, indices.transpose(0, 1), queries, len(kv))
        attend(module, queries, keys, values, mask, scaling=sm_scale)

    return call


GPU_CASES: dict[str, Case] = {
    "M1": SparseMla(tokens=4096, rows=8192, heads=128, d_qk=576, topk=2048),
    "M2": SparseMla(tokens=4096, rows=32768, heads=64, d_qk=576, topk=2048),
    "M3": SparseMla(tokens=4096, rows=8192, heads=64, d_qk=512, topk=512),
    "M4": SparseMla(tokens=4096, rows=8192, heads=128, d_qk=512, topk=1024),
    "M5": Decode(requests=64, rows=8192, heads=128, topk=2048),
    "M5-small": Decode(requests=4, rows=8192, heads=128, topk=2048),
    "M5-584": Decode(requests=64, rows=8192, heads=128, topk=2048, d_qk=512),
    "M6": SparseMla(tokens=4096, rows=32768, heads=16, d_qk=576, topk=2048),
    "M7": SparseMla(tokens=4096, rows=8192, heads=128, d_qk=576, topk=2048, length=1024),
    "M8": TopK(rows=4096, columns=32768, k=2048),
    "M8-one": TopK(rows=1, columns=131072, k=2048),
    "M8-few": TopK(rows=32, columns=131072, k=2048),
    "M9": IndexerScores(tokens=4096, keys=32768),
}
GPU_PEERS: Peers = {
    "sparse_mla": {"FlashMLA": flash_mla},
    "few heads": {"FlashMLA, padded": padded_flash_mla, "FlashMLA": flash_mla, "gather only": gather_only},
    "sparse_mla_decode": {"FlashMLA": flash_mla_decode},
    "top_k_indices": {"torch.topk": torch_top_k},
    "lightning_scores": {"DeepGEMM": deep_gemm_scores},
}
CPU_SHAPES: dict[str, Case] = {
    "M2": SparseMla(tokens=128, rows=4096, heads=64, d_qk=576, topk=2048),
}
CPU_PEERS: Peers = {
    "sparse_mla": {f"Transformers {name}": partial(sparse_attention, name) for name in ("sdpa", "eager")},
}
