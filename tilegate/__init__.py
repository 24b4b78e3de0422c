"""An MLIR compiler for mixture-of-experts GEMMs, chunked linear attention and sparse MLA."""

from importlib import import_module
from typing import Any

from tilegate.dialect.errors import CompileError
from tilegate.module import Module, compile, load
from tilegate.operators.linear_attention import *  # noqa: F403
from tilegate.operators.moe import *  # noqa: F403
from tilegate.operators.sparse_mla import *  # noqa: F403
from tilegate.runtime.errors import InputError
from tilegate.runtime.spec import Spec

__all__ = [
    "CompileError",
    "InputError",
    "Module",
    "Spec",
    "compile",
    "gated_gemm",
    "linear_attention",
    "load",
    "moe",
    "route",
    "sparse_mla",
]


def __getattr__(name: str) -> Any:
    if name == "reference":
        return import_module("tilegate.reference")
    if name == "simulate":
        return import_module("tilegate.simulator").simulate
    raise AttributeError(f"module 'tilegate' has no attribute {name!r}")
