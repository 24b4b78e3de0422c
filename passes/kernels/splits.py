"""Ranks the ways to split long work among blocks, by the cost model.

Lengths vary at run time, so a number of splits is a formula. What is ranked is a constant in it.
"""

from collections.abc import Callable, Sequence
from itertools import product
from statistics import geometric_mean
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.ir.ops import parent_of
from tilegate.dialect.targets import Chip, Target
from tilegate.passes.kernels.cost_model import estimate
from tilegate.passes.kernels.winners import SPLIT, winners_of
from tilegate.passes.work import Work

SEQUENCES = (1, 2, 3, 5, 7, 10, 14, 20, 28, 40)
LEAST_GAIN = 1.01


class Split(NamedTuple):
    """The constant of a formula of splits."""

    what: str
    choices: Sequence[int]
    best: int
    why: list[str]

    def tuned(self) -> "Split":
        """With autotuning's winner, if the module that is being decomposed has one."""
        for winner in winners_of(parent_of(ir.InsertionPoint.current.block.owner)):
            if winner["label"] == self.what and (best := winner["tiling"].get(SPLIT, 0)) in self.choices:
                return self._replace(best=best, why=[f"{self.what}: {best}, {winner['why']}"])
        return self

    @property
    def options(self) -> dict[str, object]:
        """For a launch that runs only where the constant matters."""
        choices = sorted(self.choices, key=lambda choice: choice != self.best)
        return {"why": self.why or None, "split_choices": {self.what: choices}}


def best_split(
    what: str,
    choices: Sequence[int],
    lengths: Sequence[int],
    launches: Callable[[int, int, int, Chip], list[Work]],
    target: Target,
) -> Split:
    """The first of `choices` that is about the fastest over batches of these lengths.

    `launches` is given a choice, the sequences and their length.
    """
    if (chip := target.chip) is None:
        return Split(what, choices, choices[0], [])

    def seconds(choice: int) -> float:
        batches = (launches(choice, *batch, chip) for batch in product(SEQUENCES, lengths))
        return geometric_mean(sum(estimate(work, chip).seconds for work in batch) for batch in batches)

    times = {choice: seconds(choice) for choice in choices}
    best = next(choice for choice in choices if times[choice] <= LEAST_GAIN * min(times.values()))
    estimates = ", ".join(f"{1e6 * times[choice]:.1f} us with {choice}" for choice in sorted(choices))
    why = f"{what}: {best}, as a typical batch is estimated at {estimates} on {chip.name}"
    return Split(what, choices, best, [why])
