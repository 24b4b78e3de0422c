"""Follows a module's launch plan: allocates its arrays and launches its kernels."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import MAIN, new_context, symbol
from tilegate.lowering.host.plan import plan_launches
from tilegate.passes.manager import target_of
from tilegate.runtime import arrays, checks, formulas
from tilegate.runtime.binding import Signature
from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import CORES, Size
from tilegate.runtime.plan import Array as DeclaredArray
from tilegate.runtime.program import Program
from tilegate.runtime.spec import NUMPY_DTYPES
from tilegate.simulator.threads.faults import SimulationError
from tilegate.simulator.threads.global_memory import Allocation, GlobalMemory
from tilegate.simulator.threads.kernel import Kernel
from tilegate.simulator.threads.registers import Array

_STAGES = {"cuda": "nvvm", "hip": "rocdl"}
FEW_CORES = 2  # so that the blocks of a persistent kernel take several tiles each, even in a small case


def simulate(
    module: Any, *arguments: Any, cores: int = FEW_CORES, bank_conflicts: Counter[str] | None = None
) -> Any:
    """What `module(*arguments)` would return, from executing its GPU kernels without the GPU.

    A fault in a kernel raises `SimulationError`. The device has `cores` SMs or compute units. Each
    source line's extra passes through shared memory's banks are added to `bank_conflicts`.
    """
    if not hasattr(module, "stages"):
        raise InputError(f"module: got a {type(module).__name__}; expected the result of tg.compile")
    program = module._program
    simulation = simulation_for(program)
    arguments = (*program.weights.with_state(arguments),)
    weights = [program.weights.on_host(index) for index in range(len(program.plan.weights))]
    return simulation.signature.present(arguments, simulation.run(arguments, weights, cores, bank_conflicts))


def simulation_for(program: Program) -> "Simulation":
    expected = "expected one that tg.compile made for a GPU target"
    if program.stage_text is None:
        raise InputError(f"module: got a loaded one, which holds no IR; {expected}")
    if program.plan.driver not in _STAGES:
        raise InputError(f"module: got one for the target {program.plan.target}; {expected}")
    return _simulation_of(program.stage_text(_STAGES[program.plan.driver]))


def simulate_ir(
    module: ir.OpView | str,
    *arguments: Array,
    cores: int = FEW_CORES,
    bank_conflicts: Counter[str] | None = None,
) -> list[Array]:
    """The results of @main, for a module op at the stage "nvvm" or "rocdl", or for its text.

    A model's weights follow its inputs, with their axes in the kernels' order.
    """
    simulation = _simulation_of(module) if isinstance(module, str) else Simulation(module)
    plan = simulation.plan
    count = max(len(arguments) - len(plan.weights), 0)
    return simulation.run(arguments[:count], arguments[count:], cores, bank_conflicts)


class Simulation:
    def __init__(self, module: ir.OpView) -> None:
        with module.context:
            self.kernels = {kernel.name: kernel for kernel in map(Kernel, tile.kernels(module))}
            self.plan = plan_launches(symbol(module, MAIN), target_of(module))
        if self.plan.calls:
            got = f"one whose {self.plan.calls[0].function} IREE's code generator compiles"
            raise InputError(f"module: got {got}; expected only tilegate's own kernels, see explain()")
        self.signature = Signature(self.plan, is_simulated=True)
        self._writers = self._only_writers()

    def run(
        self, given: Sequence[Any], weights: Sequence[Array], cores: int, bank_conflicts: Counter[str] | None
    ) -> list[Array]:
        plan, inputs = self.plan, self.signature.adopt(given)
        if (gpu := arrays.common_gpu(self.signature.names, inputs)) is not None:
            raise InputError(f"{plan.inputs[0].name}: got an array on cuda:{gpu}; expected it on cpu")
        if not isinstance(cores, int) or cores < 1:
            raise InputError(f"cores: got {cores!r}; expected an integer from 1 up")
        symbols = self.signature.bind(inputs) | {CORES: cores}
        laid_out = self.signature.lay_out(inputs, [1] * len(inputs))
        buffers = dict(enumerate(laid_out)) | self.launch_all(laid_out, weights, symbols, bank_conflicts)
        for check in plan.checks:
            checks.verify(check, buffers[check.buffer])
        for index in plan.updated:
            inputs[index][...] = buffers[index]
        return [
            buffers[output.buffer].reshape(_evaluate(output.shape, symbols)).copy() for output in plan.outputs
        ]

    def launch_all(
        self,
        inputs: Sequence[Array],
        weights: Sequence[Array],
        symbols: dict[str, int],
        bank_conflicts: Counter[str] | None = None,
    ) -> dict[int, Array]:
        """The updated inputs and the results, by their buffers' numbers. It changes none of `inputs`."""
        plan, memory = self.plan, GlobalMemory()
        held = [
            memory.upload_strided(declared.name, array, plan.strides[index].alignment)
            if array.size and self.signature.steps_in_place(index, array)
            else memory.upload(declared.name, array)
            for index, (declared, array) in enumerate(zip(plan.inputs, inputs, strict=True))
        ]
        for made in (*plan.results, *plan.temporaries):
            shape, dtype = type_at(made, symbols)
            held.append(allocation := memory.allocate(made.name, math.prod(shape) * dtype.itemsize))
            allocation.writer = self._writers.get(len(held) - 1)
        held += (memory.upload(w.name, array) for w, array in zip(plan.weights, weights, strict=True))
        symbols = formulas.deriver(plan.derived)(symbols)
        for launch, dispatch in enumerate(plan.dispatches):
            blocks, *extents = _evaluate([dispatch.blocks, *dispatch.constants], symbols)
            memory.launch, memory.visible = launch, [held[number] for number in dispatch.buffers]
            kernel = self.kernels[dispatch.kernel]
            claimed = (dispatch.buffers[place] for place in kernel.settled)
            memory.settled = {held[number].address for number in claimed if number not in self._writers}
            for allocation in memory.visible[-kernel.outputs :]:
                allocation.is_writable = True
            kernel.launch(blocks, memory, extents, bank_conflicts)
            for allocation in memory.visible:
                allocation.seal()
        declared, written = plan.buffers, (*plan.updated, *range(len(inputs), plan.own))
        return {number: _download(held[number], *type_at(declared[number], symbols)) for number in written}

    def _only_writers(self) -> dict[int, int | None]:
        """For each buffer that is written, the launch that does it, if there is just one."""
        writers = defaultdict(set)
        for launch, dispatch in enumerate(self.plan.dispatches):
            for buffer in dispatch.buffers[-self.kernels[dispatch.kernel].outputs :]:
                writers[buffer].add(launch)
        return {buffer: min(each) if len(each) == 1 else None for buffer, each in writers.items()}


def type_at(array: DeclaredArray, symbols: dict[str, int]) -> tuple[list[int], np.dtype[Any]]:
    return _evaluate(array.shape, symbols), NUMPY_DTYPES[array.dtype]


def _evaluate(texts: Sequence[Size], symbols: dict[str, int]) -> list[int]:
    return [sizes.evaluate(sizes.parse(text), symbols) for text in texts]


@lru_cache(maxsize=4)
def _simulation_of(text: str) -> Simulation:
    return Simulation(ir.Module.parse(text, new_context()).operation.opview)


def _download(allocation: Allocation, shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    if not allocation.is_complete:
        element = np.unravel_index(allocation.is_written.argmin() // dtype.itemsize, shape)
        place = f"{allocation.name}[{', '.join(map(str, element))}]"
        raise SimulationError("unwritten", f"the module returns {place}, which no kernel has written")
    return allocation.view(shape, dtype)
