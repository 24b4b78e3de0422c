"""The queue itself: it checks what it is given, owns the memory, and leaves the device to a back end."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError, bytes_in_words
from tilegate.runtime.plan import IndexCheck
from tilegate.runtime.program import Program
from tilegate.runtime.queues.arrays import Allocation, DeviceArray
from tilegate.runtime.queues.backends import Backend, Replay
from tilegate.runtime.queues.transfers import Download, Transfers
from tilegate.runtime.spec import NUMPY_DTYPES, Spec, describe
from tilegate.runtime.strides import address_of


@dataclass(frozen=True, eq=False)
class Recording:
    results: tuple[DeviceArray, ...]
    """One for each output. That of an argument which is updated in place is a view of it."""
    replay: Replay = field(repr=False)
    workspace: DeviceArray = field(repr=False)
    arguments: Sequence[DeviceArray] = field(repr=False)
    checks: Sequence[IndexCheck] = field(default=(), repr=False)


class _Resources:
    """What must be given back in order, whether the queue is closed or only dropped."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.transfers, self.process = backend, Transfers(backend), os.getpid()
        self.allocations: dict[int, weakref.ref[Allocation]] = {}
        self.dropped: list[int] = []
        self.weights: dict[tuple[Any, ...], int] = {}
        """Each one's address, by its key and type."""
        self.held: list[Any] = []
        """What keeps those addresses alive."""

    def wait(self) -> None:
        dropped = len(self.dropped)
        self.transfers.wait(self.backend.mark())
        for _ in range(dropped):
            del self.allocations[address := self.dropped.pop(0)]
            self.backend.memory.free(address)

    def close(self) -> None:
        if self.process != os.getpid():
            return
        try:
            self.wait()
        except KeyboardInterrupt:  # the device may still be using the memory
            self.close()
            raise
        while self.allocations:
            self.backend.memory.free(self.allocations.popitem()[0])
        self.held.clear()
        self.transfers.close()
        self.backend.close()


