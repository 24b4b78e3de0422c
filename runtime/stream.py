"""The second executor: launches a module's PTX on any CUDA stream, and does not wait.

IREE runs on a stream of its own, so a call through it stalls the host and cannot join a CUDA graph.
"""

import struct
import threading
from array import array
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p
from functools import partial
from typing import Any

from tilegate.runtime import cuda, devices
from tilegate.runtime.plan import Dispatch, Plan, Sizes

_SLOT_BYTES = 8


class StreamExecutor:
    """Its methods need the GPU's `CudaContext`. `addresses` are those of all the plan's buffers."""

    def __init__(self, plan: Plan, ptx: Mapping[str, str], gpu: int) -> None:
        self.gpu, self.cores = gpu, devices.gpu_for(plan.target, gpu).multiprocessors
        # Every kernel argument has a slot: the buffers' addresses, then all constants. The driver
        # reads an i32 from the low half of its slot, and copies the arguments when it launches.
        self._addresses = struct.Struct(f"<{len(plan.buffers)}q")
        self._constants = struct.Struct(f"<{sum(len(dispatch.constants) for dispatch in plan.dispatches)}q")
        self._slots = array("B", bytes(self._addresses.size + self._constants.size))
        self._lock = threading.Lock()
        self._kernels = []
        first_slot, next_constant = self._slots.buffer_info()[0], len(plan.buffers)
        with devices.CudaContext(gpu):
            for dispatch in plan.dispatches:
                constants = range(next_constant, next_constant := next_constant + len(dispatch.constants))
                slots = [first_slot + _SLOT_BYTES * i for i in (*dispatch.buffers, *constants)]
                kernel = cuda.load_kernel(ptx[dispatch.kernel], dispatch.kernel, dispatch.shared_bytes, gpu)
                configuration = cuda.LaunchConfiguration(dispatch.threads, dispatch.shared_bytes)
                self._kernels.append((dispatch, kernel, configuration, (c_void_p * len(slots))(*slots)))
        self._has_dependent_launch = all("griddepcontrol.wait" in code for code in ptx.values())
        self._configured_for: tuple[int, Sizes] | None = None
        self._launches: list[tuple[Dispatch, tuple[Any, ...]]] = []
        self._launch = cuda.function("cuLaunchKernelEx")

    def launch(self, stream: int, addresses: Sequence[int], sizes: Sizes) -> None:
        with self._lock:
            if self._configured_for != (stream, sizes):
                self._configure(stream, sizes)
            self._addresses.pack_into(self._slots, 0, *addresses)
            for dispatch, arguments in self._launches:
                if code := self._launch(*arguments):
                    raise cuda.CudaError(code, f"launching the kernel {dispatch.kernel}")

    def record(self, addresses: Sequence[int], sizes: Sizes) -> cuda.Graph:
        return cuda.Graph(partial(self.launch, addresses=addresses, sizes=sizes))

    def _configure(self, stream: int, sizes: Sizes) -> None:
        self._configured_for, self._launches = None, []
        self._constants.pack_into(self._slots, self._addresses.size, *sizes.constants)
        for (dispatch, kernel, configuration, table), blocks in zip(self._kernels, sizes.grids, strict=True):
            if blocks:
                configuration.blocks, configuration.stream = blocks, stream
                # The first launch waits as usual, since earlier work may still be using this workspace.
                configuration.is_dependent = self._has_dependent_launch and bool(self._launches)
                self._launches.append((dispatch, (byref(configuration), kernel, table, None)))
        self._configured_for = stream, sizes
