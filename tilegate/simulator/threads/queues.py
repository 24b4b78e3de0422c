"""A queue whose device is the simulator."""

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from tilegate.runtime.plan import CORES, Array, Sizes
from tilegate.runtime.program import Program
from tilegate.runtime.queues.backends import Backend, Replay
from tilegate.runtime.queues.memory import HostMemory, bytes_at
from tilegate.simulator.threads.host import FEW_CORES, simulation_for, type_at


class SimulatedBackend(Backend):
    """Given to `open_queue` as its executor. Each replay runs at once, and raises its own faults."""

    def __init__(self, program: Program, gpu: int = 0, cores: int = FEW_CORES) -> None:
        self.memory, self.cores = HostMemory(), cores
        self._simulations = {program: simulation_for(program)}
        self._marks = 0

    def sizes(self, program: Program, symbols: dict[str, int]) -> Sizes:
        if program not in self._simulations:
            self._simulations[program] = simulation_for(program)
        return program.sizes_for(symbols, self)

    def record(
        self, program: Program, sizes: Sizes, own: Sequence[int], workspace: int, weights: Sequence[int]
    ) -> Replay:
        simulation, plan = self._simulations[program], program.plan
        symbols = dict(zip([*(symbol.name for symbol in plan.symbols), CORES], sizes.symbols, strict=True))

        def arrays_at(declared: Sequence[Array], addresses: Sequence[int]) -> list[np.ndarray]:
            types = (type_at(array, symbols) for array in declared)
            return [
                bytes_at(address, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
                for (shape, dtype), address in zip(types, addresses, strict=True)
            ]

        given, bound = arrays_at(plan.buffers[: plan.own], own), arrays_at(plan.weights, weights)

        def replay() -> None:
            for number, array in simulation.launch_all(given[: len(plan.inputs)], bound, symbols).items():
                given[number][...] = array

        return replay

    def copy(self, target: int, source: int, size: int, is_upload: bool) -> None:
        ctypes.memmove(target, source, size)

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def mark(self) -> int:
        self._marks += 1
        return self._marks

    def wait(self, mark: int) -> None:
        pass
