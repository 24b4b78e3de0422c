"""One lowered kernel, translated and ready to launch."""

import gc
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import TARGET_ATTRIBUTE, body_of, name_of, parent_of, symbol_name
from tilegate.simulator.threads import nvvm, rocdl
from tilegate.simulator.threads.faults import SimulationError, require
from tilegate.simulator.threads.global_memory import GlobalMemory
from tilegate.simulator.threads.machine import BlockShape, Cluster, Grid
from tilegate.simulator.threads.scheduler import run_cluster
from tilegate.simulator.threads.translator import Translator


class Kernel:
    def __init__(self, function: ir.OpView) -> None:
        self.name = symbol_name(function)
        is_lowered = name_of(function) == "llvm.func"
        require(is_lowered, "unsupported", f'@{self.name} is not at the stage "nvvm" or "rocdl"')
        chip = parent_of(function).attributes[TARGET_ATTRIBUTE].value
        backend, facts, attributes = (
            rocdl if chip.startswith("gfx") else nvvm,
            tile.kernel_facts(function),
            function.attributes,
        )
        self.settled = facts.get("settled", ())
        self.outputs = facts.get("outputs", 1)
        cluster = attributes["nvvm.cluster_dim"][0] if "nvvm.cluster_dim" in attributes else 1
        self.shape = BlockShape(facts["threads"], backend.WARP_SIZE, facts.get("smem_bytes", 0), cluster)
        translator = Translator(backend.RULES, self.shape, chip)
        self.argument_types = [translator.type_of(value).dtype for value in body_of(function).arguments]
        for argument in body_of(function).arguments:
            translator.define(argument)
        with _garbage_collector_paused():
            translator.translate(body_of(function))
        self.code = translator.code

    def launch(
        self,
        blocks: int,
        memory: GlobalMemory,
        extents: Sequence[int],
        bank_conflicts: Counter[str] | None,
    ) -> None:
        numbers, cluster = (
            [*(array.address + array.start for array in memory.visible), *extents],
            self.shape.cluster_blocks,
        )
        taken = len(self.argument_types)
        require(len(numbers) == taken, "illegal", f"@{self.name} takes {taken} arguments, not {len(numbers)}")
        require(blocks % cluster == 0, "illegal", f"{blocks} blocks do not make whole clusters of {cluster}")
        arguments = [dtype.type(number) for dtype, number in zip(self.argument_types, numbers, strict=True)]
        grid = Grid(blocks, self.shape, memory, bank_conflicts)
        try:
            with np.errstate(all="ignore"):
                for first_block in range(0, blocks, cluster):
                    run_cluster(Cluster(grid, first_block), self.code, arguments)
        except SimulationError as fault:
            fault.notes.append(f"in the kernel @{self.name}")
            raise


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Translation makes many closures and no garbage; looking for some would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
