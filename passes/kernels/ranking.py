"""Ranks a schedule's tilings by the cost model."""

from collections.abc import Mapping
from operator import itemgetter
from statistics import geometric_mean
from typing import Any, cast

from tilegate.dialect.targets import Chip
from tilegate.passes.kernels.cost_model import estimate
from tilegate.passes.schedules.schedule import Schedule
from tilegate.passes.schedules.tiling import Rule, Tiling

LEAST_GAIN = 1.02
"""The rules' first tiling stays unless another is estimated to be so much faster."""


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
