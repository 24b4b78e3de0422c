"""The cost model: how long a launch takes, from its waves, its bytes and its tensor-core time.

It is there to rank tilings and splits. Any schedule can adopt it by describing its `work`.
"""

from typing import NamedTuple

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.targets import Chip
from tilegate.passes.work import Work

OVERLAP = 3
"""Limits combine as this norm, as two that are close hinder each other."""
ZERO_COST = 6.5
"""Of a byte of zeros from TMA, in bytes that L2 loads."""


class Estimate(NamedTuple):
    seconds: float
    limit: str
    waves: int


def estimate(work: Work, chip: Chip) -> Estimate:
    waves = ceil_div(work.tiles, chip.cores)
    limits = {
        "device memory": work.memory_bytes / chip.memory_bandwidth,
        "L2": work.tiles * (work.loaded_bytes + ZERO_COST * work.zero_bytes) / chip.l2_bandwidth,
        "an SM's loads": waves * work.loaded_bytes / chip.core_bandwidth,
        "the tensor cores": waves * work.flops * chip.cores / chip.flops,
        "latency": ceil_div(waves, work.resident) * work.round_trips * chip.load_seconds,
    }
    mainloop = sum(seconds**OVERLAP for seconds in limits.values()) ** (1 / OVERLAP)
    epilogue = min(work.tiles, work.resident * chip.cores) * work.stored_bytes / chip.memory_bandwidth
    epilogue += waves * work.pause_seconds
    start = chip.launch_seconds + work.has_roles * chip.pipeline_seconds
    start += (work.cluster > 1) * chip.cluster_seconds
    return Estimate(start + mainloop + epilogue, max(limits, key=limits.__getitem__), waves)


def explanation(work: Work, chip: Chip) -> str:
    seconds, limit, waves = estimate(work, chip)
    tiles = f"{work.tiles} tiles in {waves} wave{'s' * (waves != 1)}"
    return f"estimated at {1e6 * seconds:.1f} us for {work.sizes} on {chip.name}: {tiles}, limited by {limit}"
