"""What an indexer scores, found by running its own `forward` on a stand-in for its keys.

The scores of all tokens and keys are so never computed.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tilegate.pytorch.patching import forwards
from tilegate.pytorch.patching.forwards import Unsupported


class Scores:
    """It follows `relu(matmul(q, keys))` and a weighted sum over the heads, and notes the operands.

    A positive scale changes no choice, and is dropped.
    """

    shape = (1, 1, 1, 1)

    def __init__(self, keys: Tensor) -> None:
        self.keys, self.device = keys, keys.device
        self.steps: list[str] = []
        self.q: Any = None
        self.weights: Tensor | None = None

    def _itself(self, *_: Any) -> Scores:
        return self

    transpose = float = squeeze = unsqueeze = _itself

    def relu(self) -> Scores:
        self.steps.append("relu")
        return self

    def sum(self, dim: int) -> Scores:
        self.steps.append("sum" if dim in (2, -2) else f"a sum along axis {dim}")
        return self

    def masked_fill(self, *_: Any) -> Scores:
        raise Masked(self)

    def __mul__(self, scale: Any) -> Scores:
        if isinstance(scale, Tensor) and self.steps == ["matmul", "relu"] and scale.shape[3:] == (1,):
            self.weights = scale[..., 0] if self.weights is None else self.weights * scale[..., 0]
            return self
        return self / scale

    def __truediv__(self, scale: Any) -> Scores:
        if isinstance(scale, Tensor) or scale <= 0:
            raise Unsupported("its scores have a scale that is no positive number")
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: Any = (), keywords: Any = None) -> Scores:
        is_first = isinstance(operands[0], cls)
        scores: Scores = operands[0 if is_first else 1]
        if function is nn.functional.relu:
            return scores.relu()
        if function.__name__ in ("mul", "__rmul__"):
            return scores.__mul__(operands[1 if is_first else 0])
        if function is not torch.matmul or is_first:
            raise Unsupported(f"its scores go through {function.__name__}")
        if scores.steps:
            return scores.__mul__(operands[0].mT).sum(2)
        scores.q = operands[0].to(scores.keys.dtype)
        scores.steps.append("matmul")
        return scores


class Masked(Exception):
    """Ends a `forward` that goes on to work on the scores themselves, which are its argument."""


class Scoring(forwards.Forward):
    """The stand-in comes from the cache, which an indexer asks for all of its keys."""

    def __init__(self, module: nn.Module, names: Mapping[str, Any]) -> None:
        super().__init__(module, names)
        self._parameters = list(inspect.signature(type(module).forward).parameters)[1:]

    def run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Tensor]:
        """What it returns or has masked, and its compression mask."""
        given = dict(zip(self._parameters, arguments, strict=False)) | keywords
        given["cache"] = _Cache(given.get("cache"))
        try:
            return self.function(self.module, **given), given["attention_mask"]
        except Masked as stopped:
            return stopped.args[0], given["attention_mask"]


class _Cache:
    def __init__(self, own: Any) -> None:
        self._own = own

    def get_compression_tail(self, *arguments: Any, **keywords: Any) -> Tensor | None:
        return None if self._own is None else self._own.get_compression_tail(*arguments, **keywords)

    def update_compressed_states(self, keys: Tensor, *arguments: Any, **keywords: Any) -> Scores:
        if self._own is not None:
            keys = self._own.update_compressed_states(keys, *arguments, **keywords)
        return Scores(keys)
