"""The hardware of this machine."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from numpy._core._multiarray_umath import __cpu_features__

from tilegate.runtime import libraries
from tilegate.runtime.errors import InputError

# CUdevice_attribute
_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_NOT_INITIALIZED = 3  # what CUDA answers a process that was forked after it had started
_MAX_WORKERS = 64  # the most that one of IREE's executors takes
WORKER_SCRATCH_BYTES = 8 << 20
"""The memory in which each CPU worker keeps the tiles of a block."""
FORKED = 'a forked process cannot use a GPU that its parent has opened; start it with the method "spawn"'


@dataclass(frozen=True)
class Gpu:
    chip: str
    multiprocessors: int
    cuda: tuple[int, int] = (0, 0)
    """The newest CUDA whose PTX its driver takes."""

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets whose code it runs, the best first."""
        return tuple(target for target in self.chip_targets if self.cuda >= LEAST_CUDA.get(target, (0, 0)))

    @property
    def chip_targets(self) -> tuple[str, ...]:
        """Those that it would run with a new enough driver."""
        is_ampere_or_later = self.chip.startswith("sm_") and int(self.chip[3:]) >= 80
        return _OWN_TARGETS.get(self.chip, ("sm_80",) if is_ampere_or_later else ())


LEAST_CUDA = {"sm_80": (12, 0), "sm_90a": (12, 7), "sm_100a": (12, 9)}
"""The first that knows each target's version of PTX."""
_OWN_TARGETS = {
    "sm_90": ("sm_90a", "sm_80"),
    "sm_100": ("sm_80", "sm_100a"),  # sm_100a has never run on hardware, so it must be asked for
    **{chip: (chip,) for chip in ("gfx90a", "gfx942", "gfx950")},
}


@cache
def _start_cuda() -> tuple[ctypes.CDLL | None, int | None]:
    """The driver itself, since a saved module runs without cuda-bindings, and the process that started it."""
    try:
        driver = ctypes.CDLL(libraries.CUDA)
    except OSError:
        return None, None
    error = driver.cuInit(0)
    return None if error else driver, os.getppid() if error == _NOT_INITIALIZED else os.getpid()


def cuda_driver() -> Any:
    """None if this machine has none that works."""
    return _start_cuda()[0]


def _refuse_a_fork() -> None:
    if _start_cuda()[1] not in (None, os.getpid()):
        raise InputError(FORKED)


@cache
def nvidia_gpus() -> tuple[Gpu, ...]:
    driver = cuda_driver()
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
        version = ask("cuDriverGetVersion")
        return Gpu(f"sm_{major}{minor}", multiprocessors, (version // 1000, version % 1000 // 10))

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
    driver = cuda_driver()
    device, context = ctypes.c_int(), ctypes.c_void_p()
    error = driver.cuDeviceGet(ctypes.byref(device), index)
    if error := error or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise RuntimeError(f"cannot open cuda:{index}: CUDA error {error}")
    return context


class CudaContext:
    """Makes this thread use a GPU's primary context, which torch and IREE both work in."""

    def __init__(self, index: int) -> None:
        self.driver = cuda_driver()
        self.wanted, self.earlier = _primary_context(index), ctypes.c_void_p()

    def is_current(self) -> bool:
        self.driver.cuCtxGetCurrent(ctypes.byref(self.earlier))
        return self.earlier.value == self.wanted.value

    def __enter__(self) -> None:
        if not self.is_current():
            self.driver.cuCtxSetCurrent(self.wanted)

    def __exit__(self, *_: object) -> None:
        # A thread that had no context keeps this one, in which IREE's buffers are later freed.
        if self.earlier.value not in (None, self.wanted.value):
            self.driver.cuCtxSetCurrent(self.earlier)


@contextmanager
def keeping_hip_device() -> Iterator[None]:
    """IREE makes its own context current, and with that changes the thread's device for torch too."""
    hip, earlier = libraries.hip(), ctypes.c_int()
    hip.hipGetDevice(ctypes.byref(earlier))
    try:
        yield
    finally:
        hip.hipSetDevice(earlier)


def worker_count() -> int:
    """One worker for each CPU that this process may use."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, _MAX_WORKERS)


def best_target() -> str:
    return next((target for gpu in gpus()[:1] for target in gpu.targets), "cpu")


def gpu_for(target: str, index: int) -> Gpu:
    """GPU number `index`, which must be able to run code for `target`."""
    if target in LEAST_CUDA:
        _refuse_a_fork()
    if index >= len(gpus()):
        raise InputError(f'target: got {target}, but this machine has no NVIDIA GPU; compile for "cpu"')
    gpu = gpus()[index]
    if target in gpu.targets:
        return gpu
    advice = f"compile for {(*gpu.targets, 'cpu')[0]}"
    if target in gpu.chip_targets:
        needed, found = ("{}.{}".format(*version) for version in (LEAST_CUDA[target], gpu.cuda))
        raise InputError(
            f"target: got {target}, which needs a driver for CUDA {needed}, but this one is for {found}; "
            f"upgrade it, or {advice}"
        )
    raise InputError(f"target: got {target}, but cuda:{index} is {gpu.chip}; {advice}")


CPU_LEVELS = {
    "x86-64-v2": ["SSE3", "SSSE3", "SSE41", "SSE42", "POPCNT"],
    "x86-64-v3": ["AVX", "AVX2", "F16C", "FMA3"],
    "x86-64-v4": ["AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"],
}
"""What each adds to the one before, in NumPy's words."""
CPU_EXTENSIONS = {
    "AVX512VBMI": "avx512vbmi",
    "AVX512VBMI2": "avx512vbmi2",
    "AVX512VNNI": "avx512vnni",
    "AVX512BF16": "avx512bf16",
    "AVX512FP16": "avx512fp16",
    "ASIMDHP": "fullfp16",
    "ASIMDDP": "dotprod",
    "ASIMDFHM": "fp16fml",
}
"""With LLVM's name for each. Code uses only what NumPy can look for."""
_LINUX_FLAGS = {"GFNI": "gfni", "AVX512BF16": "avx512_bf16"}
"""Saved files may need these, which NumPy knows from 2.4 on."""


def cpu_features() -> list[str]:
    """The architecture, then the instruction sets that code for this CPU may use."""
    usable = chain(*CPU_LEVELS.values(), CPU_EXTENSIONS)
    return [platform.machine(), *filter(__cpu_features__.get, usable)]


def missing_cpu_features(needed: list[str]) -> list[str]:
    if needed and needed[0] != platform.machine():
        return needed[:1]
    return [name for name in needed[1:] if not _has_feature(name)]


def _has_feature(name: str) -> bool:
    if name in __cpu_features__ or name not in _LINUX_FLAGS:
        return __cpu_features__.get(name, True)
    return sys.platform == "linux" and _LINUX_FLAGS[name] in Path("/proc/cpuinfo").read_text().split()
