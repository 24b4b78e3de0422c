"""The second executor: launches a module's PTX on torch's current stream, and does not wait.

IREE runs on a stream of its own, so a call through it stalls the host and cannot join a CUDA graph.
"""

import struct
import threading
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from tilegate.runtime import devices
from tilegate.runtime.plan import Dispatch, Plan

_SLOT_BYTES = 8


class StreamExecutor:
    def __init__(self, plan: Plan, ptx: Mapping[str, str], gpu: int) -> None:
        self.gpu, self.cores = gpu, devices.nvidia_gpu_for(plan.target, gpu).multiprocessors
        # Every kernel argument has a slot: the buffers' addresses, then all constants. The driver
        # reads an i32 from the low half of its slot, and copies the arguments when it launches.
        count = len(plan.buffers) + sum(len(dispatch.constants) for dispatch in plan.dispatches)
        self._slots, self._packer = array("Q", [0] * count), struct.Struct(f"<{count}Q")
        self._lock = threading.Lock()
        self._launches = []
        first_slot, next_constant = self._slots.buffer_info()[0], len(plan.buffers)
        with devices.CudaContext(gpu):
            for dispatch in plan.dispatches:
                constants = range(next_constant, next_constant := next_constant + len(dispatch.constants))
                table = array("Q", [first_slot + _SLOT_BYTES * i for i in (*dispatch.buffers, *constants)])
                self._launches.append((dispatch, _load(dispatch, ptx[dispatch.kernel]), table))

    def run(self, addresses: Sequence[int], constants: Sequence[int], grids: Sequence[int]) -> None:
        stream = driver.CUstream(torch._C._cuda_getCurrentRawStream(self.gpu))
        with self._lock, devices.CudaContext(self.gpu):
            self._packer.pack_into(self._slots, 0, *addresses, *constants)
            for (dispatch, function, table), blocks in zip(self._launches, grids, strict=True):
                if blocks:
                    threads, shared, arguments = (
                        dispatch.threads,
                        dispatch.shared_bytes,
                        table.buffer_info()[0],
                    )
                    answer = driver.cuLaunchKernel(
                        function, blocks, 1, 1, threads, 1, 1, shared, stream, arguments, 0
                    )
                    _check(answer, "launch", dispatch)


def _load(dispatch: Dispatch, ptx: str) -> Any:
    """The code stays loaded for good, since a captured CUDA graph may outlive the executor."""
    module = _check(driver.cuModuleLoadData(ptx.encode() + b"\0"), "load", dispatch)
    function = _check(driver.cuModuleGetFunction(module, dispatch.kernel.encode()), "find", dispatch)
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _check(
        driver.cuFuncSetAttribute(function, limit, dispatch.shared_bytes), "give shared memory to", dispatch
    )
    return function


def _check(answer: tuple[Any, ...], action: str, dispatch: Dispatch) -> Any:
    if answer[0] != 0:
        raise RuntimeError(f"CUDA could not {action} the kernel {dispatch.kernel}: {answer[0].name}")
    return answer[-1]
