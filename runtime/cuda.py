"""The few calls into CUDA's driver that we need, through ctypes. Each needs a `devices.CudaContext`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from tilegate.runtime import devices

OUT_OF_MEMORY = 2
_NON_BLOCKING, _NO_TIMING, _RELAXED_CAPTURE = 1, 2, 2
_MAX_DYNAMIC_SHARED_BYTES = 8  # CUfunction_attribute
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
_PARAMETERS: dict[str, list[Any]] = {
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventDestroy_v2": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuGraphInstantiateWithFlags": [c_void_p, c_void_p, ctypes.c_uint64],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuMemAlloc_v2": [c_void_p, c_size_t],
    "cuMemFreeHost": [c_void_p],
    "cuMemFree_v2": [c_void_p],
    "cuMemGetInfo_v2": [c_void_p, c_void_p],
    "cuMemHostAlloc": [c_void_p, c_size_t, c_uint],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuMemsetD8Async": [c_void_p, ctypes.c_uint8, c_size_t, c_void_p],
    "cuMemsetD8_v2": [c_void_p, ctypes.c_uint8, c_size_t],
    "cuModuleGetFunction": [c_void_p, c_void_p, c_char_p],
    "cuModuleLoadData": [c_void_p, c_char_p],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamDestroy_v2": [c_void_p],
    "cuStreamEndCapture": [c_void_p, c_void_p],
    "cuStreamIsCapturing": [c_void_p, c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuTensorMapReplaceAddress": [c_void_p, c_void_p],
}


class CudaError(RuntimeError):
    def __init__(self, code: int, action: str) -> None:
        function("cuGetErrorName")(code, byref(name := c_char_p(b"an unknown error")))
        super().__init__(f"CUDA failed in {action}: {(name.value or b'').decode() or code}")
        self.code = code


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class LaunchConfiguration(ctypes.Structure):
    """CUlaunchConfig. With `is_dependent` the kernel starts before the last one ends, and waits for it."""

    _fields_ = (
        ("blocks", c_uint),
        ("blocks_y_z", c_uint * 2),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("is_dependent", c_uint),  # the number of attributes
    )
    _DEPENDENT = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))

    def __init__(self, threads: int, shared_bytes: int) -> None:
        super().__init__(0, (1, 1), (threads, 1, 1), shared_bytes, None, ctypes.addressof(self._DEPENDENT))


@cache
def function(name: str) -> Any:
    """One that `_PARAMETERS` lacks takes ctypes' objects alone, which is quicker."""
    found = devices.cuda_driver()[name]
    found.argtypes = _PARAMETERS.get(name)
    return found


def call(name: str, *arguments: Any) -> None:
    if code := function(name)(*arguments):
        raise CudaError(code, name)


def create(name: str, *arguments: Any) -> int:
    """Calls a function whose first argument receives a handle or an address."""
    call(name, byref(handle := c_void_p()), *arguments)
    return handle.value or 0


def new_stream() -> int:
    return create("cuStreamCreate", _NON_BLOCKING)


def new_event() -> int:
    return create("cuEventCreate", _NO_TIMING)


def is_capturing(stream: int) -> bool:
    call("cuStreamIsCapturing", stream, byref(status := c_int()))
    return bool(status)


@cache
def load_kernel(ptx: str, name: str, shared_bytes: int, _gpu: int) -> c_void_p:
    """The code stays loaded for good, since a captured CUDA graph may outlive its program."""
    try:
        kernel = create("cuModuleGetFunction", create("cuModuleLoadData", ptx.encode()), name.encode())
        call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    except CudaError as problem:
        raise CudaError(problem.code, f"loading the kernel {name}") from None
    return c_void_p(kernel)


class Graph:
    """What `launch_on(stream)` launches, to be replayed. CUDA keeps it until its last replay has run."""

    _handle: int | None = None

    def __init__(self, launch_on: Callable[[int], None]) -> None:
        self._destroy = function("cuGraphExecDestroy")
        stream, graph = new_stream(), c_void_p()
        try:
            call("cuStreamBeginCapture_v2", stream, _RELAXED_CAPTURE)
            launch_on(stream)
            call("cuStreamEndCapture", stream, byref(graph))
            self._handle = create("cuGraphInstantiateWithFlags", graph, 0)
        finally:
            if is_capturing(stream):
                function("cuStreamEndCapture")(stream, byref(graph))
            if graph:
                function("cuGraphDestroy")(graph)
            function("cuStreamDestroy_v2")(stream)

    def launch(self, stream: int) -> None:
        call("cuGraphLaunch", self._handle, stream)

    def __del__(self) -> None:
        if self._handle:
            self._destroy(self._handle)
