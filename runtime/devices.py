"""The hardware of this machine."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__

from tilegate.runtime.errors import InputError

# CUdevice_attribute
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_MAX_WORKERS = 64  # the most that one of IREE's executors takes
WORKER_SCRATCH_BYTES = 8 << 20
"""The memory in which each CPU worker keeps the tiles of a block."""


@dataclass(frozen=True)
class Gpu:
    chip: str
    multiprocessors: int

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets whose code it runs, the best first."""
        is_ampere_or_later = self.chip.startswith("sm_") and int(self.chip[3:]) >= 80
        return _OWN_TARGETS.get(self.chip, ("sm_80",) if is_ampere_or_later else ())


_OWN_TARGETS = {
    "sm_90": ("sm_90a", "sm_80"),
    "sm_100": ("sm_80", "sm_100a"),  # sm_100a has never run on hardware, so it must be asked for
    **{chip: (chip,) for chip in ("gfx90a", "gfx942", "gfx950")},
}


@cache
def _cuda_driver() -> ctypes.CDLL | None:
    """The driver itself, since a saved module runs without torch or cuda-bindings."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


@cache
def nvidia_gpus() -> tuple[Gpu, ...]:
    driver = _cuda_driver()
    if driver is None:
        return ()
    answer = ctypes.c_int()

    def ask(function: str, *arguments: int) -> int:
        return 0 if getattr(driver, function)(ctypes.byref(answer), *arguments) else answer.value

    def describe(device: int) -> Gpu:
        major, minor, multiprocessors = (
            ask("cuDeviceGetAttribute", attribute, device)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSOR_COUNT)
        )
        return Gpu(f"sm_{major}{minor}", multiprocessors)

    return tuple(describe(ask("cuDeviceGet", index)) for index in range(ask("cuDeviceGetCount")))


def gpus() -> tuple[Gpu, ...]:
    """AMD's are known only through torch, since HIP's own structures change with its version."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.version.hip:
        return nvidia_gpus()
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return tuple(Gpu(gpu.gcnArchName.partition(":")[0], gpu.multi_processor_count) for gpu in found)


@cache
def _primary_context(index: int) -> ctypes.c_void_p:
    driver: Any = _cuda_driver()
    device, context = ctypes.c_int(), ctypes.c_void_p()
    error = driver.cuDeviceGet(ctypes.byref(device), index)
    if error := error or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise RuntimeError(f"cannot open cuda:{index}: CUDA error {error}")
    return context


class CudaContext:
    """Makes this thread use a GPU's primary context, which torch and IREE both work in."""

    def __init__(self, index: int) -> None:
        self.driver: Any = _cuda_driver()
        self.wanted, self.earlier = _primary_context(index), ctypes.c_void_p()

    def __enter__(self) -> None:
        self.driver.cuCtxGetCurrent(ctypes.byref(self.earlier))
        if self.earlier.value != self.wanted.value:
            self.driver.cuCtxSetCurrent(self.wanted)

    def __exit__(self, *_: object) -> None:
        # A thread that had no context keeps this one, in which IREE's buffers are later freed.
        if self.earlier.value not in (None, self.wanted.value):
            self.driver.cuCtxSetCurrent(self.earlier)


def worker_count() -> int:
    """One worker for each CPU that this process may use."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, _MAX_WORKERS)


def best_target() -> str:
    return next((target for gpu in gpus()[:1] for target in gpu.targets), "cpu")


def gpu_for(target: str, index: int) -> Gpu:
    """GPU number `index`, which must be able to run code for `target`."""
    if index >= len(gpus()):
        raise InputError(f'target: got {target}, but this machine has no NVIDIA GPU; compile for "cpu"')
    gpu = gpus()[index]
    if target not in gpu.targets:
        raise InputError(
            f"target: got {target}, but cuda:{index} is {gpu.chip}; compile for {(*gpu.targets, 'cpu')[0]}"
        )
    return gpu


def cpu_features() -> list[str]:
    """The architecture, then every instruction set extension that this CPU has."""
    return [platform.machine(), *sorted(name for name, is_present in __cpu_features__.items() if is_present)]


def missing_cpu_features(needed: list[str]) -> list[str]:
    if needed and needed[0] != platform.machine():
        return needed[:1]
    return [name for name in needed[1:] if not __cpu_features__.get(name, True)]
