"""The first executor: runs a module's host program through IREE's HAL, and waits for it."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import iree.runtime as rt
import numpy as np
from iree.runtime import version

from tilegate.runtime import devices, dlpack, libraries, openmp
from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import ENTRY, GPU_BINDINGS, RECORD, SCRATCH, Plan

IREE_VERSION: str = version.VERSION
_AMD_COMPUTE_UNITS = 304  # without torch nothing can tell; any count works, and this one suits an MI300X
_READ_WRITE = int(rt.MemoryAccess.READ) | int(rt.MemoryAccess.DISCARD_WRITE)
_ON_DEVICE = {"memory_type": rt.MemoryType.DEVICE_LOCAL, "allowed_usage": rt.BufferUsage.DEFAULT}

rt._binding.disable_leak_checker()  # it would list all that is still alive when Python exits
_owners: weakref.WeakSet[object] = weakref.WeakSet()


def abandon_after_fork(owner: object) -> None:
    """A forked child never destroys it, since IREE would wait for threads that only the parent has."""
    _owners.add(owner)


def _abandon_inherited() -> None:
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_inherited)


@cache
def vm_instance() -> rt.VmInstance:
    return rt.VmInstance()


def device_for(plan: Plan, index: int, name: str) -> Device:
    """`name` says where the plan came from."""
    widest = max(plan.dispatches, key=lambda dispatch: len(dispatch.buffers), default=None)
    if plan.driver != "local-task" and widest and len(widest.buffers) > GPU_BINDINGS:
        raise InputError(
            f"{name}: the kernel {widest.kernel} takes {len(widest.buffers)} arrays, and IREE binds at most "
            f"{GPU_BINDINGS} on a GPU; give fewer optional arrays, or call the operator on CUDA tensors"
        )
    try:
        if plan.driver == "hip" and _hip_process() != os.getpid():
            raise InputError(devices.FORKED)
        if plan.driver == "cuda" or (plan.driver == "hip" and devices.gpus()):
            devices.gpu_for(plan.target, index)
        # A forked child has none of its parent's worker threads, so each process gets its own device.
        return _device(plan.driver, index, os.getpid())
    except InputError as problem:
        raise InputError(f"{name} cannot run here: {problem}") from None
    except (OSError, RuntimeError, ValueError) as problem:
        cause = f"this machine cannot open a {plan.driver} device ({problem})"
        raise InputError(f'{name} is for {plan.target}, but {cause}; compile for "cpu"') from None


@cache
def _hip_process() -> int:
    """The one that opened HIP."""
    libraries.hip()
    return os.getpid()


@cache
def _device(driver: str, index: int, _process: int) -> Device:
    return Device(driver, index)


class Device:
    def __init__(self, driver: str, index: int) -> None:
        self.index, self.is_host, self.is_nvidia = index, driver == "local-task", driver == "cuda"
        self.lock = threading.Lock()
        abandon_after_fork(self)
        if self.is_host:
            self.cores = devices.worker_count()
            rt.flags.parse_flags(
                f"--task_topology_group_count={self.cores}",
                f"--task_worker_local_memory={devices.WORKER_SCRATCH_BYTES}",
            )
            # IREE's cached driver would keep whichever workers it was first made with.
            self.hal = rt._binding.create_hal_driver(driver).create_default_device()
        else:
            self.cores = devices.gpus()[index].multiprocessors if devices.gpus() else _AMD_COMPUTE_UNITS
            libraries.show_to_iree(driver)
            with self.current():
                # Only as a CUDA graph is a recording quick to replay. The flag is read as the driver is made.
                rt.flags.parse_flags("--cuda_use_streams=false")
                self.hal = rt._binding.create_hal_driver(driver).create_device_by_uri(f"{driver}://{index}")
        self._access = _READ_WRITE | (int(rt.MemoryAccess.UNALIGNED) if self.is_host else 0)
        self._window = dlpack.Window(
            dlpack.HOST if self.is_host else dlpack.CUDA if self.is_nvidia else dlpack.ROCM, index
        )

    def current(self) -> AbstractContextManager[None]:
        """Goes around all that IREE does on a GPU, and gives the thread its own context back."""
        if self.is_host:
            return nullcontext()
        return devices.CudaContext(self.index) if self.is_nvidia else devices.keeping_hip_device()

    def buffer_list(self) -> list[rt.HalBuffer]:
        """For buffers that outlive a call."""
        return [] if self.is_host or self.is_nvidia else _HipBuffers()

    def borrow(self, address: int, size: int) -> rt.HalBuffer:
        """This device's memory at `address`, which the caller keeps alive. Needs the lock."""
        capsule = self._window.capsule(address, size)
        return self.hal.from_dlpack_capsule(capsule, memory_access=self._access).get_buffer()

    def allocate(self, size: int) -> rt.HalBuffer:
        return self.hal.allocator.allocate_buffer(allocation_size=size, **_ON_DEVICE)

    def upload(self, array: np.ndarray) -> rt.HalBuffer:
        return rt.asdevicearray(self.hal, _bytes_of(array))._buffer_view.get_buffer()

    def download(self, buffer: rt.HalBuffer, array: np.ndarray) -> None:
        view = rt.HalBufferView(buffer, [array.nbytes], int(rt.HalElementType.UINT_8))
        _bytes_of(array)[...] = rt.DeviceArray(self.hal, view).to_host()


