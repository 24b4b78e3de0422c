"""An MLIR compiler for mixture-of-experts GEMMs, chunked linear attention and sparse MLA."""

from typing import Any

from tilegate.compiling import compile
from tilegate.dialect.ir.errors import CompileError
from tilegate.frontend.hooks import FOREIGN_TENSORS
from tilegate.frontend.operators.attention import attention, paged_attention
from tilegate.frontend.operators.convolution import causal_conv
from tilegate.frontend.operators.linear_attention import linear_attention, linear_attention_step
from tilegate.frontend.operators.moe import gated_gemm, moe, route
from tilegate.frontend.operators.quantized import Quantized, quantize
from tilegate.frontend.operators.sparse_mla import (
    block_maxima,
    lightning_indexer,
    lightning_scores,
    paged_indexer,
    sparse_mla,
    sparse_mla_decode,
    top_k_indices,
    write_mla_cache,
)
from tilegate.frontend.operators.trtllm import from_trtllm, to_trtllm_scales
from tilegate.language_model import LanguageModel
from tilegate.module import Module, load
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import Spec
from tilegate.torch_hook import TorchTensors

__all__ = [
    "CompileError",
    "InputError",
    "LanguageModel",
    "Module",
    "Quantized",
    "Spec",
    "attention",
    "block_maxima",
    "causal_conv",
    "compile",
    "from_trtllm",
    "gated_gemm",
    "lightning_indexer",
    "lightning_scores",
    "linear_attention",
    "linear_attention_step",
    "load",
    "moe",
    "paged_attention",
    "paged_indexer",
    "quantize",
    "route",
    "sparse_mla",
    "sparse_mla_decode",
    "to_trtllm_scales",
    "top_k_indices",
    "write_mla_cache",
]

FOREIGN_TENSORS.append(TorchTensors())


def __getattr__(name: str) -> Any:
    """Loads these when they are first used, as they need torch or the compiler, or are seldom wanted."""
    if name == "pytorch":
        import tilegate.pytorch as pytorch

        return pytorch
    if name == "reference":
        import tilegate.reference as reference

        return reference
    if name == "simulate":
        from tilegate.simulator import simulate

        return simulate
    raise AttributeError(f"module 'tilegate' has no attribute {name!r}")
