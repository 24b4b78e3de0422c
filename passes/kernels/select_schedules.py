"""Chooses each kernel's schedule."""

from collections.abc import Iterable, Set
from typing import Any

from iree.compiler import ir

from tilegate.dialect.ir.ops import alike, error_at, find
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.winners import launches_of, winners_of
from tilegate.passes.manager import compiler_pass
from tilegate.passes.schedules.schedule import Schedule, schedules_for

LONGEST_AXIS = 2**31 - 1
"""Kernels count in i32."""


@compiler_pass("select-schedules")
def select_schedules(module: ir.OpView, target: Target) -> None:
    """Take the first schedule that can and should run, and keep the reasons in the IR."""
    winners = winners_of(module)
    launches = launches_of(module) if winners else {}
    for winner in winners:
        if op := launches.get((winner["label"], winner["occurrence"])):
            select_schedule(op, target, tuned=winner["tiling"])
    for op, *others in alike(find(module, KernelOp)):
        select_schedule(op, target)
        op.share_choices(others)


def select_schedule(op: KernelOp, target: Target, tuned: Iterable[str] = ()) -> None:
    if not op.schedule:
        op.schedule, why = _first_fit(op, target, {*op.tiling, *tuned})
        op.why = [*why, *op.why]
    elif not any(reason.startswith(op.schedule) for reason in op.why):
        op.why = [f"{op.schedule} was asked for", *op.why]
    for name, array in schedule_of(op, target).types.items():
        if any(isinstance(size, int) and size > LONGEST_AXIS for size in array.shape):
            message = f"{op.label} would see {name} as {array}, with an axis longer than 2**31 - 1"
            raise error_at(op, message, help="split the call")


def schedule_of(op: KernelOp, target: Target) -> Schedule[Any]:
    """The one that `op` names, with no tiling yet."""
    candidates = {candidate.name: candidate for candidate in schedules_for(op)}
    if op.schedule not in candidates:
        help = f"use {' or '.join(candidates)}"
        raise error_at(op, f"{op.label} has no schedule {op.schedule!r}", help=help)
    schedule = candidates[op.schedule](op, target)
    if reason := schedule.why_it_cannot_run():
        raise error_at(op, f"the {op.schedule} schedule cannot run {op.label}: {reason}")
    return schedule


def _first_fit(op: KernelOp, target: Target, entries: Set[str] = frozenset()) -> tuple[str, list[str]]:
    """If no schedule's tiling has these entries, choose-tilings will name the one that the first lacks."""
    why = []
    for candidate in schedules_for(op):
        schedule = candidate(op, target)
        if reason := schedule.why_it_cannot_run():
            why.append(f"{schedule.name} cannot run: {reason}")
        elif reason := schedule.why_it_should_not_run():
            why.append(f"{schedule.name} can run, but should not: {reason}")
        elif lacking := sorted(entries - schedule.rules().keys()):
            why.append(f"{schedule.name} cannot run: {lacking[0]} is pinned or tuned, and not in its tiling")
        else:
            return schedule.name, [*why, f"{schedule.name} can run, and should"]
    if entries:
        return _first_fit(op, target)
    raise error_at(op, f"no schedule takes {op.label}", note="; ".join(why) or None)
