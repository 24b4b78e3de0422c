"""vLLM's attention back end for the two paged caches of sparse MLA, which share their block table."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
    SparseMLAPrefillRoute,
)
from vllm.utils.math_utils import cdiv, round_down, round_up
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

from tilegate.compat.vllm import latent
from tilegate.compat.vllm.latent import PAGE_SIZE
from tilegate.passes.kernels.decompose.indexer import MOST_SCORES
from tilegate.runtime.arrays import ALIGNMENT

LONGEST_SPARSE_CHUNK = 128
"""For so few tokens, dense attention would not repay the expanding of their context into heads."""


@dataclass
class Pages:
    block_table: Tensor
    owners: Tensor
    """The row of the table, for each of the leading tokens that attend sparsely."""
    lengths: Tensor
    """How many positions each of them sees; 0 for padding."""
    dense: SparseMLACommonMetadata | None = None
    """For the prompts after them, if they are so short that the indexer would choose every position."""

    def pieces(self) -> list[slice]:
        """Of the sparse tokens. The indexer is fastest while it has room for all their scores."""
        count, keys = len(self.owners), self.block_table.shape[1] * PAGE_SIZE
        step = max(round_down(MOST_SCORES // keys, ALIGNMENT), ALIGNMENT)
        return [slice(start, min(start + step, count)) for start in range(0, count, step)]

    @staticmethod
    def of_padding(tokens: int, longest: int, device: torch.device) -> "Pages":
        """As wide as one piece can be, which takes the most memory."""
        keys = min(longest, MOST_SCORES // round_up(tokens, ALIGNMENT))
        zeros = torch.zeros(tokens, dtype=torch.int32, device=device)
        return Pages(zeros.new_zeros(1, max(keys // PAGE_SIZE, 1)), zeros, zeros)


class PagesBuilder(SparseMLACommonMetadataBuilder[Any]):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._init_reorder_batch_threshold(LONGEST_SPARSE_CHUNK)
        # A CUDA graph reads them where it was captured.
        self._owners = self.req_id_per_token_buffer
        self._lengths = torch.empty_like(self._owners)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any) -> Pages:
        batch, own = common_attn_metadata, super().build(common_prefix_len, common_attn_metadata)
        is_dense = own.prefill is not None and own.prefill.route is SparseMLAPrefillRoute.DENSE_MHA
        count = own.num_decode_tokens if is_dense else batch.num_actual_tokens
        table = batch.block_table_tensor
        if batch.max_query_len > 1:  # the table's width is that of the scores
            table = table[:, : cdiv(batch.max_seq_len, PAGE_SIZE)].contiguous()
        return Pages(table, self._owners[:count], self._lengths[:count], own if is_dense else None)

    def _build_req_id_per_token(self, batch: CommonAttentionMetadata) -> Tensor:
        rows = (each[: batch.num_actual_tokens] for each in (self._owners, self._lengths))
        return latent.locate(*rows, batch.query_start_loc, batch.seq_lens)[0]


class IndexerBuilder(AttentionMetadataBuilder[None]):
    _cudagraph_support = PagesBuilder._cudagraph_support

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, *_: Any, **__: Any) -> None:
        """The attention's `Pages` serve the indexer too."""


class DenseAttention(MLACommonBaseImpl[Any]):
    """vLLM's own, by FlashAttention, but for the one step that it would build with nvcc."""

    is_sparse = supports_dense_mha_prefill = True
    supports_pcp = masked_mha_available = False

    def __init__(self, **given: Any) -> None:
        wanted = inspect.signature(super().__init__).parameters
        super().__init__(**{name: given[name] for name in wanted})

    def _concat_k_nope_k_pe(self, k_nope: Tensor, k_pe: Tensor) -> Tensor:
        tokens, heads, width = k_nope.shape
        with_values = k_nope.as_strided((tokens, heads, width + self.v_head_dim), k_nope.stride())
        return latent.dense_keys(with_values, k_pe, width=width)

    def forward_mqa(self, *_: Any) -> Any:
        raise NotImplementedError("the layer attends sparsely by itself")


class IndexerBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", "fp8_ds_mla"]

    @staticmethod
    def get_name() -> str:
        return "TILEGATE_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder[Any]]:
        return IndexerBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE_SIZE]


class SparseBackend(IndexerBackend):
    @staticmethod
    def get_name() -> str:
        return "TILEGATE_MLA_SPARSE"

    @staticmethod
    def get_builder_cls() -> type[PagesBuilder]:
        return PagesBuilder

    @staticmethod
    def get_impl_cls() -> type[DenseAttention]:
        return DenseAttention

    @classmethod
    def is_mla(cls) -> bool:
        return True

    is_sparse = is_mla
