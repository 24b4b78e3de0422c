"""What a queue needs of a device, and the two executors that supply it."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import iree.runtime as rt

from tilegate.runtime import cuda, devices, hal, openmp
from tilegate.runtime.plan import Sizes
from tilegate.runtime.program import Program
from tilegate.runtime.queues.memory import CudaMemory, HipMemory, HostMemory, Memory
from tilegate.runtime.replays import Replays

Replay = Callable[[], None]
_LONGEST_NAP_SECONDS = 0.002
_PATIENCE_NS = 100_000_000  # Python sees Ctrl-C only between waits


class Backend(ABC):
    """Carries out copies and replays in the order in which they are asked for."""

    memory: Memory

    @abstractmethod
    def sizes(self, program: Program, symbols: dict[str, int]) -> Sizes: ...

    @abstractmethod
    def record(
        self, program: Program, sizes: Sizes, own: Sequence[int], workspace: int, weights: Sequence[int]
    ) -> Replay:
        """On these addresses, of which `own` are the inputs' and the results'."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int, is_upload: bool) -> None:
        """Between the device's memory and pinned memory."""

    @abstractmethod
    def clear(self, address: int, size: int) -> None: ...

    @abstractmethod
    def mark(self) -> int:
        """A number for all the work so far. It never decreases."""

    @abstractmethod
    def wait(self, mark: int) -> None: ...

    def close(self) -> None:  # noqa: B027
        """Comes after the last wait."""


class IreeBackend(Backend):
    """Command buffers, in the order of one semaphore."""

    def __init__(self, program: Program, gpu: int) -> None:
        self._gpu = None if program.plan.driver == "local-task" else gpu
        program.hal_executor(self._gpu)
        self._device = device = hal.device_for(program.plan, self._gpu or 0, program.name)
        self.memory = HostMemory() if device.is_host else (CudaMemory if device.is_nvidia else HipMemory)(gpu)
        with device.lock, device.current():
            self._semaphore = device.hal.create_semaphore(0)
        self._issued = 0
        hal.abandon_after_fork(self)

    def sizes(self, program: Program, symbols: dict[str, int]) -> Sizes:
        return program.sizes_for(symbols, program.hal_executor(self._gpu))

    def record(
        self, program: Program, sizes: Sizes, own: Sequence[int], workspace: int, weights: Sequence[int]
    ) -> Replay:
        executor, addresses = program.hal_executor(self._gpu), [*own, workspace]
        with (device := executor.device).lock, device.current():
            buffers = [*map(device.borrow, weights, (int(w.bytes) for w in program.plan.weights))]
        bound = hal.Bound(buffers, [*weights], Replays())
        if executor.can_record:
            return partial(
                self._issue, self._device.hal.queue_execute, executor.record(sizes, addresses, bound)
            )

        def run_and_wait() -> None:
            self.wait(self._issued)
            executor.run(sizes, addresses, bound)

        return run_and_wait

    def copy(self, target: int, source: int, size: int, is_upload: bool) -> None:
        with self._device.lock, self._device.current():
            buffers = self._device.borrow(source, size), self._device.borrow(target, size)
        self._issue(self._device.hal.queue_copy, *buffers)

    def clear(self, address: int, size: int) -> None:
        with self._device.lock, self._device.current():
            commands = rt.HalCommandBuffer(self._device.hal)
            commands.fill(self._device.borrow(address, size), b"\0", end=True)
        self._issue(self._device.hal.queue_execute, commands)

    def mark(self) -> int:
        return self._issued

    def wait(self, mark: int) -> None:
        if self._semaphore.query() < mark:
            if self._device.is_host:
                openmp.end_torch_threads()
                self._poll(mark)
            while not self._semaphore.wait(mark, timeout=_PATIENCE_NS):
                pass

    def _poll(self, mark: int) -> None:
        """IREE's wait, once woken, spins until the worker that woke it goes on, and often takes its core."""
        start = time.perf_counter()
        while self._semaphore.query() < mark:
            time.sleep(min((time.perf_counter() - start) / 2, _LONGEST_NAP_SECONDS))

    def _issue(self, operation: Callable[..., None], *operands: Any) -> None:
        earlier = self._issued
        arguments = (*operands, [(self._semaphore, earlier)], [(self._semaphore, earlier + 1)])
        with self._device.lock, self._device.current():
            try:
                self._issued = earlier + 1  # first, since Ctrl-C strikes only as a call returns
                operation(*arguments)
            except Exception:
                self._issued = earlier
                raise


class StreamBackend(Backend):
    """CUDA graphs with programmatic dependent launch, on a stream of its own."""

    def __init__(self, program: Program, gpu: int) -> None:
        program.stream_executor(gpu)
        self._gpu, self.memory = gpu, CudaMemory(gpu)
        with devices.CudaContext(gpu):
            self._stream = cuda.new_stream()
        self._marks = 0
        self._events: deque[tuple[int, int]] = deque()
        """The marks that nobody has waited for yet, each with its event."""
        self._spare_events: list[int] = []

    def sizes(self, program: Program, symbols: dict[str, int]) -> Sizes:
        return program.sizes_for(symbols, program.stream_executor(self._gpu))

    def record(
        self, program: Program, sizes: Sizes, own: Sequence[int], workspace: int, weights: Sequence[int]
    ) -> Replay:
        addresses = sizes.addresses([*own, workspace], weights)
        with devices.CudaContext(self._gpu):
            graph = program.stream_executor(self._gpu).record(addresses, sizes)

        def replay() -> None:
            with devices.CudaContext(self._gpu):
                graph.launch(self._stream)

        return replay

    def copy(self, target: int, source: int, size: int, is_upload: bool) -> None:
        name = "cuMemcpyHtoDAsync_v2" if is_upload else "cuMemcpyDtoHAsync_v2"
        with devices.CudaContext(self._gpu):
            cuda.call(name, target, source, size, self._stream)

    def clear(self, address: int, size: int) -> None:
        with devices.CudaContext(self._gpu):
            cuda.call("cuMemsetD8Async", address, 0, size, self._stream)

    def mark(self) -> int:
        with devices.CudaContext(self._gpu):
            event = self._spare_events.pop() if self._spare_events else cuda.new_event()
            cuda.call("cuEventRecord", event, self._stream)
        self._marks += 1
        self._events.append((self._marks, event))
        return self._marks

    def wait(self, mark: int) -> None:
        with devices.CudaContext(self._gpu):
            while self._events and self._events[0][0] <= mark:
                cuda.call("cuEventSynchronize", self._events[0][1])
                self._spare_events.append(self._events.popleft()[1])

    def close(self) -> None:
        with devices.CudaContext(self._gpu):
            for event in [*self._spare_events, *(event for _, event in self._events)]:
                cuda.function("cuEventDestroy_v2")(event)
            cuda.function("cuStreamDestroy_v2")(self._stream)
