"""Dense GEMMs at the row counts of decoding and of chunked prefill, and cuBLAS."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import tilegate as tg
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peers, as_eager_call, spread
from tilegate.tools.bench.limits import Demand


@dataclass(frozen=True)
class Projections(Case):
    """One projection in each of several layers, so that its weights come from memory and not from L2."""

    operator = "projections"
    narrow_limit = 3e-3
    rows: int
    columns: int
    depth: int
    layers: int = 10

    def _draw(self) -> Arguments:
        weights = [self._normal(self.columns, self.depth, scale=self.depth**-0.5) for _ in range(self.layers)]
        return {"x": self._normal(self.rows, self.depth), "weights": weights}

    def ours(self, arguments: Arguments) -> Call:
        """Compiled for any number of rows. Each layer is given x anew, or they would share a launch."""
        x, weights, count = arguments["x"], arguments["weights"], self.layers
        specs = [tg.Spec(("T", self.depth), x.dtype)] * count
        return as_eager_call(_project, [*specs, *weights], [*[x] * count, *weights])

    def expected(self, arguments: Arguments) -> list[Expected]:
        rows = spread(self.rows)
        x = arguments["x"][rows].double()
        return [Expected(rows, (x @ w.double().T).cpu().numpy()) for w in arguments["weights"]]

    def demand(self, arguments: Arguments) -> Demand:
        weights = self.columns * self.depth
        moved = (weights + self.rows * (self.columns + self.depth)) * self.dtype.itemsize
        return Demand(2 * self.layers * self.rows * weights, self.layers * moved)


def _project(*arrays: Tensor) -> tuple[Tensor, ...]:
    layers = len(arrays) // 2
    return tuple(x @ w.T for x, w in zip(arrays[:layers], arrays[layers:], strict=True))


def cublas(x: Tensor, weights: list[Tensor]) -> Call:
    return lambda: [torch.nn.functional.linear(x, w) for w in weights]


WEIGHTS = {
    "D1": (4096, 4096),
    "D2": (1024, 3072),
    "D3": (28672, 4096),
    "D4": (4096, 14336),
    "D5": (128, 2048),
}
GPU_CASES: dict[str, Case] = {
    f"{name}-{rows}": Projections(rows, *shape)
    for name, shape in WEIGHTS.items()
    for rows in (1, 8, 32, 64, 256, 1024)
}
GPU_PEERS: Peers = {"projections": {"cuBLAS": cublas}}
