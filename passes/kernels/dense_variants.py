"""Chooses a dense GEMM's variants by the cost model: tiles and splits of K that fill the SMs."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, pairwise
from math import inf, log
from typing import Any, NamedTuple, cast

import numpy as np
from iree.compiler import ir

from tilegate.dialect.ir.ops import users
from tilegate.dialect.kernels.gemm import (
    Gemv,
    GroupedGemm,
    SplitKGemm,
    SplitKReduce,
    count_products,
    numbered,
)
from tilegate.dialect.targets import Chip, Target
from tilegate.passes.kernels.cost_model import estimate
from tilegate.passes.kernels.ranking import candidates, ranked_entries
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.hopper import HopperGemm
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.schedule import WGMMA_ROWS, schedules_for
from tilegate.passes.schedules.tiling import Tiling

BOUNDS = (FEW_ROWS, 32, 48, *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 8193, 128))
"""The row counts at which kernels are compared, and at which one may give way to another."""
FEW_WAVES = 1024
"""Beyond so many rows, only Hopper's unsplit pipelines are estimated well enough to be told apart."""
WEIGHTS = {16: 24, 32: 8, 64: 4, 256: 2}
"""How often a doubling of up to so many rows counts, as generation spends most of its steps there."""
SPLITS = (1, 2, 3, 4, 6, 8, 16)
LEAST_SECONDS = 5e-6
"""A GEMM that is over so soon after its launch is not worth the search."""
KERNEL_GAIN = 1.005
"""A kernel takes time to compile, so it must gain as much as this speed-up over one doubling of the rows."""
SHARE_SECONDS = 5e-6
"""A GEMM's share of a layer's other launches, beside which a short one's gain counts for less."""
MOST_KERNELS = 8
"""More would take over five seconds to compile."""
NOTICEABLE = 0.1
"""A loss of so much against the best variant counts in full, a smaller one less, and a greater one more."""
TIE = 1.02
"""A kernel must be so much faster to take rows from the last or the GEMM itself, which keeps guards short."""
HOPELESS = 1.5
"""A variant that takes so many times as long as the GEMM itself will not catch up at more rows."""


Range = tuple[int, int]
"""More rows than the first, and at most the second."""


class Variant(NamedTuple):
    most_rows: int
    schedule: str
    tiling: Tiling
    splits: int
    ranges: Sequence[Range] = ()
    """The row counts that it takes, unless those are all up to `most_rows`."""

    def apply(self, op: GroupedGemm, results: Mapping[str, ir.Value], **changes: Any) -> list[GroupedGemm]:
        """Its launches, which take over the `results` of another variant."""
        is_alone = isinstance(op.output_types["y"].shape[0], int)
        label = op.label + (
            "_few" if self.most_rows <= FEW_ROWS else "" if is_alone else f"_upto{self.most_rows}"
        )
        options = op.options | changes | {"label": label, "most_rows": self.most_rows}
        options |= {"schedule": self.schedule, "tiling": self.tiling}
        options["why"] = [
            f"{self.schedule} is the cost model's first at these rows",
            *op.why,
        ]
        if self.splits == 1:
            return [GroupedGemm.apply({**op.inputs, **results}, **options)]
        return split_k(op, self.splits, results, options, {"rows": FEW_ROWS})


def split_k(
    op: GroupedGemm,
    splits: int,
    results: Mapping[str, ir.Value],
    options: dict[str, Any],
    reduce_tiling: Tiling,
) -> list[GroupedGemm]:
    no_epilogue = dict.fromkeys(("activation", "interleaved", "paired", "y_format", "epilogue"))
    partials = SplitKGemm.apply(op.inputs, splits=splits, **options | no_epilogue)
    options = options | {
        "label": f"{partials.label}_reduce",
        "tiling": reduce_tiling,
        "schedule": None,
        "why": op.why or None,
    }
    sums = {numbered("partials", number): each for number, each in enumerate(partials.results)}
    return [partials, SplitKReduce.apply({**op.inputs, **sums, **results}, **options)]


_chosen: dict[str, list[Variant]] = {}


def dense_variants(op: GroupedGemm, target: Target) -> list[Variant] | None:
    """By rising bound. `op` itself takes the rows that they leave. None if there is no search."""
    default = next(s for s in _runnable(op, target) if not s.why_it_should_not_run())
    if not (target.chip and default.is_dense) or op.options.keys() & {"x_format", "y_format", "transposed"}:
        return None
    default = default.tiled(candidates(default)[0])
    if estimate(default.work_at(1), target.chip).seconds < target.chip.launch_seconds + LEAST_SECONDS:
        return None
    rows, most = op.output_types["y"].shape[0], BOUNDS[-1] if _is_pipelined(default) else FEW_WAVES
    bounds = [n for n in ([rows] if isinstance(rows, int) else BOUNDS) if rows_of_gemv(op) < n <= most]
    key = repr((target.name, op.input_types, op.options, bounds))  # like layers ask the same again
    if key not in _chosen:
        _chosen[key] = _plan(op, default, bounds, target, target.chip) if bounds else []
    return _chosen[key]


