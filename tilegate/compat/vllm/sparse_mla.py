"""The attention of DeepSeek-V3.2 and GLM-5. The projections and dense prefill remain vLLM's."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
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
from vllm.utils.multi_stream_utils import execute_in_parallel
from vllm.utils.torch_utils import aux_stream
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from tilegate.compat.vllm import latent
from tilegate.compat.vllm.choices import log_others, takes
from tilegate.compat.vllm.latent import PAGE_SIZE
from tilegate.compat.vllm.pages import IndexerBackend, Pages, SparseBackend
from tilegate.module import Module

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_ds_mla")
"""As with FlashMLA, all mean the last."""
Pools = tuple[Tensor, Tensor | None, Tensor | None]
"""The latent cache, and the indexer's keys and scales."""


class Tokens(NamedTuple):
    out: Tensor
    positions: Tensor
    compressed: Tensor
    rows: Tensor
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

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._events = [torch.Event() for _ in range(2)]
        self._programs = list(self._prepare())

    def _prepare(self) -> Iterator[Future[Module]]:
        """The programs of one token, which serve any number, compile while vLLM loads the weights."""
        chosen, cos_sin, indexer = self.topk_indices_buffer[:1], self.rotary_emb.cos_sin_cache, self.indexer
        token = partial(chosen.new_empty, 1, dtype=self._vllm_config.model_config.dtype)
        heads, count, position = partial(token, self.num_heads), chosen[0, :1], token(dtype=torch.int64)
        q, query, tables = heads(self.qk_head_dim), heads(self.head_size), (chosen, chosen, count)
        pools, rope = self._pools(q), {"is_interleaved": self._index_rope_interleave}
        of_indexer: tuple[Any, ...] = None, None, None
        if indexer is None:
            yield latent.rows_of.prepare(*tables)
        else:
            of_indexer = token(indexer.head_dim + indexer.n_head), indexer.k_norm.weight, indexer.k_norm.bias
            queries = token(indexer.n_head, indexer.head_dim), of_indexer[0]
            yield latent.choose.prepare(*tables, count, *pools[1:], position, cos_sin, *queries, **rope)
        yield latent.attend.prepare(query, pools[0], chosen, count, scale=self.scale, rank=self.kv_lora_rank)
        norm, projected = self.kv_a_layernorm, token(self.q_lora_rank + self.head_size)
        inputs = position, position, cos_sin, projected, norm.weight, *of_indexer
        yield latent.write_caches.prepare(*pools, *inputs, eps=norm.variance_epsilon, **rope)
        yield latent.end_with_rotary.prepare(query, q, position, cos_sin)
        yield latent.locate.prepare(count, count, count, count)
        yield latent.dense_queries.prepare(q, position, cos_sin)
        keys = heads(self.qk_nope_head_dim + self.v_head_dim), token(1, self.qk_rope_head_dim)
        yield latent.dense_keys.prepare(*keys, width=self.qk_nope_head_dim)

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        if self.sequence_parallel_moe or len(hidden_states) < len(positions):
            hidden_states = sp_all_gather(hidden_states)[: len(positions)]
        projected = self.fused_qkv_a_proj(hidden_states)[0]
        (compressed, index_q), (rows, index_projected) = self._side_by_side(
            lambda: self._compressed_queries(projected),
            lambda: self._write_caches(positions, hidden_states, projected),
        )
        out = projected.new_empty(len(projected), self.num_heads, self.v_head_dim)
        self._attend(out, positions, compressed, rows, index_q, index_projected)
        return self.o_proj(out.flatten(1))[0]

    def _side_by_side(self, first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
        """A second stream pays only in a CUDA graph, where it costs the host nothing."""
        is_captured = self.W_UV.is_cuda and torch.cuda.is_current_stream_capturing()
        start, *done = self._events
        result, [other] = execute_in_parallel(
            first, [second], start, done, [aux_stream()], enable=is_captured, default_first=True
        )
        return result, other

    def _pools(self, like: Tensor) -> Pools:
        """vLLM measures memory before there are caches. A page of each then stands in."""
        page, cache = partial(like.new_empty, 1, PAGE_SIZE), self.kv_cache
        if not cache.numel():
            fp8_row, is_fp8 = self.impl.get_fp8_ds_mla_row_bytes(), self.kv_cache_dtype in FP8_CACHES
            cache = page(fp8_row, dtype=torch.uint8) if is_fp8 else page(self.head_size)
        if self.indexer is None:
            return cache[:, :, None], None, None
        # A page of the indexer has all its keys in e4m3, and then their scales in f32.
        own = self.indexer.k_cache
        pages = own.kv_cache if own.kv_cache.numel() else page(own.head_dim, dtype=own.dtype)
        keys, scales = pages.flatten(1).tensor_split([PAGE_SIZE * self.indexer.head_dim], dim=1)
        keys = keys.view(torch.float8_e4m3fn).unflatten(1, (PAGE_SIZE, -1))
        return cache[:, :, None], keys, scales.view(torch.float32)

    def _compressed_queries(self, projected: Tensor) -> tuple[Tensor, Tensor | None]:
        """And the indexer's queries."""
        compressed = self.q_a_layernorm(projected[:, : self.q_lora_rank])
        if self.indexer is None:
            return compressed, None
        return compressed, self.indexer.wq_b(compressed)[0].unflatten(1, (self.indexer.n_head, -1))

    def _queries(self, compressed: Tensor) -> Tensor:
        return self.q_b_proj(compressed)[0].unflatten(1, (self.num_heads, -1))

    def _write_caches(
        self, positions: Tensor, hidden_states: Tensor, projected: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the new rows of the latent cache, and the indexer's projection."""
        slots = get_forward_context().slot_mapping.get(self.layer_name)
        slots = torch.full_like(positions, PAD_SLOT_ID) if slots is None else slots[: len(positions)]
        of_indexer: tuple[Any, ...] = None, None, None
        if (indexer := self.indexer) is not None:
            of_indexer = indexer.wk_weights_proj(hidden_states)[0], indexer.k_norm.weight, indexer.k_norm.bias
        rows, *_ = latent.write_caches(
            *self._pools(projected),
            *(slots, positions, self.rotary_emb.cos_sin_cache, projected, self.kv_a_layernorm.weight),
            *of_indexer,
            eps=self.kv_a_layernorm.variance_epsilon,
            is_interleaved=self._index_rope_interleave,
        )
        return rows, of_indexer[0]

    @eager_break_during_capture
    def _attend(self, *per_token: Any) -> None:
        tokens = Tokens(*per_token)
        pages = (get_forward_context().attn_metadata or {}).get(self.layer_name) or self._rehearsal(tokens)
        for piece in pages.pieces():
            self._attend_sparsely(piece, tokens.within(piece), pages)
        if pages.dense:  # a piece of a CUDA graph has more rows than the batch
            self._attend_densely(tokens.within(slice(pages.dense.num_actual_tokens)), pages.dense)

    def _rehearsal(self, tokens: Tokens) -> Pages:
        """While vLLM measures memory, a batch of padding shows ours."""
        for program in self._programs:
            program.result()
        longest = self._vllm_config.model_config.max_model_len
        return Pages.of_padding(len(tokens.out), longest, tokens.out.device)

    def _attend_densely(self, tokens: Tokens, metadata: Any) -> None:
        q = latent.dense_queries(
            self._queries(tokens.compressed), tokens.positions, self.rotary_emb.cos_sin_cache
        )
        q, rows, out = (each[metadata.num_decode_tokens :] for each in (q, tokens.rows, tokens.out))
        new = rows[:, : self.kv_lora_rank], rows[:, None, self.kv_lora_rank :]
        self.impl.forward_mha(q, *new, self.kv_cache, metadata, self._k_scale, out.flatten(1))

    def _attend_sparsely(self, piece: slice, tokens: Tokens, pages: Pages) -> None:
        """Top-k keeps few SMs busy, so the queries are projected meanwhile."""
        (cache, *of_indexer), lengths = self._pools(tokens.out), pages.lengths[piece]
        tables = self.topk_indices_buffer[piece], pages.block_table, pages.owners[piece]

        def choose() -> Tensor:
            if self.indexer is None:  # an earlier layer's choice holds
                return latent.rows_of(*tables)
            return latent.choose(
                *(*tables, lengths, *of_indexer),
                *(tokens.positions, self.rotary_emb.cos_sin_cache, tokens.index_q, tokens.index_projected),
                is_interleaved=self._index_rope_interleave,
            )[0]

        rows, query = self._side_by_side(choose, lambda: self._absorbed_queries(tokens))
        attended = latent.attend(query, cache, rows, lengths, scale=self.scale, rank=self.kv_lora_rank)
        _multiply_by_head(attended, self.W_UV, tokens.out)

    def _absorbed_queries(self, tokens: Tokens) -> Tensor:
        q = self._queries(tokens.compressed)
        query = q.new_empty(len(q), self.num_heads, self.head_size)
        _multiply_by_head(q[..., : self.qk_nope_head_dim], self.W_UK_T, query[..., : self.kv_lora_rank])
        return latent.end_with_rotary(query, q, tokens.positions, self.rotary_emb.cos_sin_cache)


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
