"""Chooses each kernel's tiling, by its schedule's rules or as autotuning found it."""

from collections.abc import Hashable

from iree.compiler import ir

from tilegate.dialect.ir.ops import TUNED_ATTRIBUTE, alike, error_at, find, likeness
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.cost_model import explanation
from tilegate.passes.kernels.tiling_space import TilingSpace
from tilegate.passes.kernels.winners import SPLIT, launches_of, winners_of
from tilegate.passes.manager import compiler_pass
from tilegate.passes.schedules.tiling import Tiling


@compiler_pass("choose-tilings")
def choose_tilings(module: ir.OpView, target: Target) -> None:
    """Take the fastest tiling that the rules allow and the memory planner can place. Given entries stay."""
    for op, *others in alike(find(module, KernelOp)):
        space = TilingSpace(op, target)
        op.tiling = space.fastest(op.tiling)
        if target.chip and (work := space.schedule.tiled(op.tiling).work()):
            op.why = [*op.why, explanation(work, target.chip)]
        op.share_choices(others)


@compiler_pass("apply-tuning")
def apply_tuning(module: ir.OpView, target: Target) -> None:
    """Give the launches that `tg.tuned` lists the tilings that won."""
    launches, tilings = launches_of(module), dict[Hashable, Tiling]()
    for winner in (each for each in winners_of(module) if SPLIT not in each["tiling"]):
        if (op := launches.get((winner["label"], winner["occurrence"]))) is None:
            listed = f"occurrence {winner['occurrence']} of {winner['label']}, but there is no such launch"
            raise error_at(
                module, f"{TUNED_ATTRIBUTE} lists {listed}", help="delete the attribute, and tune again"
            )
        if (key := (likeness(op), *winner["tiling"].items())) not in tilings:
            tilings[key] = TilingSpace(op, target).best(op.tiling | winner["tiling"])
        op.tiling, op.why = tilings[key], [*op.why, winner["why"]]
