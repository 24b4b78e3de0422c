"""The places where an operator runs. Each is called with its name and keyword arguments."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch

import tilegate as tg
from tilegate.compiling import lower
from tilegate.dialect.targets import TARGETS
from tilegate.runtime import devices
from tilegate.runtime.quantized import arrays_in, gather
from tilegate.simulator import simulate_ir
from tilegate.simulator.tile import interpret
from tilegate.tools.bench.calls import split_call, through_iree


def as_tuple(results):
    return tuple(arrays_in(results if isinstance(results, tuple | list) else [results]))


@cache
def compiled(program, target):
    return tg.compile(program, *program.specs, target=target)


@cache
def tile_stage(program):
    return lower(program, *program.specs, target="sm_90a", stage="tile")


@cache
def thread_stage(program, target):
    return lower(program, *program.specs, target=target, stage=TARGETS[target].backend)


class Cpu:
    """Eager calls on NumPy arrays, which run through IREE."""

    def __call__(self, operator, **arguments):
        return as_tuple(getattr(tg, operator)(**arguments))


@dataclass(frozen=True, kw_only=True)
class Interpreter:
    """The schedules of sm_90a, without a GPU."""

    cores: int = 3

    def __call__(self, operator, **arguments):
        program, arrays = split_call(operator, arguments)
        return as_tuple(interpret(tile_stage(program), *arrays, cores=self.cores))


@dataclass(frozen=True)
class Simulator(Interpreter):
    """The threads of `target`, without its GPU."""

    MOST_ELEMENTS = 100_000
    target: str

    def __call__(self, operator, **arguments):
        program, arrays = split_call(operator, arguments)
        if sum(array.size for array in arrays_in(arrays)) > self.MOST_ELEMENTS:
            pytest.skip("too large to simulate")
        return as_tuple(simulate_ir(thread_stage(program, self.target), *arrays, cores=self.cores))


@dataclass(frozen=True)
class Gpu:
    """A module compiled for `target` and run through IREE; without one, eager calls on torch's stream."""

    target: str | None = None

    def on_tensors(self, operator, **arguments):
        _poison_free_memory()
        if self.target is None:
            return as_tuple(getattr(tg, operator)(**arguments))
        program, tensors = split_call(operator, arguments)
        return as_tuple(through_iree(compiled(program, self.target), *tensors))

    def __call__(self, operator, **arguments):
        arrays = {
            name: value for name, value in arguments.items() if isinstance(value, np.ndarray | tg.Quantized)
        }
        tensors = dict(zip(arrays, gather(arrays, map(_to_gpu, arrays_in(arrays.values()))), strict=True))
        return tuple(map(_from_gpu, self.on_tensors(operator, **arguments | tensors)))


GPU_TARGETS = sorted({"sm_80", "sm_90a", *(target for gpu in devices.gpus()[:1] for target in gpu.targets)})
GPUS = [
    *(pytest.param(Gpu(target), id=target, marks=pytest.mark.gpu(target=target)) for target in GPU_TARGETS),
    pytest.param(Gpu(), id="eager_cuda", marks=pytest.mark.gpu),
]
SIMULATORS = [
    pytest.param(Simulator(name), id=f"simulated_{name}", marks=pytest.mark.simulated(name))
    for name, target in TARGETS.items()
    if target.is_gpu
]
PLACES = [pytest.param(Cpu(), id="cpu"), pytest.param(Interpreter(), id="interpreter"), *SIMULATORS, *GPUS]


def _poison_free_memory():
    """torch hands out freed memory again, where an earlier right answer could hide an unwritten one."""
    torch.cuda.empty_cache()
    sizes = [2**18] * 16 + [2**25]  # small and large tensors come from separate pools
    poison = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sizes]
    del poison


def _to_gpu(array):
    integers = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return integers.view(getattr(torch, array.dtype.name)).cuda()


def _from_gpu(tensor):
    assert tensor.is_cuda
    integers = tensor.cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return integers.numpy().view(str(tensor.dtype).removeprefix("torch."))


@pytest.fixture(params=PLACES)
def run(request):
    """`run("moe", x=..., ...)` takes NumPy arrays and returns a tuple of them, wherever it computes."""
    return request.param


@pytest.fixture(params=GPUS)
def gpu(request):
    return request.param
