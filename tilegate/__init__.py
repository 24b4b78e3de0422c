"""An MLIR compiler for mixture-of-experts GEMMs, chunked linear attention and sparse MLA."""

from importlib import import_module
from typing import Any

from tilegate.dialect.errors import CompileError
from tilegate.module import Module, compile, load
from tilegate.operators.linear_attention import *  # noqa: F403
from tilegate.operators.moe import *  # noqa: F403
from tilegate.operators.prepared import *  # noqa: F403
from tilegate.operators.quantized import *  # noqa: F403
from tilegate.operators.sparse_mla import *  # noqa: F403
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import Spec

__all__ = [
    "CompileError",
    "InputError",
    "Module",
    "Quantized",
    "Spec",
    "compile",
    "from_trtllm",
    "gated_gemm",
    "linear_attention",
    "linear_attention_step",
    "load",
    "moe",
    "quantize",
    "route",
    "sparse_mla",
]


def __getattr__(name: str) -> Any:
    if name in ("pytorch", "reference"):
        return import_module(f"tilegate.{name}")
    if name == "simulate":
        return import_module("tilegate.simulator").simulate
    raise AttributeError(f"module 'tilegate' has no attribute {name!r}")
