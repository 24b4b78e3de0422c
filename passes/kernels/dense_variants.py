"""Chooses a dense GEMM's variants by the cost model: tiles and splits of K that fill the SMs."""

from collections.abc import Iterator, Mapping, Sequence
from math import log
from typing import Any, NamedTuple, cast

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
from tilegate.passes.kernels.cost_model import candidates, estimate
from tilegate.passes.schedules.gemm.common import GemmSchedule
from tilegate.passes.schedules.gemm.hopper import HopperGemm
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS
from tilegate.passes.schedules.schedule import schedules_for
from tilegate.passes.schedules.tiling import Tiling

BOUNDS = (FEW_ROWS, 32, 64, 128, 256, 512, 1024)
"""The row counts at which variants are compared, and at which one may give way to the next."""
WEIGHTS = {32: 8, 64: 4}
"""How often a bound of up to so many rows counts, as generation spends most of its steps there."""
SPLITS = (1, 2, 4, 8, 16)
LEAST_SECONDS = 8e-6
"""A GEMM that is over sooner is not worth the search."""
KERNEL_GAIN = 1.2
"""A kernel takes time to compile, so its speed-ups at the bounds that it serves must multiply to this."""


class Variant(NamedTuple):
    most_rows: int
    schedule: str
    tiling: Tiling
    splits: int

    def apply(self, op: GroupedGemm, results: Mapping[str, ir.Value], **changes: Any) -> list[GroupedGemm]:
        """Its launches, which take over the `results` of another variant."""
        is_alone = isinstance(op.output_types["y"].shape[0], int)
        label = op.label + (
            "_few" if self.most_rows <= FEW_ROWS else "" if is_alone else f"_upto{self.most_rows}"
        )
        options = op.options | changes | {"label": label, "most_rows": self.most_rows}
        options |= {"schedule": self.schedule, "tiling": self.tiling}
        options["why"] = [
            f"{self.schedule} is the cost model's first for up to {self.most_rows} rows",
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


class Plan(NamedTuple):
    cost: float
    """The sum of the logarithms of its times at the bounds, and of its kernels' due gains."""
    variants: list[Variant]


_chosen: dict[str, list[Variant]] = {}


def dense_variants(op: GroupedGemm, target: Target) -> list[Variant] | None:
    """By rising bound; beyond the last, `op` stays as it is. None if there is no search."""
    default = next(s for s in _runnable(op, target) if not s.why_it_should_not_run())
    if not (target.chip and default.is_dense) or op.options.keys() & {"x_format", "y_format", "transposed"}:
        return None
    default = default.tiled(candidates(default)[0])
    if estimate(default.work_at(1), target.chip).seconds < LEAST_SECONDS:
        return None
    rows = op.output_types["y"].shape[0]
    bounds = BOUNDS if not isinstance(rows, int) else [rows] if 0 < rows <= BOUNDS[-1] else []
    bounds = [bound for bound in bounds if bound > rows_of_gemv(op)]
    key = repr((target.name, op.input_types, op.options, bounds))  # like layers ask the same again
    if key not in _chosen:
        _chosen[key] = _cheapest(op, default, bounds, target, target.chip)
    return _chosen[key]


def rows_of_gemv(op: GroupedGemm) -> int:
    """Up to so many, a GEMV runs in its place."""
    gemvs = [user for user in users(op.results[0]) if isinstance(user, Gemv) and "y" in user.inputs]
    return max((gemv.most_rows or 0 for gemv in gemvs if gemv.inputs["y"] == op.results[0]), default=0)


def _cheapest(
    op: GroupedGemm, default: GemmSchedule, bounds: Sequence[int], target: Target, chip: Chip
) -> list[Variant]:
    """`plans[n]` is the best that serves the first n bounds."""
    plans = [Plan(0.0, [])]
    for count in range(1, len(bounds) + 1):
        extended = []
        for variant, launches in _variants(op, bounds[count - 1], target):
            cost = len(launches) * log(KERNEL_GAIN)
            for served in reversed(range(count)):
                cost += _cost(launches, bounds[served], chip)
                extended.append(Plan(plans[served].cost + cost, [*plans[served].variants, variant]))
        plans.append(min(extended, key=lambda plan: plan.cost))

    def with_default(count: int) -> float:
        """The first kernel is free: it replaces `default` for fixed rows, and else serves decoding."""
        rest = sum(_cost([default], rows, chip) for rows in bounds[count:])
        return plans[count].cost + rest - log(KERNEL_GAIN) * (count > 0)

    return plans[min(range(len(plans)), key=with_default)].variants


def _cost(launches: Sequence[GemmSchedule], rows: int, chip: Chip) -> float:
    seconds = sum(estimate(launch.work_at(rows), chip).seconds for launch in launches)
    return log(seconds) * next((weight for most, weight in WEIGHTS.items() if rows <= most), 1)


def _variants(
    op: GroupedGemm, most_rows: int, target: Target
) -> Iterator[tuple[Variant, list[GemmSchedule]]]:
    """Each with its tiled schedules, which read ops that exist only meanwhile."""
    for splits in SPLITS if count_products(op.input_types) == 1 or "w_format" in op.options else [1]:
        gemm, *reduces = drafts = Variant(most_rows, "", {}, splits).apply(op, {})
        after = [
            s.tiled({"rows": FEW_ROWS, "columns": 64}) for other in reduces for s in _runnable(other, target)
        ]
        for schedule in _pipelined(_runnable(gemm, target)):
            for tiling in candidates(schedule) if schedule.ranked else ():
                pins = {key: tiling[key] for key in schedule.ranked if key in tiling}
                yield Variant(most_rows, schedule.name, pins, splits), [schedule.tiled(tiling), *after]
        for draft in reversed(drafts):
            draft.erase()


def _pipelined(schedules: list[GemmSchedule]) -> list[GemmSchedule]:
    """Those, if there are any. The model would flatter the others, unless they too are slowed by decoding."""
    pipelined: list[GemmSchedule] = [s for s in schedules if isinstance(s, HopperGemm) and not s.quantised]
    return pipelined or schedules


def _runnable(op: GroupedGemm, target: Target) -> list[GemmSchedule]:
    schedules = (cast(GemmSchedule, kind(op, target)) for kind in schedules_for(op))
    return [schedule for schedule in schedules if not schedule.why_it_cannot_run()]
