"""vLLM's attention back end for the two paged caches of sparse MLA. Every token is treated alike."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)

from tilegate.compat.vllm import latent

PAGE_SIZE = 64


@dataclass
class Pages:
    num_actual_tokens: int
    slot_mapping: Tensor
    block_table: Tensor
    owners: Tensor
    """Each token's row of the table."""
    lengths: Tensor
    """How many positions each token sees; 0 for padding."""

    @property
    def tables(self) -> tuple[Tensor, ...]:
        return self.block_table, self.owners, self.lengths

    def without_surplus(self, *tensors: Tensor) -> list[Tensor]:
        """A piece of a CUDA graph has more rows than the batch."""
        return [tensor[: self.num_actual_tokens] for tensor in tensors]

    @staticmethod
    def of_padding(tokens: int, longest: int, device: torch.device) -> "Pages":
        zeros = torch.zeros(tokens, dtype=torch.int32, device=device)
        return Pages(tokens, zeros.long() - 1, zeros.new_zeros(1, cdiv(longest, PAGE_SIZE)), zeros, zeros)


class PagesBuilder(AttentionMetadataBuilder[Pages]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        most = vllm_config.scheduler_config.max_num_batched_tokens
        self._tokens = torch.arange(most, dtype=torch.int32, device=device)
        # A CUDA graph reads them where it was captured.
        self._owners, self._lengths = torch.empty_like(self._tokens), torch.empty_like(self._tokens)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any) -> Pages:
        batch, count = common_attn_metadata, common_attn_metadata.num_actual_tokens
        tokens, owners, lengths = self._tokens[:count], self._owners[:count], self._lengths[:count]
        ends, table = batch.query_start_loc[1:], batch.block_table_tensor
        torch.searchsorted(ends[:-1], tokens, right=True, out_int32=True, out=owners)
        torch.mul((batch.seq_lens - ends)[owners] + tokens + 1, tokens < ends[-1], out=lengths)
        if batch.max_query_len > 1:  # the table's width is that of the scores
            table = table[:, : cdiv(batch.max_seq_len, PAGE_SIZE)].contiguous()
        return Pages(count, batch.slot_mapping[:count], table, owners, lengths)


class SparseAttention(MLAAttentionImpl[Pages]):
    is_sparse = True
    supports_dense_mha_prefill = supports_pcp = False

    def __init__(self, *, num_heads: int, head_size: int, scale: float, kv_lora_rank: int, **_: Any) -> None:
        self.num_heads, self.head_size, self.scale, self.rank = num_heads, head_size, scale, kv_lora_rank

    def forward_mqa(self, q: Tensor, cache: Tensor, pages: Pages, layer: Any) -> tuple[Tensor, None]:
        tables = layer.topk_indices_buffer[: len(q)], *pages.tables
        return latent.attend(q, cache[:, :, None], *tables, scale=self.scale, rank=self.rank), None


class IndexerBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8_ds_mla"]

    @staticmethod
    def get_name() -> str:
        return "TILEGATE_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[PagesBuilder]:
        return PagesBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_SIZE]


class SparseBackend(IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "TILEGATE_MLA_SPARSE"

    @staticmethod
    def get_impl_cls() -> type[SparseAttention]:
        return SparseAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True

    is_sparse = is_mla
