"""The cost model: how long a launch takes, from its waves, its bytes and its tensor-core time.

It is there to rank tilings. Any schedule can adopt it by describing its `work`.
"""

from collections.abc import Mapping
from operator import itemgetter
from statistics import geometric_mean
from typing import Any, NamedTuple, cast

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.targets import Chip
from tilegate.passes.schedules.schedule import Schedule
from tilegate.passes.schedules.tiling import Rule, Tiling
from tilegate.passes.schedules.work import Work

OVERLAP = 3
"""Limits combine as this norm, as two that are close hinder each other."""
ZERO_IN_L2, ZERO_IN_SM = 8.5, 2
"""What a byte of zeros from TMA costs there, in bytes that are loaded."""
LEAST_GAIN = 1.02
"""The rules' first tiling stays unless another is estimated to be so much faster."""


class Estimate(NamedTuple):
    seconds: float
    limit: str
    waves: int


def estimate(work: Work, chip: Chip) -> Estimate:
    waves = ceil_div(work.tiles, chip.cores)
    limits = {
        "device memory": work.memory_bytes / chip.memory_bandwidth,
        "L2": work.tiles * (work.loaded_bytes + ZERO_IN_L2 * work.zero_bytes) / chip.l2_bandwidth,
        "an SM's loads": waves * (work.loaded_bytes + ZERO_IN_SM * work.zero_bytes) / chip.core_bandwidth,
        "the tensor cores": waves * work.flops * chip.cores / chip.flops,
        "latency": ceil_div(waves, work.resident) * work.round_trips * chip.load_seconds,
    }
    mainloop = sum(seconds**OVERLAP for seconds in limits.values()) ** (1 / OVERLAP)
    epilogue = min(waves, work.resident) * work.stored_bytes / chip.core_bandwidth
    epilogue += waves * work.pause_seconds
    start = chip.launch_seconds + work.has_roles * chip.pipeline_seconds
    start += (work.cluster > 1) * chip.cluster_seconds
    return Estimate(start + mainloop + epilogue, max(limits, key=limits.__getitem__), waves)


def candidates(schedule: Schedule[Any], pins: Mapping[str, int] | None = None) -> list[Tiling]:
    """A tiling for each choice of the ranked entries, without asking the planner and so without `stages`."""
    tilings: list[Tiling] = [{}]
    for key, rule_after in schedule.rules().items():
        if key != "stages":
            pin, most = (pins or {}).get(key), None if key in schedule.ranked else 1
            tilings = [
                tiling | {key: value}
                for tiling in tilings
                for value in [v for v in cast(Rule, rule_after(**tiling)).values if pin in (None, v)][:most]
            ]
    return tilings


def ranking(schedule: Schedule[Any], pins: Mapping[str, int], chip: Chip) -> list[Tiling]:
    """The choices of the ranked entries that `pins` leave, the fastest over its workloads first."""
    timed: list[tuple[float, Tiling]] = []
    for tiling in candidates(schedule, pins) if set(schedule.ranked) - pins.keys() else ():
        if works := schedule.tiled(tiling).workloads():
            seconds = geometric_mean(estimate(work, chip).seconds for work in works)
            timed.append((seconds * (LEAST_GAIN if timed else 1), ranked_entries(schedule, tiling)))
    return [choice for _, choice in sorted(timed, key=itemgetter(0))]


def ranked_entries(schedule: Schedule[Any], tiling: Tiling) -> Tiling:
    return {key: tiling[key] for key in schedule.ranked if key in tiling}


def explanation(work: Work, chip: Chip) -> str:
    seconds, limit, waves = estimate(work, chip)
    tiles = f"{work.tiles} tiles in {waves} wave{'s' * (waves != 1)}"
    return f"estimated at {1e6 * seconds:.1f} us for {work.sizes} on {chip.name}: {tiles}, limited by {limit}"