class Queue:
    """All work runs in the order of these calls. Threads must take turns."""

    def __init__(self, program: Program, backend: Backend) -> None:
        self._program, self._backend = program, backend
        self._resources = _Resources(backend)
        self._close = weakref.finalize(self, self._resources.close)
        self._workspace = self.zeros((0,), "i8")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def free_bytes(self) -> int:
        """Of the device. On a CPU, `zeros` count only once they are written."""
        self._check_open()
        if self._resources.dropped:
            self._resources.wait()
        return self._backend.memory.free_bytes()

    def zeros(self, shape: Sequence[int], dtype: Any, name: str = "shape") -> DeviceArray:
        self._check_open()
        spec, resources = Spec(shape, dtype), self._resources
        extents, kind = tuple(map(int, spec.shape)), NUMPY_DTYPES[spec.dtype]
        size = math.prod(extents) * kind.itemsize
        if resources.dropped:
            self._resources.wait()
        try:
            address = self._backend.memory.allocate(min(max(size, 1), 2**62))
        except MemoryError:
            place, free = self._backend.memory.name, bytes_in_words(self.free_bytes())
            raise InputError(
                f"{name}: {spec} takes {bytes_in_words(size)}, and {place} has {free} free"
            ) from None
        allocation = Allocation(resources)
        resources.allocations[address] = weakref.ref(allocation, lambda _: resources.dropped.append(address))
        return DeviceArray(allocation, address, extents, kind)

    def clear(self, array: DeviceArray) -> None:
        """Fills it with zeros."""
        self._check_own("array", array)
        if array.nbytes:
            self._backend.clear(array.address, array.nbytes)

    def upload(self, array: DeviceArray, values: Any) -> None:
        """Takes a copy of `values` at once, so the caller may change them."""
        self._check_own("array", array)
        if type(values) is not np.ndarray or values.dtype != array.dtype or values.shape != array.shape:
            values = _converted(values, array)
        self._resources.transfers.upload(array.address, values)

    def download(self, array: DeviceArray) -> Download:
        self._check_own("array", array)
        return self._resources.transfers.download(array.address, np.empty(array.shape, array.dtype))

    def record(self, *arguments: DeviceArray, program: Program | None = None) -> Recording:
        """A call on these arrays, whatever they hold at each replay. It binds the program's weights."""
        self._check_open()
        program = program or self._program
        plan = program.plan
        if plan.driver != self._program.plan.driver:
            raise InputError(f"program: got one for {plan.target}; expected {self._program.plan.target}")
        self._check_arguments(program, arguments)
        sizes = self._backend.sizes(program, program.signature.bind_row_major(arguments))
        weights = self._bind_weights(program)
        if sizes.bytes[-1] > self._workspace.nbytes:  # earlier recordings keep the one that they have
            self._workspace = self.zeros(sizes.bytes[-1:], "i8", "the workspace")
        own = [*arguments, *(self.zeros(*each, "a result") for each in program.result_types(sizes))]
        workspace = self._workspace.address
        addresses = [array.address if array.nbytes else workspace for array in own]
        results = tuple(
            own[output.buffer].reshape(shape)
            for output, shape in zip(plan.outputs, sizes.output_shapes, strict=True)
        )
        if program.has_nothing_to_do(sizes):
            return Recording(results, lambda: None, self._workspace, own)
        replay = self._backend.record(program, sizes, addresses, workspace, weights)
        return Recording(results, replay, self._workspace, own, plan.checks)

    def place_weights(self, on_progress: Callable[[int], object]) -> None:
        """What the first recording would do. It reports each weight's bytes."""
        self._check_open()
        self._bind_weights(self._program, on_progress)

    def submit(self, recording: Recording) -> None:
        self._check_own("recording", recording.workspace)
        recording.replay()
        for check in recording.checks:
            self._resources.transfers.check(check, recording.arguments[check.buffer].address)

    def wait(self) -> None:
        """Like a download's `result`, it raises if a model that has run met an index out of range."""
        self._check_open()
        self._resources.wait()
        self._resources.transfers.verify()

    def close(self) -> None:
        """Waits, and frees all arrays and weights. Downloads keep their results."""
        self._close()

    def _bind_weights(self, program: Program, on_progress: Callable[[int], object] = int) -> list[int]:
        bound, gpu, addresses = self._resources.weights, self._backend.memory.gpu, []
        for index, weight in enumerate(program.plan.weights):
            kind = describe(weight.shape, weight.dtype), *weight.axes
            keys = [(key, *kind) for key in (weight.name, *weight.aliases)]
            found = next((bound[key] for key in keys if key in bound), None)
            if found is None or (index in program.weights.aligned and found % arrays.ALIGNMENT):
                found = self._place(weight.name, program.weights.fetch(index, gpu))
            bound |= dict.fromkeys(keys, found)
            addresses.append(found)
            on_progress(int(weight.bytes))
        return addresses

    def _place(self, name: str, weight: Any) -> int:
        """The address at which the device reads a weight."""
        is_on_host = isinstance(weight, np.ndarray)
        if 0 in weight.shape or (is_on_host and self._backend.memory.gpu is not None):
            self._resources.held.append(copy := self.zeros(tuple(weight.shape), weight.dtype, name))
            if copy.nbytes:
                self.upload(copy, weight)
            return copy.address
        if not is_on_host:
            arrays.finish_stream(weight.get_device())
        self._resources.held.append(weight)
        return address_of(weight)

    def _check_arguments(self, program: Program, arguments: Sequence[DeviceArray]) -> None:
        program.signature.check_count(arguments)
        for index, (name, array) in enumerate(zip(program.signature.names, arguments, strict=True)):
            self._check_own(name, array)
            alignment = program.alignment_of(index)
            if array.nbytes and (excess := array.address % alignment):
                got = f"a view that starts {excess} bytes past a multiple of {alignment}"
                raise InputError(f"{name}: got {got}; expected it to start at one")

    def _check_own(self, name: str, array: DeviceArray) -> None:
        self._check_open()
        if type(array) is not DeviceArray or array.allocation.owner is not self._resources:
            got = "one of another queue" if type(array) is DeviceArray else f"a {type(array).__name__}"
            raise InputError(f"{name}: got {got}; expected one that this queue made")

    def _check_open(self) -> None:
        if not self._close.alive:
            raise InputError("the queue is closed")
        if self._resources.process != os.getpid():
            raise InputError("a forked process cannot use its parent's queue; open another")


def _converted(given: Any, array: DeviceArray) -> np.ndarray:
    values = arrays.adopt("values", given)
    if not isinstance(values, np.ndarray):
        raise InputError(f"values: got an array on cuda:{values.get_device()}; expected it on cpu")
    is_same_kind = values.dtype.kind == "f" or np.can_cast(values.dtype, array.dtype, "same_kind")
    loses_fractions = values.dtype.kind in "fV" and array.dtype.kind in "ib"
    if (
        values.squeeze().shape != tuple(n for n in array.shape if n != 1)
        or loses_fractions
        or not is_same_kind
    ):
        raise InputError(f"values: got {arrays.type_of(values)}; expected {arrays.type_of(array)}")
    converted = values if values.dtype == array.dtype else arrays.dense(values, arrays.dtype_of(array))
    return converted.reshape(array.shape)
