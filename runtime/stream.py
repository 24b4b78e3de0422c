"""The second executor: launches a module's PTX on any CUDA stream, and does not wait.

IREE runs on a stream of its own, so a call through it stalls the host and cannot join a CUDA graph.
"""

import struct
import threading
from array import array
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_void_p
from functools import cache, partial
from typing import Any

from tilegate.runtime import cuda, devices
from tilegate.runtime.plan import Dispatch, Plan, Sizes
from tilegate.runtime.replays import LEAST_LAUNCHES, Replays
from tilegate.runtime.tensor_maps import EncodedMap, with_map_parameters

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
        # By their place too, as one kernel may have two of the same form.
        encoded = cache(lambda form, _place: EncodedMap(plan.tensor_maps[form]))
        first_slot, next_constant = self._slots.buffer_info()[0], len(plan.buffers)
        loaded = _load_kernels(plan, ptx, gpu)
        for dispatch in plan.dispatches:
            constants = range(next_constant, next_constant := next_constant + len(dispatch.constants))
            slots = [first_slot + _SLOT_BYTES * i for i in (*dispatch.buffers, *constants)]
            slots += (first_slot + _SLOT_BYTES * i + half for i in dispatch.addressed for half in (0, 4))
            maps = [(encoded(form, place), n) for place, (form, n) in enumerate(dispatch.tensor_maps)]
            slots += (each.address for each, _ in maps)
            configuration = cuda.LaunchConfiguration(dispatch.threads, dispatch.shared_bytes)
            table = (c_void_p * len(slots))(*slots)
            self._kernels.append((dispatch, loaded[dispatch.kernel], configuration, table, maps))
        self._graphs = Replays()
        self._has_dependent_launch = all("griddepcontrol.wait" in code for code in ptx.values())
        self._configured_for: tuple[int, Sizes] | None = None
        self._launches: list[tuple[Dispatch, tuple[Any, ...], list[tuple[EncodedMap, int]]]] = []
        self._launch = cuda.function("cuLaunchKernelEx")

    def run(self, stream: int, sizes: Sizes, own: Sequence[int], weights: Sequence[int]) -> None:
        """As a CUDA graph if the call repeats. `own` are the inputs', results' and workspace's addresses."""
        if len(sizes.grids) - sizes.grids.count(0) >= LEAST_LAUNCHES and not cuda.is_capturing(stream):
            call = (*sizes.symbols, *own, *weights)
            if graph := self._graphs.find(call, lambda: self.record(sizes.addresses(own, weights), sizes)):
                return graph.launch(stream)
        self.launch(stream, sizes.addresses(own, weights), sizes)

    def launch(self, stream: int, addresses: Sequence[int], sizes: Sizes) -> None:
        with self._lock:
            if self._configured_for != (stream, sizes):
                self._configure(stream, sizes, addresses)
            self._addresses.pack_into(self._slots, 0, *addresses)
            for dispatch, arguments, maps in self._launches:
                for each, buffer in maps:
                    each.move(addresses[buffer])
                if code := self._launch(*arguments):
                    raise cuda.CudaError(code, f"launching the kernel {dispatch.kernel}")

    def record(self, addresses: Sequence[int], sizes: Sizes) -> cuda.Graph:
        return cuda.Graph(partial(self.launch, addresses=addresses, sizes=sizes))

    def _configure(self, stream: int, sizes: Sizes, addresses: Sequence[int]) -> None:
        self._configured_for, self._launches = None, []
        self._constants.pack_into(self._slots, self._addresses.size, *sizes.constants)
        for (dispatch, kernel, configuration, table, maps), blocks in zip(
            self._kernels, sizes.grids, strict=True
        ):
            if blocks:
                for each, buffer in maps:
                    each.resize(sizes, addresses[buffer])
                configuration.blocks, configuration.stream = blocks, stream
                may_overlap = bool(self._launches) or dispatch.may_follow_anything
                configuration.is_dependent = self._has_dependent_launch and may_overlap
                self._launches.append((dispatch, (byref(configuration), kernel, table, None), maps))
        self._configured_for = stream, sizes


def _load_kernels(plan: Plan, ptx: Mapping[str, str], gpu: int) -> dict[str, c_void_p]:
    """Side by side, since the driver compiles each one's PTX."""

    def load(dispatch: Dispatch) -> c_void_p:
        code = with_map_parameters(ptx[dispatch.kernel], len(dispatch.tensor_maps))
        with devices.CudaContext(gpu):
            return cuda.load_kernel(code, dispatch.kernel, dispatch.shared_bytes, gpu)

    distinct = {dispatch.kernel: dispatch for dispatch in plan.dispatches}
    with ThreadPoolExecutor(devices.worker_count()) as pool:
        return dict(zip(distinct, pool.map(load, distinct.values()), strict=True))
