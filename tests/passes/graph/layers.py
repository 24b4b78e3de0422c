"""Parts of a transformer as plain functions, which run on NumPy arrays too, and how they are checked."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

import tilegate as tg
from tests.support.checks import RMS_LIMIT, assert_close, bf16, f32, normal
from tests.support.passes import run_pass
from tests.support.places import _from_gpu, _to_gpu, as_tuple
from tilegate.compiling import lower
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.targets import TARGETS
from tilegate.simulator import simulate_ir
from tilegate.simulator.tile import interpret

GPUS = [pytest.param(name, marks=pytest.mark.gpu(target=name)) for name in ("sm_80", "sm_90a")]
PLACES = ["cpu", "interpreter", *GPUS]
THREADS = [
    pytest.param(f"simulated {name}", marks=[] if name == "sm_90a" else pytest.mark.slow)
    for name, target in TARGETS.items()
    if target.is_gpu
]


def rms_norm(x, scale):
    wide = x.astype(f32)
    return scale * (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def silu(x):
    return x / (1 + np.exp(-x))


@dataclass(frozen=True)
class Layer:
    function: object
    shapes: str
    """Of each argument, as in "T 64, 32 64". Matrices of a fixed shape are scaled as weights."""
    dtype: np.dtype = bf16

    @property
    def specs(self):
        shapes = [[int(n) if n.isdigit() else n for n in shape.split()] for shape in self.shapes.split(",")]
        return [tg.Spec(tuple(shape), self.dtype) for shape in shapes]

    def after(self, name, target="sm_90a"):
        return run_pass(name, lower(self.function, *self.specs, target=target, stage="graph"))

    def launches(self, tokens, target="sm_90a"):
        module = _lowered(self, target, "kernels")
        with module.context:
            ops = find(module, KernelOp)
            return [op.label for op in ops if sizes.evaluate(sizes.parse(op.only_if), {"T": tokens})]

    def check(self, where, tokens, reference=None):
        rng, arrays = np.random.default_rng(tokens), []
        for spec in self.specs:
            shape = [tokens if size == "T" else size for size in spec.shape]
            is_weight = len(shape) > 1 and "T" not in spec.shape
            arrays.append(normal(rng, shape, self.dtype, shape[-1] ** -0.5 if is_weight else 1.0))
        expected = as_tuple((reference or self.function)(*(array.astype(np.float64) for array in arrays)))
        for actual, wanted in zip(self._run(where, arrays), expected, strict=True):
            assert_close(actual, wanted, RMS_LIMIT[self.dtype])

    def _run(self, where, arrays):
        if where == "interpreter":
            return as_tuple(interpret(_lowered(self, "sm_90a", "tile"), *arrays))
        if (target := where.removeprefix("simulated ")) != where:
            return as_tuple(simulate_ir(_lowered(self, target, TARGETS[target].backend), *arrays))
        if where == "cpu":
            return as_tuple(_compiled(self, where)(*arrays))
        return tuple(map(_from_gpu, as_tuple(_compiled(self, where)(*map(_to_gpu, arrays)))))


@cache
def _lowered(layer, target, stage):
    return lower(layer.function, *layer.specs, target=target, stage=stage)


@cache
def _compiled(layer, target):
    return tg.compile(layer.function, *layer.specs, target=target)