class _HipBuffers(list[rt.HalBuffer]):
    def __del__(self) -> None:
        with devices.keeping_hip_device():  # freeing one changes it too
            self.clear()


class HalExecutor:
    def __init__(self, module: rt.VmModule, device: Device) -> None:
        self.device, self.cores = device, device.cores
        abandon_after_fork(self)
        self._function: Any = module.lookup_function(ENTRY)
        self._scratch: Any = module.lookup_function(SCRATCH)
        self._record: Any = module.lookup_function(RECORD)
        self.can_record = self._record is not None  # formats 1 and 2 cannot
        with device.lock, device.current():
            self._context = rt.VmContext(
                vm_instance(), [rt.create_hal_module(vm_instance(), device.hal), module]
            )

    def scratch_bytes(self, symbols: Sequence[int]) -> int:
        with self.device.lock:
            return int(self._invoke(self._scratch, symbols, []).get_variant(0))

    def run(
        self,
        symbols: Sequence[int],
        addresses: Sequence[int],
        sizes: Sequence[int],
        weights: Sequence[rt.HalBuffer],
    ) -> None:
        """On the device's own memory: the inputs, the results and the workspace."""
        device = self.device
        with device.lock, openmp.torch_threads_asleep() if device.is_host else device.current():
            self._invoke(self._function, symbols, [*map(device.borrow, addresses, sizes), *weights])

    def record(
        self,
        symbols: Sequence[int],
        addresses: Sequence[int],
        sizes: Sequence[int],
        weights: Sequence[rt.HalBuffer],
    ) -> rt.HalCommandBuffer:
        """What `run` would do."""
        with self.device.lock, self.device.current():
            buffers = [*map(self.device.borrow, addresses, sizes), *weights]
            return self._invoke(self._record, symbols, buffers).get_as_object(0, rt.HalCommandBuffer)

    def run_from_host(
        self,
        symbols: Sequence[int],
        inputs: Sequence[np.ndarray],
        results: Sequence[np.ndarray],
        sizes: Sequence[int],
        updated: Sequence[int],
        weights: Sequence[rt.HalBuffer],
    ) -> None:
        device = self.device

        def run_on_copies() -> None:  # which are freed as it returns, and so within the context
            read = [
                device.upload(array) if array.size else device.allocate(size)
                for array, size in zip(inputs, sizes, strict=False)
            ]
            written = list(map(device.allocate, sizes[len(inputs) :]))
            self._invoke(self._function, symbols, [*read, *written, *weights])
            changed = [(read[index], inputs[index]) for index in updated]
            for buffer, result in [*changed, *zip(written, results, strict=False)]:
                if result.size:
                    device.download(buffer, result)

        with device.lock, device.current():
            run_on_copies()

    def _invoke(self, function: Any, symbols: Sequence[int], buffers: Sequence[rt.HalBuffer]) -> Any:
        arguments = rt.VmVariantList(len(symbols) + len(buffers))
        for value in symbols:
            arguments.push_int(value)
        for buffer in buffers:
            arguments.push_ref(buffer)
        self._context.invoke(function, arguments, results := rt.VmVariantList(1))
        return results


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
