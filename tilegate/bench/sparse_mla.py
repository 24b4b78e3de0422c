"""Sparse attention: its cases, other libraries' GPU kernels, and Transformers' CPU code."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from tilegate import reference
from tilegate.bench.cases import Arguments, Call, Case, Expected, Peers, spread


@dataclass(frozen=True)
class SparseMla(Case):
    operator = "sparse_mla"
    narrow_limit = 3.7e-3
    tokens: int
    rows: int
    heads: int
    d_qk: int
    topk: int

    def _draw(self) -> Arguments:
        return {
            "q": self._normal(self.tokens, self.heads, self.d_qk),
            "kv": self._normal(self.rows, 1, self.d_qk),
            "indices": torch.rand(self.tokens, 1, self.rows).topk(self.topk).indices.int(),
            "sm_scale": self.d_qk**-0.5,
        }

    def expected(self, arguments: Arguments) -> list[Expected]:
        tokens = spread(self.tokens)
        sliced = arguments | {name: arguments[name][tokens] for name in ("q", "indices")}
        return [Expected(tokens, values) for values in reference.sparse_mla(**sliced)]

    def work(self, arguments: Arguments) -> tuple[float, str]:
        return 2e-12 * self.tokens * self.heads * self.topk * (self.d_qk + 512), "TFLOP/s"


def flash_mla(q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float) -> Call:
    if find_spec("flash_mla"):
        from flash_mla import flash_mla_sparse_fwd
    else:
        from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    return lambda: flash_mla_sparse_fwd(q, kv, indices, sm_scale)


def sparse_attention(implementation: str, q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float) -> Call:
    """DeepSeek-V3.2 expands every cached row into per-head keys and values, and masks a dense product.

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
}
GPU_PEERS: Peers = {
    "sparse_mla": {"FlashMLA": flash_mla},
}
CPU_SHAPES: dict[str, Case] = {
    "M2": SparseMla(tokens=128, rows=4096, heads=64, d_qk=576, topk=2048),
}
CPU_PEERS: Peers = {
    "sparse_mla": {f"Transformers {name}": partial(sparse_attention, name) for name in ("sdpa", "eager")},
}
