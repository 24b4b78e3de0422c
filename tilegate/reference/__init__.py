"""The operators in plain float64 NumPy, written from their definitions.

They take the arguments of their `tilegate` namesakes, as NumPy arrays or torch tensors, and return
float64 NumPy arrays. Nothing is rounded on the way, and no code is shared with the compiler.
"""

from tilegate.reference.cached_attention import paged_attention
from tilegate.reference.convolution import causal_conv
from tilegate.reference.dense_attention import attention
from tilegate.reference.experts import gated_gemm, moe, route
from tilegate.reference.formats import dequantize, round_activations
from tilegate.reference.indexer import (
    block_maxima,
    lightning_indexer,
    lightning_scores,
    paged_indexer,
    top_k_indices,
)
from tilegate.reference.latent_attention import read_mla_cache, sparse_mla, sparse_mla_decode, write_mla_cache
from tilegate.reference.recurrence import linear_attention, linear_attention_step

__all__ = [
    "attention",
    "block_maxima",
    "causal_conv",
    "dequantize",
    "gated_gemm",
    "lightning_indexer",
    "lightning_scores",
    "linear_attention",
    "linear_attention_step",
    "moe",
    "paged_attention",
    "paged_indexer",
    "read_mla_cache",
    "round_activations",
    "route",
    "sparse_mla",
    "sparse_mla_decode",
    "top_k_indices",
    "write_mla_cache",
]
