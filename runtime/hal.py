"""The first executor: runs a module's host program through IREE's HAL, and waits for it."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import iree.runtime as rt
import numpy as np
from iree.runtime import version

from tilegate.runtime import devices, dlpack, libraries, openmp
from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import ENTRY, RECORD, REPLAY, SCRATCH, Plan, Sizes
from tilegate.runtime.replays import LEAST_LAUNCHES, Replays

IREE_VERSION: str = version.VERSION
_AMD_COMPUTE_UNITS = 304  # without torch nothing can tell; any count works, and this one suits an MI300X
_MOST_KEPT_BYTES = 8 << 20  # a larger call spends its time on copies, and not on recording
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


def device_for(plan: Plan, index: int, name: str, with_graphs: bool = True) -> Device:
    """`name` says where the plan came from. Only `with_graphs` is a recording quick to replay on CUDA."""
    try:
        if plan.driver == "hip" and _hip_process() != os.getpid():
            raise InputError(devices.FORKED)
        if plan.driver == "cuda" or (plan.driver == "hip" and devices.gpus()):
            devices.gpu_for(plan.target, index)
        # A forked child has none of its parent's worker threads, so each process gets its own device.
        return _device(plan.driver, index, with_graphs or plan.driver != "cuda", os.getpid())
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
def _device(driver: str, index: int, with_graphs: bool, _process: int) -> Device:
    return Device(driver, index, with_graphs)


class Device:
    def __init__(self, driver: str, index: int, with_graphs: bool = True) -> None:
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
                rt.flags.parse_flags(
                    f"--cuda_use_streams={int(not with_graphs)}"
                )  # read as the driver is made
                self.hal = rt._binding.create_hal_driver(driver).create_device_by_uri(f"{driver}://{index}")
        self._access = _READ_WRITE | (int(rt.MemoryAccess.UNALIGNED) if self.is_host else 0)
        self._place = dlpack.HOST if self.is_host else dlpack.CUDA if self.is_nvidia else dlpack.ROCM, index
        self._window = dlpack.Window(*self._place)

    def current(self) -> AbstractContextManager[None]:
        """Goes around all that IREE does on a GPU, and gives the thread its own context back."""
        if self.is_host:
            return nullcontext()
        return devices.CudaContext(self.index) if self.is_nvidia else devices.keeping_hip_device()

    def holding(self, *held: Any) -> list[Any]:
        """A list for the buffers and commands that outlive a call."""
        return [*held] if self.is_host or self.is_nvidia else _HipObjects(held)

    def borrow(self, address: int, size: int) -> rt.HalBuffer:
        """This device's memory at `address`, which the caller keeps alive. Needs the lock."""
        capsule = self._window.capsule(address, size)
        return self.hal.from_dlpack_capsule(capsule, memory_access=self._access).get_buffer()

    def address_of(self, buffer: rt.HalBuffer) -> int:
        """Of one that this GPU has allocated."""
        view = rt.HalBufferView(buffer, [1], int(rt.HalElementType.UINT_8))
        return dlpack.address_in(self.hal.create_dlpack_capsule(view, *self._place))

    def allocate(self, size: int) -> rt.HalBuffer:
        return self.hal.allocator.allocate_buffer(allocation_size=size, **_ON_DEVICE)

    def upload(self, array: np.ndarray) -> rt.HalBuffer:
        return rt.asdevicearray(self.hal, _bytes_of(array))._buffer_view.get_buffer()

    def download(self, buffer: rt.HalBuffer, array: np.ndarray) -> None:
        view = rt.HalBufferView(buffer, [array.nbytes], int(rt.HalElementType.UINT_8))
        _bytes_of(array)[...] = rt.DeviceArray(self.hal, view).to_host()


class _HipObjects(list[Any]):
    def __del__(self) -> None:
        with devices.keeping_hip_device():  # freeing one changes it too
            self.clear()


class Bound(NamedTuple):
    """A program's weights on a device."""

    buffers: list[rt.HalBuffer]
    addresses: list[int]
    replays: Replays
    """The calls that were recorded with them."""