def rows_of_gemv(op: GroupedGemm) -> int:
    """Up to so many, a GEMV runs in its place."""
    gemvs = [user for user in users(op.results[0]) if isinstance(user, Gemv) and "y" in user.inputs]
    return max((gemv.most_rows or 0 for gemv in gemvs if gemv.inputs["y"] == op.results[0]), default=0)


def _plan(
    op: GroupedGemm, default: GemmSchedule, bounds: Sequence[int], target: Target, chip: Chip
) -> list[Variant]:
    # The bounds are whole tiles, so at them a tile of fixed height looks better than it is.
    counts = [
        bounds[0],
        *(upto if upto <= WGMMA_ROWS else (after + upto) // 2 for after, upto in pairwise(bounds)),
    ]
    usual = [estimate(default.work_at(rows), chip).seconds for rows in counts]
    variants, times, kernels = [Variant(0, default.name, {}, splits=1)], [usual], [1]
    for variant, launches in chain(_low_variants(op, bounds, target), _variants(op, bounds[-1], target)):
        variants.append(variant)
        kernels.append(len(launches))
        times.append([inf] * len(bounds))
        for place, rows in enumerate(counts[: bisect(bounds, variant.most_rows)]):
            estimates = [estimate(launch.work_at(rows), chip) for launch in launches]
            seconds = sum(each.seconds for each in estimates)
            is_full = rows > FEW_WAVES or (_is_pipelined(launches[0]) and estimates[0].waves > 1)
            if seconds > HOPELESS * usual[place] or (variant.splits > 1 and is_full):
                break
            times[-1][place] = seconds

    kept = _worth_compiling(np.log(np.add(times, SHARE_SECONDS)), kernels, bounds)
    ranges: dict[int, list[Range]] = {number: [] for number in kept}
    last = None
    for place, (after, upto) in enumerate(pairwise([0, *bounds])):
        fastest = min(kept, key=lambda number: times[number][place] * (1 if number in (0, last) else TIE))
        start = ranges[fastest].pop()[0] if fastest == last else after
        ranges[last := fastest].append((start, upto))
    used = (variants[n]._replace(most_rows=own[-1][1], ranges=own) for n, own in ranges.items() if n and own)
    return sorted(used, key=lambda variant: variant.most_rows)


def _worth_compiling(log_times: np.ndarray, kernels: Sequence[int], bounds: Sequence[int]) -> list[int]:
    """Rows of `log_times`, the first among them. One at a time comes, goes or is exchanged."""
    doublings = np.diff(np.log2([bounds[0] / 2, *bounds]))
    weights = doublings * [next((n for most, n in WEIGHTS.items() if rows <= most), 1) for rows in bounds]
    least = log_times.min(0)

    def cost(numbers: list[int]) -> float:
        """One kernel is free: it replaces the first for fixed rows, and else serves decoding."""
        count = sum(kernels[number] for number in numbers)
        charged = max(count - 1, 0) if count <= MOST_KERNELS else inf
        lost = log_times[[0, *numbers]].min(0) - least
        return float(weights @ (lost * (1 + lost / NOTICEABLE) / 2)) + charged * log(KERNEL_GAIN)

    kept: list[int] = []
    while True:
        bases = [kept, *([other for other in kept if other != number] for number in kept)]
        best = min([*bases, *([*base, new] for base in bases for new in range(1, len(kernels)))], key=cost)
        if cost(best) >= cost(kept):
            return [0, *kept]
        kept = best


def _variants(
    op: GroupedGemm, most_rows: int, target: Target
) -> Iterator[tuple[Variant, list[GemmSchedule]]]:
    """Each with its tiled schedules, which read ops that exist only meanwhile."""
    for splits in SPLITS if count_products(op.input_types) == 1 or "w_format" in op.options else [1]:
        gemm, *reduces = drafts = Variant(most_rows, "", {}, splits).apply(op, {})
        after = [
            s.tiled({"rows": FEW_ROWS, "columns": 64}) for other in reduces for s in _runnable(other, target)
        ]
        schedules = _runnable(gemm, target)
        for schedule in list(filter(_is_pipelined, schedules)) or schedules:
            for tiling in candidates(schedule) if schedule.ranked else ():
                pins = ranked_entries(schedule, tiling)
                yield Variant(most_rows, schedule.name, pins, splits), [schedule.tiled(tiling), *after]
        for draft in reversed(drafts):
            draft.erase()


def _low_variants(
    op: GroupedGemm, bounds: Sequence[int], target: Target
) -> Iterator[tuple[Variant, list[GemmSchedule]]]:
    """Where their rows never fill a tile, Hopper's are other kernels than the same tiles for more rows."""
    if bounds[0] <= WGMMA_ROWS < bounds[-1] and target.warpgroup_warps and "w_format" not in op.options:
        for variant, launches in _variants(op, WGMMA_ROWS, target):
            if launches[0].rows == WGMMA_ROWS:
                yield variant, launches


def _is_pipelined(schedule: GemmSchedule) -> bool:
    """Beside these, the model would flatter the others, unless all are slowed by decoding."""
    return isinstance(schedule, HopperGemm) and not schedule.quantised


def _runnable(op: GroupedGemm, target: Target) -> list[GemmSchedule]:
    schedules = (cast(GemmSchedule, kind(op, target)) for kind in schedules_for(op))
    return [schedule for schedule in schedules if not schedule.why_it_cannot_run()]
