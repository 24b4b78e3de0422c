"""Each kind of device's memory, by address."""

import ctypes
import os
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from tilegate.runtime import arrays, cuda, devices, libraries

_CGROUP = Path("/sys/fs/cgroup")
_MAPPED = 2  # to the device, for CUDA and HIP alike


class Memory(ABC):
    gpu: int | None = None
    name = "this machine"

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int, is_pinned: bool = False) -> int:
        """Zeros on the device, or any bytes in the host's pinned memory. It may raise `MemoryError`."""

    @abstractmethod
    def free(self, address: int, is_pinned: bool = False) -> None: ...


class HostMemory(Memory):
    def __init__(self) -> None:
        self._arrays: dict[int, np.ndarray] = {}

    def free_bytes(self) -> int:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError):
            free = 1024 * _figure(Path("/proc/meminfo"), "MemAvailable")
        with suppress(OSError, ValueError):  # a container's limit, which may also be "max"
            limit = int((_CGROUP / "memory.max").read_text())
            free = min(free, limit - _figure(_CGROUP / "memory.stat", "anon"))
        return max(free, 0)

    def allocate(self, size: int, is_pinned: bool = False) -> int:
        """The system commits each page when it is first written, and so would refuse almost nothing."""
        if not is_pinned and size > 1 << 20 and size > self.free_bytes():
            raise MemoryError
        array = np.zeros(size + arrays.ALIGNMENT, np.uint8)
        address = array.ctypes.data + -array.ctypes.data % arrays.ALIGNMENT
        self._arrays[address] = array
        return address

    def free(self, address: int, is_pinned: bool = False) -> None:
        del self._arrays[address]


class CudaMemory(Memory):
    def __init__(self, gpu: int) -> None:
        self.gpu: int = gpu
        self.name = f"cuda:{gpu}"

    def free_bytes(self) -> int:
        with devices.CudaContext(self.gpu):
            cuda.call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
        return free.value

    def allocate(self, size: int, is_pinned: bool = False) -> int:
        with devices.CudaContext(self.gpu):
            if is_pinned:
                return cuda.create("cuMemHostAlloc", size, _MAPPED)
            try:
                address = cuda.create("cuMemAlloc_v2", size)
            except cuda.CudaError as problem:
                raise MemoryError if problem.code == cuda.OUT_OF_MEMORY else problem from None
            cuda.call("cuMemsetD8_v2", address, 0, size)
            cuda.call("cuStreamSynchronize", None)
            return address

    def free(self, address: int, is_pinned: bool = False) -> None:
        with devices.CudaContext(self.gpu):
            cuda.function("cuMemFreeHost" if is_pinned else "cuMemFree_v2")(address)


class HipMemory(Memory):
    def __init__(self, gpu: int) -> None:
        self.gpu, self.name = gpu, f"cuda:{gpu}"  # as torch calls it

    def free_bytes(self) -> int:
        self._call("hipMemGetInfo", byref(free := c_size_t()), byref(c_size_t()))
        return free.value

    def allocate(self, size: int, is_pinned: bool = False) -> int:
        address = c_void_p()
        if is_pinned:
            self._call("hipHostMalloc", byref(address), c_size_t(size), _MAPPED)
        else:
            self._call("hipMalloc", byref(address), c_size_t(size))
            self._call("hipMemsetD8", address, 0, c_size_t(size))
            self._call("hipStreamSynchronize", None)
        return address.value or 0

    def free(self, address: int, is_pinned: bool = False) -> None:
        self._call("hipHostFree" if is_pinned else "hipFree", c_void_p(address))

    def _call(self, name: str, *arguments: object) -> None:
        with devices.keeping_hip_device():
            code = libraries.hip().hipSetDevice(self.gpu) or libraries.hip()[name](*arguments)
        if code:
            kind = MemoryError if code == cuda.OUT_OF_MEMORY else RuntimeError
            raise kind(f"HIP failed in {name}: error {code}")


def bytes_at(address: int, size: int) -> np.ndarray:
    """A view of the host's memory, which does not keep it alive."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


def _figure(path: Path, name: str) -> int:
    if not (found := re.search(rf"^{name}:? +(\d+)", path.read_text(), re.MULTILINE)):
        raise OSError(f"{path} has no {name}")
    return int(found[1])
