"""A language model's step as the "graph" stage."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from iree.compiler import ir
from torch import Tensor

from tilegate.dialect.ir.errors import CompileError
from tilegate.generation.interface import TABLES, Facts
from tilegate.pytorch.importer import import_model
from tilegate.pytorch.quantization import rounding
from tilegate.pytorch.stepping import checkpoints, kept, mixing, skeleton
from tilegate.pytorch.stepping.step import Step

PAGE_SIZE = 64
"""A tile of keys, which TMA then loads in one piece."""


class Imported(NamedTuple):
    module: ir.OpView
    name: str
    weights: Mapping[str, Tensor]
    facts: Facts
    tokenizer: str | None


def import_step(model: Any, dtype: Any, quantize: Any, page_size: int | None, is_for_host: bool) -> Imported:
    choice = rounding.checked(quantize)
    opener = checkpoints.open_checkpoint if isinstance(model, str | os.PathLike) else skeleton.skeleton_of
    own = opener(model, skeleton.torch_dtype(dtype))
    if choice:
        rounding.round_weights(own.model, own.readers, choice)
    step = Step(own, page_size or PAGE_SIZE)
    try:
        module, traced = import_model(step, list(TABLES.values()))
    except CompileError as problem:
        raise problem.__cause__ if isinstance(problem.__cause__, mixing.Refusal) else problem  # noqa: B904
    mixing.check(module, own.model)
    kept.gather_early(module)
    weights = skeleton.Weights(traced, own.readers, is_for_host)
    return Imported(
        module, type(own.model).__name__, weights, step.facts._replace(quantize=choice), own.tokenizer
    )