class HalExecutor:
    """`addresses` are those of the inputs, the results and the workspace, in the device's own memory."""

    def __init__(self, module: rt.VmModule, plan: Plan, device: Device) -> None:
        self.device, self.cores, self._plan = device, device.cores, plan
        abandon_after_fork(self)
        self._functions: dict[str, Any] = {
            n: module.lookup_function(n) for n in (ENTRY, SCRATCH, RECORD, REPLAY)
        }
        self.can_record = self._functions[REPLAY] is not None  # formats 1 and 2 cannot
        self._replays = self.can_record and len(plan.dispatches) + len(plan.calls) >= LEAST_LAUNCHES
        with device.lock, device.current():
            self._context = rt.VmContext(
                vm_instance(), [rt.create_hal_module(vm_instance(), device.hal), module]
            )

    def scratch_bytes(self, symbols: Sequence[int]) -> int:
        with self.device.lock:
            return int(self._invoke(SCRATCH, symbols).get_variant(0))

    def run(self, sizes: Sizes, addresses: Sequence[int], weights: Bound) -> None:
        device = self.device

        def record() -> list[Any]:
            return device.holding(self._record(sizes, self._borrow(sizes, addresses), addresses, weights))

        with device.lock, openmp.torch_threads_asleep() if device.is_host else device.current():
            if self._replays and (
                commands := weights.replays.find((self, *sizes.symbols, *addresses), record)
            ):
                self._invoke(REPLAY, (), commands)
            else:
                self._call(ENTRY, sizes, self._borrow(sizes, addresses), addresses, weights)

    def record(self, sizes: Sizes, addresses: Sequence[int], weights: Bound) -> rt.HalCommandBuffer:
        """What `run` would do."""
        with self.device.lock, self.device.current():
            return self._record(sizes, self._borrow(sizes, addresses), addresses, weights)

    def run_from_host(
        self, sizes: Sizes, inputs: Sequence[np.ndarray], results: Sequence[np.ndarray], weights: Bound
    ) -> None:
        """On copies in a GPU's memory. Those of a small call that repeats are kept, with its commands."""
        device = self.device

        def addresses_of(buffers: Sequence[rt.HalBuffer]) -> list[int]:
            return list(map(device.address_of, buffers)) if self._plan.addressed else []

        def record() -> list[Any]:
            buffers = list(map(device.allocate, sizes.bytes))
            return device.holding(self._record(sizes, buffers, addresses_of(buffers), weights), *buffers)

        def run_on_copies() -> None:  # which are freed as it returns, and so within the context
            uploaded = {index: device.upload(array) for index, array in enumerate(inputs) if array.size}
            is_kept = self._replays and sum(sizes.bytes) <= _MOST_KEPT_BYTES
            if is_kept and (kept := weights.replays.find((self, *sizes.symbols), record)):
                (commands, *buffers), copies = kept, rt.HalCommandBuffer(device.hal)
                for index, source in uploaded.items():
                    copies.copy(source, buffers[index], length=inputs[index].nbytes)
                copies.end()
                for each in (copies, commands) if uploaded else (commands,):
                    self._invoke(REPLAY, (), [each])
            else:
                buffers = [
                    uploaded[i] if i in uploaded else device.allocate(n) for i, n in enumerate(sizes.bytes)
                ]
                self._call(ENTRY, sizes, buffers, addresses_of(buffers), weights)
            changed = [(index, inputs[index]) for index in self._plan.updated]
            for index, result in [*changed, *enumerate(results, len(inputs))]:
                if result.size:
                    device.download(buffers[index], result)

        with device.lock, device.current():
            run_on_copies()

    def _borrow(self, sizes: Sizes, addresses: Sequence[int]) -> list[rt.HalBuffer]:
        return list(map(self.device.borrow, addresses, sizes.bytes))

    def _record(
        self, sizes: Sizes, buffers: Sequence[rt.HalBuffer], addresses: Sequence[int], weights: Bound
    ) -> rt.HalCommandBuffer:
        return self._call(RECORD, sizes, buffers, addresses, weights).get_as_object(0, rt.HalCommandBuffer)

    def _call(
        self,
        name: str,
        sizes: Sizes,
        buffers: Sequence[rt.HalBuffer],
        addresses: Sequence[int],
        weights: Bound,
    ) -> Any:
        every = sizes.addresses(addresses, weights.addresses) if self._plan.addressed else []
        passed = [every[number] for number in self._plan.addressed]
        return self._invoke(name, sizes.symbols, [*buffers, *weights.buffers], passed)

    def _invoke(
        self, name: str, symbols: Sequence[int], objects: Sequence[Any] = (), addresses: Sequence[int] = ()
    ) -> Any:
        arguments = rt.VmVariantList(len(symbols) + len(objects) + len(addresses))
        for value in symbols:
            arguments.push_int(value)
        for each in objects:
            arguments.push_ref(each)
        for address in addresses:
            arguments.push_int(address)
        self._context.invoke(self._functions[name], arguments, results := rt.VmVariantList(1))
        return results


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
