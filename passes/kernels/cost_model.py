"""The cost model: how long a launch takes, from its waves, its bytes and its tensor-core time.

It is there to rank tilings. Any schedule can adopt it by describing its `work`.
"""

from typing import Any, NamedTuple, cast

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.targets import Chip
from tilegate.passes.schedules.schedule import Schedule
from tilegate.passes.schedules.tiling import Rule, Tiling
from tilegate.passes.schedules.work import Work

OVERLAP = 3.5
"""Limits combine as this norm, as two that are close hinder each other."""
ZERO_FILL_COST, MULTICAST_SAVING = 5, 0.6
"""What a zero from TMA costs, and what a byte from a neighbour spares L2, in bytes that are loaded."""


class Estimate(NamedTuple):
    seconds: float
    limit: str
    waves: int


def estimate(work: Work, chip: Chip) -> Estimate:
    waves = ceil_div(work.tiles, chip.cores)
    received = work.loaded_bytes + ZERO_FILL_COST * work.zero_bytes
    limits = {
        "device memory": work.memory_bytes / chip.memory_bandwidth,
        "L2": work.tiles * (received - MULTICAST_SAVING * work.multicast_bytes) / chip.l2_bandwidth,
        "an SM's loads": waves * received / chip.core_bandwidth,
        "the tensor cores": waves * work.flops * chip.cores / chip.flops,
        "latency": ceil_div(waves, work.resident) * work.round_trips * chip.load_seconds,
    }
    mainloop = sum(seconds**OVERLAP for seconds in limits.values()) ** (1 / OVERLAP)
    epilogue = min(waves, work.resident) * work.stored_bytes / chip.store_bandwidth
    start = chip.launch_seconds + work.has_roles * chip.pipeline_seconds
    start += (work.cluster > 1) * chip.cluster_seconds
    return Estimate(start + mainloop + epilogue, max(limits, key=limits.__getitem__), waves)


def candidates(schedule: Schedule[Any]) -> list[Tiling]:
    """A tiling for each choice of the ranked entries, without asking the planner and so without `stages`."""
    tilings: list[Tiling] = [{}]
    for key, rule_after in schedule.rules().items():
        if key != "stages":
            most = None if key in schedule.ranked else 1
            tilings = [
                t | {key: value} for t in tilings for value in cast(Rule, rule_after(**t)).values[:most]
            ]
    return tilings


def explanation(work: Work, chip: Chip) -> str:
    seconds, limit, waves = estimate(work, chip)
    tiles = f"{work.tiles} tiles in {waves} wave{'s' * (waves != 1)}"
    return f"estimated at {1e6 * seconds:.1f} us for {work.sizes} on {chip.name}: {tiles}, limited by {limit}"
