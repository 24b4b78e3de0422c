"""The attention of DeepSeek-V3.2 and GLM-5. The projections and dense prefill remain vLLM's."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache
from vllm.models.common.ops.sequence_parallel import sp_all_gather
from vllm.models.deepseek_v32.attention import DeepseekV32Attention, DeepseekV32Indexer
from vllm.models.deepseek_v32.nvidia import model

from tilegate.compat.vllm import latent
from tilegate.compat.vllm.choices import log_others, takes
from tilegate.compat.vllm.pages import PAGE_SIZE, IndexerBackend, Pages, SparseBackend

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_ds_mla")
"""As with FlashMLA, all mean the last."""
Pools = tuple[Tensor, Tensor | None, Tensor | None]
"""The latent cache, and the indexer's keys and scales."""


class Tokens(NamedTuple):
    out: Tensor
    positions: Tensor
    q: Tensor
    projected: Tensor
    index_q: Tensor | None
    index_projected: Tensor | None

    def within(self, rows: slice) -> "Tokens":
        return Tokens._make(None if each is None else each[rows] for each in self)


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
        index_q = index_projected = None
        if self.indexer is not None:
            index_q = self.indexer.wq_b(compressed)[0].unflatten(1, (self.indexer.n_head, -1))
            index_projected = self.indexer.wk_weights_proj(hidden_states)[0]
        q = self.q_b_proj(compressed)[0].unflatten(1, (self.num_heads, -1))
        out = q.new_empty(len(q), self.num_heads, self.v_head_dim)
        self._attend(out, positions, q, projected, index_q, index_projected)
        return self.o_proj(out.flatten(1))[0]

    @eager_break_during_capture
    def _attend(self, *per_token: Any) -> None:
        tokens = Tokens(*per_token)
        if pages := (get_forward_context().attn_metadata or {}).get(self.layer_name):
            pools = self._pools(self.kv_cache, self.indexer and self.indexer.k_cache.kv_cache)
        else:
            pages, pools = self._rehearsal(tokens)
        # A piece of a CUDA graph has more rows than the batch.
        tokens, sparse = tokens.within(slice(len(pages.slot_mapping))), len(pages.owners)
        rows = self._write_caches(tokens, pages, pools)
        for piece in pages.pieces():
            self._attend_sparsely(piece, tokens.within(piece), pages, pools)
        if pages.dense:
            q = latent.dense_queries(tokens.q, tokens.positions, self.rotary_emb.cos_sin_cache)[sparse:]
            new = rows[sparse:, : self.kv_lora_rank], rows[sparse:, None, self.kv_lora_rank :]
            out = tokens.out[sparse:].flatten(1)
            self.impl.forward_mha(q, *new, self.kv_cache, pages.dense, self._k_scale, out)

    def _pools(self, cache: Tensor, index_cache: Tensor | None) -> Pools:
        """A page of the indexer has all its keys in e4m3, and then their scales in f32."""
        if index_cache is None:
            return cache[:, :, None], None, None
        keys, scales = index_cache.flatten(1).tensor_split([PAGE_SIZE * self.indexer.head_dim], dim=1)
        keys = keys.view(torch.float8_e4m3fn).unflatten(1, (PAGE_SIZE, -1))
        return cache[:, :, None], keys, scales.view(torch.float32)

    def _rehearsal(self, tokens: Tokens) -> tuple[Pages, Pools]:
        """vLLM measures memory before there are caches. A batch of padding shows ours, and compiles."""
        q, is_fp8 = tokens.q, self.kv_cache_dtype in FP8_CACHES
        latent.dense_queries(q, tokens.positions, self.rotary_emb.cos_sin_cache)
        expanded = q.new_empty(1, self.num_heads, self.qk_nope_head_dim + self.v_head_dim)
        latent.dense_keys(expanded, q.new_empty(1, 1, self.qk_rope_head_dim), width=self.qk_nope_head_dim)
        page = partial(q.new_empty, 1, PAGE_SIZE)
        cache = (
            page(self.impl.get_fp8_ds_mla_row_bytes(), dtype=torch.uint8) if is_fp8 else page(self.head_size)
        )
        pools = self._pools(cache, self.indexer and page(self.indexer.k_cache.head_dim, dtype=torch.uint8))
        return Pages.of_padding(len(q), self._vllm_config.model_config.max_model_len, q.device), pools

    def _write_caches(self, tokens: Tokens, pages: Pages, pools: Pools) -> Tensor:
        key_norm = (self.indexer.k_norm.weight, self.indexer.k_norm.bias) if self.indexer else (None, None)
        return latent.write_caches(
            *pools,
            *(pages.slot_mapping, tokens.positions, self.rotary_emb.cos_sin_cache),
            *(tokens.projected, self.kv_a_layernorm.weight),
            *(tokens.index_projected, *key_norm),
            eps=self.kv_a_layernorm.variance_epsilon,
            is_interleaved=self._index_rope_interleave,
        )[0]

    def _attend_sparsely(self, piece: slice, tokens: Tokens, pages: Pages, pools: Pools) -> None:
        q = tokens.q
        query = q.new_empty(len(q), self.num_heads, self.head_size)
        _multiply_by_head(q[..., : self.qk_nope_head_dim], self.W_UK_T, query[..., : self.kv_lora_rank])
        attended, *_ = latent.attend(
            *pools,
            *(pages.block_table, pages.owners[piece], pages.lengths[piece]),
            *(tokens.positions, self.rotary_emb.cos_sin_cache, self.topk_indices_buffer[piece]),
            *(query, q, tokens.index_q, tokens.index_projected),
            scale=self.scale,
            is_interleaved=self._index_rope_interleave,
        )
        _multiply_by_head(attended, self.W_UV, tokens.out)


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


def _is_another_sparse_layer(layer: torch.nn.Module) -> bool:
    has_indexer = any(name.endswith("indexer") for name, _ in layer.named_children())
    return has_indexer and not isinstance(layer, DeepseekV32Attention)


def replace_layers() -> None:
    """No registry has this layer, which calls the indexer's kernels directly. So its name is rebound."""
    model.DeepseekV32Attention = _attention
    log_others("sparse attention", _is_another_sparse_layer)
