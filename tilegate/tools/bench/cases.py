"""What a timed case and a peer are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

import tilegate as tg
from tilegate.compiler import building
from tilegate.compiling import open_pipeline
from tilegate.tools.bench.calls import split_call, through_iree
from tilegate.tools.bench.limits import Demand

Arguments = dict[str, Any]
Call = Callable[[], Any]
Peer = Callable[..., Call]
"""Takes the operator's arguments, does what need not be timed, and returns the call to time.

That call's results are laid out as tilegate's. A peer that is not installed raises ImportError.
"""
Peers = dict[str, dict[str, Peer]]
"""By a case's `peer_group`, then by name."""


@dataclass(frozen=True)
class Expected:
    """The float64 values at `index` of one result."""

    index: Any
    values: np.ndarray

    def error(self, result: torch.Tensor) -> float:
        """Relative RMS error of the slice; infinite if anything in the whole result is not finite."""
        if not all(extreme.isfinite() for extreme in result.aminmax()):  # no temporary, and NaN wins
            return float("inf")
        difference = result[self.index].cpu().double().numpy() - self.values
        return float(np.linalg.norm(difference) / np.linalg.norm(self.values))


@dataclass(frozen=True, kw_only=True)
class Case:
    operator: ClassVar[str]
    narrow_limit: ClassVar[float]
    is_model: ClassVar[bool] = False
    """Whether it is layers of a model, and no operator. All contenders are then timed as whole calls."""
    updated: ClassVar[tuple[str, ...]] = ()
    dtype: torch.dtype = torch.bfloat16

    @property
    def limit(self) -> float:
        """The largest relative RMS error that counts as right."""
        return 2e-5 if self.dtype == torch.float32 else self.narrow_limit

    @property
    def peer_group(self) -> str:
        """The key of its peers."""
        return self.operator

    def arguments(self, device: str) -> Arguments:
        torch.manual_seed(0)
        with torch.device(device):
            return self._draw()

    def own(self, arguments: Arguments) -> Arguments:
        """For one contender, which must not see what another updates in place."""
        return arguments | {name: arguments[name].clone() for name in self.updated}

    def ours(self, arguments: Arguments) -> Call:
        return partial(getattr(tg, self.operator), **arguments)

    def through_iree(self, arguments: Arguments) -> Call:
        program, arrays = split_call(self.operator, arguments)
        return partial(through_iree, tg.compile(program, *program.specs), *arrays)

    def _normal(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype).normal_(std=scale)

    def _draw(self) -> Arguments:
        raise NotImplementedError

    def expected(self, arguments: Arguments) -> list[Expected]:
        """One slice for each result."""
        raise NotImplementedError

    def demand(self, arguments: Arguments) -> Demand:
        """Nothing, for a case that counts its `work` otherwise."""
        return Demand()

    def work(self, arguments: Arguments) -> tuple[float, str]:
        """An amount and a unit; the amount divided by the seconds is a rate in that unit."""
        demand = self.demand(arguments)
        is_compute_bound = demand.compute_ms > demand.memory_ms
        return (1e-12 * demand.flops, "TFLOP/s") if is_compute_bound else (1e-9 * demand.bytes, "GB/s")


def as_eager_call(function: Callable[..., Any], specs: Sequence[Any], arrays: Sequence[torch.Tensor]) -> Call:
    """Compiles a function of several operators, which is then launched as an eager call is."""
    device = arrays[0].device
    program = building.build(open_pipeline(function, specs, "cpu" if device.type == "cpu" else None))
    return (
        partial(program, *arrays)
        if device.type == "cpu"
        else partial(program.run_on_stream, arrays, device.index)
    )


def worst_error(results: torch.Tensor | Sequence[torch.Tensor], expected: Sequence[Expected]) -> float:
    results = [results] if isinstance(results, torch.Tensor) else results
    return max(part.error(result) for result, part in zip(results, expected, strict=True))


def spread(tokens: int) -> list[int]:
    return np.linspace(0, tokens - 1, 12).astype(int).tolist()
