"""The attention of DeepSeek-V3.2 and GLM-5. Only the projections remain vLLM's, so it runs on any GPU."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.attention import DeepseekV32Attention, DeepseekV32Indexer
from vllm.models.deepseek_v32.nvidia import model

from tilegate.compat.vllm import latent
from tilegate.compat.vllm.choices import takes
from tilegate.compat.vllm.pages import PAGE_SIZE, IndexerBackend, Pages, SparseBackend

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_ds_mla")
"""As with FlashMLA, all mean the last."""


class TilegateIndexerCache(DeepseekV32IndexerCache):
    def get_attn_backend(self) -> type[IndexerBackend]:
        return IndexerBackend


class TilegateIndexer(DeepseekV32Indexer):
    indexer_cache_cls = TilegateIndexerCache


class TilegateSparseMla(DeepseekV32Attention):
    indexer_cls = TilegateIndexer

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        if self.sequence_parallel_moe or len(hidden_states) < len(positions):
            hidden_states = sp_all_gather(hidden_states)[: len(positions)]
        projected = self.fused_qkv_a_proj(hidden_states)[0]
        compressed = self.q_a_layernorm(projected[:, : self.q_lora_rank])
        if self.indexer is not None:
            index_q = self.indexer.wq_b(compressed)[0].unflatten(1, (self.indexer.n_head, -1))
            self._choose_positions(index_q, self.indexer.wk_weights_proj(hidden_states)[0], positions)
        q = self.q_b_proj(compressed)[0].unflatten(1, (self.num_heads, -1))
        out = q.new_empty(len(q), self.num_heads, self.v_head_dim)
        self._attend(out, q, projected, positions)
        return self.o_proj(out.flatten(1))[0]

    @eager_break_during_capture
    def _choose_positions(self, q: Tensor, projected: Tensor, positions: Tensor) -> None:
        """A page has all its keys in e4m3, and then their scales in f32."""
        own, norm, width = self.indexer.k_cache, self.indexer.k_norm, self.indexer.head_dim
        pages, cache = self._pages(own.prefix, own.kv_cache, positions, own.head_dim, own.dtype)
        keys, scales = cache.flatten(1).tensor_split([PAGE_SIZE * width], dim=1)
        latent.choose_positions(
            *pages.without_surplus(self.topk_indices_buffer, q, projected, positions),
            keys.view(torch.float8_e4m3fn).unflatten(1, (PAGE_SIZE, width)),
            scales.view(torch.float32),
            pages.slot_mapping,
            *pages.tables,
            self.indexer_rope_emb.cos_sin_cache,
            norm.weight,
            norm.bias,
            eps=norm.eps,
            is_interleaved=self._index_rope_interleave,
        )

    @eager_break_during_capture
    def _attend(self, out: Tensor, q: Tensor, projected: Tensor, positions: Tensor) -> None:
        is_fp8, norm = self.kv_cache_dtype in FP8_CACHES, self.kv_a_layernorm
        row = (self.impl.get_fp8_ds_mla_row_bytes(), torch.uint8) if is_fp8 else (self.head_size, q.dtype)
        pages, cache = self._pages(self.layer_name, self.kv_cache, positions, *row)
        out, q, projected, positions = pages.without_surplus(out, q, projected, positions)
        query = q.new_empty(len(q), self.num_heads, self.head_size)
        _multiply_by_head(q[..., : self.qk_nope_head_dim], self.W_UK_T, query[..., : self.kv_lora_rank])
        others = cache[:, :, None], pages.slot_mapping, self.rotary_emb.cos_sin_cache, norm.weight
        latent.cache_and_query(query, q, projected, positions, *others, eps=norm.variance_epsilon)
        _multiply_by_head(self.impl.forward_mqa(query, cache, pages, self)[0], self.W_UV, out)

    def _pages(
        self, name: str, cache: Tensor, positions: Tensor, width: int, dtype: torch.dtype
    ) -> tuple[Pages, Tensor]:
        """vLLM measures memory before there are caches. A batch of padding shows ours, and compiles."""
        if pages := (get_forward_context().attn_metadata or {}).get(name):
            return pages, cache
        padding = Pages.of_padding(
            len(positions), self._vllm_config.model_config.max_model_len, positions.device
        )
        return padding, positions.new_empty(1, PAGE_SIZE, width, dtype=dtype)


def _multiply_by_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))


def _attention(vllm_config: Any, config: Any, prefix: str, **others: Any) -> DeepseekV32Attention:
    cache, attention = vllm_config.cache_config, vllm_config.attention_config
    parallel, dtype = vllm_config.parallel_config, vllm_config.model_config.dtype
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    fits_fp8 = (config.kv_lora_rank, config.qk_rope_head_dim, dtype) == (512, 64, torch.bfloat16)
    known_caches = "auto", str(dtype).removeprefix("torch."), *(FP8_CACHES if fits_fp8 else ())
    obstacles = {
        "--attention-backend is set": attention.backend,
        f"--kv-cache-dtype is {cache.cache_dtype}": cache.cache_dtype not in known_caches,
        "the indexer's heads are not 128 wide": config.index_head_dim != 128,
        "speculative decoding is on": vllm_config.speculative_config,
        "contexts are split over GPUs": context_ranks > 1,
        "HiSparse is on": attention.hisparse_config,
        "LoRA is enabled": vllm_config.lora_config,
    }
    if not takes(prefix, "sparse MLA and its indexer", obstacles):
        return DeepseekV32Attention(vllm_config, config, prefix, **others)
    if cache.cache_dtype in FP8_CACHES:
        cache.cache_dtype = FP8_CACHES[-1]
    return TilegateSparseMla(vllm_config, config, prefix, attn_backend=SparseBackend, **others)


def replace_layers() -> None:
    """No registry has this layer, which calls the indexer's kernels directly. So its name is rebound."""
    model.DeepseekV32Attention = _attention
