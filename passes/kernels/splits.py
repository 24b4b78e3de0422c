"""Ranks the ways to split long work among blocks, by the cost model.

Lengths vary at run time, so a number of splits is a formula. What is ranked is a constant in it.
"""

from collections.abc import Callable, Sequence
from itertools import product
from statistics import geometric_mean

from tilegate.dialect.targets import Chip, Target
from tilegate.passes.kernels.cost_model import estimate
from tilegate.passes.work import Work

SEQUENCES = (1, 2, 3, 5, 7, 10, 14, 20, 28, 40)
LEAST_GAIN = 1.01


def best_split(
    what: str,
    choices: Sequence[int],
    lengths: Sequence[int],
    launches: Callable[[int, int, int, Chip], list[Work]],
    target: Target,
) -> tuple[int, list[str] | None]:
    """The first of `choices` that is about the fastest over batches of these lengths, and the reason.

    `launches` is given a choice, the sequences and their length.
    """
    if (chip := target.chip) is None:
        return choices[0], None

    def seconds(choice: int) -> float:
        batches = (launches(choice, *batch, chip) for batch in product(SEQUENCES, lengths))
        return geometric_mean(sum(estimate(work, chip).seconds for work in batch) for batch in batches)

    times = {choice: seconds(choice) for choice in choices}
    best = next(choice for choice in choices if times[choice] <= LEAST_GAIN * min(times.values()))
    estimates = ", ".join(f"{1e6 * times[choice]:.1f} us with {choice}" for choice in sorted(choices))
    return best, [f"{what}: {best}, as a typical batch is estimated at {estimates} on {chip.name}"]
