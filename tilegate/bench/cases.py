"""The shapes that are timed: their inputs, their work, and a slice of the right answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn import functional

from tilegate import reference

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Expected:
    """The float64 values at `index` of one result."""

    index: Any
    values: np.ndarray

    def error(self, result: torch.Tensor) -> float:
        """Relative RMS error of the slice; infinite if anything in the whole result is not finite."""
        if not result.isfinite().all():
            return float("inf")
        difference = result[self.index].cpu().double().numpy() - self.values
        return float(np.linalg.norm(difference) / np.linalg.norm(self.values))


@dataclass(frozen=True, kw_only=True)
class Case:
    operator: ClassVar[str]
    narrow_limit: ClassVar[float]
    dtype: torch.dtype = torch.bfloat16

    @property
    def limit(self) -> float:
        """The largest relative RMS error that counts as right."""
        return 2e-5 if self.dtype == torch.float32 else self.narrow_limit

    def arguments(self, device: str) -> Arguments:
        torch.manual_seed(0)
        with torch.device(device):
            return self._draw()

    def _normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype).normal_(std=scale)

    def _draw(self) -> Arguments:
        raise NotImplementedError

    def expected(self, arguments: Arguments) -> list[Expected]:
        """One slice for each result."""
        raise NotImplementedError

    def work(self, arguments: Arguments) -> tuple[float, str]:
        """An amount and a unit; the amount divided by the seconds is a rate in that unit."""
        raise NotImplementedError


def worst_error(results: torch.Tensor | Sequence[torch.Tensor], expected: Sequence[Expected]) -> float:
    results = [results] if isinstance(results, torch.Tensor) else results
    return max(part.error(result) for result, part in zip(results, expected, strict=True))


def _spread(tokens: int) -> list[int]:
    return np.linspace(0, tokens - 1, 12).astype(int).tolist()


@dataclass(frozen=True)
class SparseMla(Case):
    operator = "sparse_mla"
    narrow_limit = 3.7e-3
    tokens: int
    rows: int
    heads: int
    d_qk: int
    topk: int

    def _draw(self) -> Arguments:
        return {
            "q": self._normal(self.tokens, self.heads, self.d_qk),
            "kv": self._normal(self.rows, 1, self.d_qk),
            "indices": torch.rand(self.tokens, 1, self.rows).topk(self.topk).indices.int(),
            "sm_scale": self.d_qk**-0.5,
        }

    def expected(self, arguments: Arguments) -> list[Expected]:
        tokens = _spread(self.tokens)
        sliced = arguments | {name: arguments[name][tokens] for name in ("q", "indices")}
        return [Expected(tokens, values) for values in reference.sparse_mla(**sliced)]

    def work(self, arguments: Arguments) -> tuple[float, str]:
        return 2e-12 * self.tokens * self.heads * self.topk * (self.d_qk + 512), "TFLOP/s"


@dataclass(frozen=True)
class GatedDeltaRule(Case):
    operator = "linear_attention"
    narrow_limit = 1e-2
    lengths: tuple[int, ...]
    key_heads: int
    value_heads: int
    width: int = 128

    def _draw(self) -> Arguments:
        tokens, heads = sum(self.lengths), self.value_heads
        # Gates as Qwen3-Next's initialisation makes them: some heads forget at once and some hardly at all.
        rate, step = torch.empty(heads).uniform_(0, 16), 10 ** torch.empty(heads).uniform_(-3, -1)
        return {
            "q": functional.normalize(self._normal(tokens, self.key_heads, self.width), dim=-1),
            "k": functional.normalize(self._normal(tokens, self.key_heads, self.width), dim=-1),
            "v": self._normal(tokens, heads, self.width),
            "log_gate": -rate * functional.softplus(torch.randn(tokens, heads) + step.expm1().log()),
            "beta": torch.randn(tokens, heads).sigmoid(),
            "delta": True,
            "cu_seqlens": torch.tensor([0, *self.lengths]).cumsum(0).int(),
        }

    def expected(self, arguments: Arguments) -> list[Expected]:
        """The last two sequences, in the last head and in the one that remembers longest."""
        heads = [int(arguments["log_gate"].sum(0).argmax()), self.value_heads - 1]
        key_heads = [head * self.key_heads // self.value_heads for head in heads]
        bounds = arguments["cu_seqlens"][-3:]
        start = int(bounds[0])
        sliced = arguments | {"cu_seqlens": bounds - start}
        sliced |= {name: arguments[name][start:, key_heads] for name in ("q", "k")}
        sliced |= {name: arguments[name][start:, heads] for name in ("v", "log_gate", "beta")}
        o, state = reference.linear_attention(**sliced)
        return [Expected(np.s_[start:, heads], o), Expected(np.s_[-2:, heads], state)]

    def work(self, arguments: Arguments) -> tuple[float, str]:
        read = sum(arguments[name].nbytes for name in ("q", "k", "v", "log_gate", "beta"))
        written = arguments["v"].nbytes + 4 * len(self.lengths) * self.value_heads * self.width**2
        return 1e-9 * (read + written), "GB/s"


@dataclass(frozen=True)
class Moe(Case):
    operator = "moe"
    narrow_limit = 5e-3
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int

    def _draw(self) -> Arguments:
        experts, hidden, intermediate = self.experts, self.hidden, self.intermediate
        logits, ids = torch.randn(self.tokens, experts).topk(self.top_k)
        return {
            "x": self._normal(self.tokens, hidden),
            "w_gate_up": self._normal(experts, 2 * intermediate, hidden, scale=hidden**-0.5),
            "w_down": self._normal(experts, hidden, intermediate, scale=intermediate**-0.5),
            "ids": ids.int(),
            "weights": logits.softmax(-1),
        }

    def expected(self, arguments: Arguments) -> list[Expected]:
        tokens = _spread(self.tokens)
        sliced = arguments | {name: arguments[name][tokens] for name in ("x", "ids", "weights")}
        return [Expected(tokens, reference.moe(**sliced))]

    def work(self, arguments: Arguments) -> tuple[float, str]:
        weights_per_expert = 3 * self.hidden * self.intermediate
        if self.tokens * self.top_k < 8 * self.experts:  # so few rows that reading the weights is the work
            return 1e-9 * len(arguments["ids"].unique()) * weights_per_expert * self.dtype.itemsize, "GB/s"
        return 2e-12 * self.tokens * self.top_k * weights_per_expert, "TFLOP/s"


_RAGGED = tuple(np.random.default_rng(0).integers(1, 1025, 64).tolist())

GPU_CASES: dict[str, Case] = {
    "M1": SparseMla(tokens=4096, rows=8192, heads=128, d_qk=576, topk=2048),
    "M2": SparseMla(tokens=4096, rows=32768, heads=64, d_qk=576, topk=2048),
    "M3": SparseMla(tokens=4096, rows=8192, heads=64, d_qk=512, topk=512),
    "M4": SparseMla(tokens=4096, rows=8192, heads=128, d_qk=512, topk=1024),
    "L1": GatedDeltaRule(lengths=(8192,), key_heads=16, value_heads=32),
    "L2": GatedDeltaRule(lengths=(2048,) * 8, key_heads=16, value_heads=32),
    "L3": GatedDeltaRule(lengths=(32768,), key_heads=4, value_heads=8),
    "L4": GatedDeltaRule(lengths=_RAGGED, key_heads=16, value_heads=32),
    "G1": Moe(tokens=8192, experts=128, top_k=8, hidden=2048, intermediate=768),
    "G2": Moe(tokens=4096, experts=8, top_k=2, hidden=4096, intermediate=14336),
    "G3": Moe(tokens=4096, experts=32, top_k=8, hidden=7168, intermediate=2048),
    "G4": Moe(tokens=32, experts=128, top_k=8, hidden=2048, intermediate=768),
}

_CPU_SHAPES: dict[str, Case] = {
    "M2": SparseMla(tokens=128, rows=4096, heads=64, d_qk=576, topk=2048),
    "L1": GatedDeltaRule(lengths=(2048,), key_heads=16, value_heads=32),
    "G1": Moe(tokens=512, experts=128, top_k=8, hidden=2048, intermediate=768),
    "G5": Moe(tokens=1024, experts=32, top_k=8, hidden=1024, intermediate=512),
}
CPU_CASES = {
    f"{name}-{label}": replace(case, dtype=dtype)
    for name, case in _CPU_SHAPES.items()
    for label, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16))
}
