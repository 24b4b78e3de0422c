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
        self.gpu, self.cores = gpu, devices.gpu_for(plan.target, gpu).multiprocessors
        # Every kernel argument has a slot: the buffers' addresses, then all constants. The driver
        # reads an i32 from the low half of its slot, and copies the arguments when it launches.
        count = len(plan.buffers) + sum(len(dispatch.constants) for dispatch in plan.dispatches)
        self._slots, self._packer = array("Q", [0] * count), struct.Struct(f"<{count}q")
        self._lock = threading.Lock()
        self._launches = []
        first_slot, next_constant = self._slots.buffer_info()[0], len(plan.buffers)
        with devices.CudaContext(gpu):
            self._context = int(driver.cuCtxGetCurrent()[1])
            for dispatch in plan.dispatches:
                constants = range(next_constant, next_constant := next_constant + len(dispatch.constants))
                table = array("Q", [first_slot + _SLOT_BYTES * i for i in (*dispatch.buffers, *constants)])
                code = ptx[dispatch.kernel]
                self._launches.append((dispatch, _load(dispatch, code), _configuration(dispatch), table))
        self._starts_early = all("griddepcontrol.wait" in code for code in ptx.values())

    def is_current(self) -> bool:
        """Whether this thread works on our GPU, for torch and for the driver, which can disagree."""
        return torch._C._cuda_getDevice() == self.gpu and int(driver.cuCtxGetCurrent()[1]) == self._context

    def run(self, addresses: Sequence[int], constants: Sequence[int], grids: Sequence[int]) -> None:
        with devices.CudaContext(self.gpu):
            self.launch(current_stream(self.gpu), addresses, constants, grids)

    def launch(
        self, stream: int, addresses: Sequence[int], constants: Sequence[int], grids: Sequence[int]
    ) -> None:
        handle = driver.CUstream(stream)
        with self._lock:
            self._packer.pack_into(self._slots, 0, *addresses, *constants)
            # The first launch waits as usual, since earlier work may still be using this workspace.
            is_early = False
            for (dispatch, function, configuration, table), blocks in zip(self._launches, grids, strict=True):
                if blocks:
                    configuration.gridDimX = blocks
                    configuration.hStream = handle
                    configuration.numAttrs = is_early
                    _check(
                        driver.cuLaunchKernelEx(configuration, function, table.buffer_info()[0], 0),
                        "launch",
                        dispatch,
                    )
                    is_early = self._starts_early


def current_stream(gpu: int) -> int:
    return int(torch._C._cuda_getCurrentRawStream(gpu))


def _configuration(dispatch: Dispatch) -> Any:
    """Its one attribute lets the kernel start before the last one ends, and wait for it by itself."""
    early = driver.CUlaunchAttribute()
    early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    configuration = driver.CUlaunchConfig()
    configuration.attrs, configuration.blockDimX, configuration.sharedMemBytes = (
        [early],
        dispatch.threads,
        dispatch.shared_bytes,
    )
    configuration.gridDimY = configuration.gridDimZ = configuration.blockDimY = configuration.blockDimZ = 1
    return configuration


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
