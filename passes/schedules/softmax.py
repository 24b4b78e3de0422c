"""The online softmax of FlashAttention, on scores in base 2 with one query to a row."""

from math import ceil, inf, log2

from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import LOG2_E

NO_MAX = -1e30
"""row_max before any score. It is finite so that the difference of two is never NaN."""
WHOLE_NUMBERS = 2.0**24
"""From here on f32 has no fractions, so the probability of a score is only noise."""


class OnlineSoftmax:
    """The probs are not normalised. Each update gives `rescale`, by which all earlier ones have shrunk."""

    def __init__(self, queries: int, copies: int = 1) -> None:
        self.row_max = tl.Variable(tl.full((queries, copies), NO_MAX))
        self.row_sum = tl.Variable(tl.zeros((queries, copies)))

    def update(self, scores: tl.Value) -> tuple[tl.Value, tl.Value]:
        """Takes in more scores, and returns `rescale` and their `probs`."""
        return self._update_to(raised_max(self.row_max, scores), scores)

    def update_scaled(self, qk: tl.Value, scale: float) -> tuple[tl.Value, tl.Value]:
        """`update` by `qk * scale`, for a positive scale, in one FMA for each score.

        That does not round the score, while row_max is rounded. Where the two could differ by enough
        to overflow the probs, a power of two stands in for the scale, and neither needs rounding.
        """
        qk_max = tl.reduce("max", qk, tl.COLUMNS)
        safe_scale = tl.where(abs(qk_max) * scale < WHOLE_NUMBERS, scale, 2.0 ** ceil(log2(scale)))
        return self._update_to(tl.maximum(self.row_max, qk_max * safe_scale), qk * safe_scale)

    def _update_to(self, new_max: tl.Value, scores: tl.Value) -> tuple[tl.Value, tl.Value]:
        rescale, probs = exponentials(self.row_max, new_max, scores)
        self.row_sum.set(raised_sum(self.row_sum, rescale, probs))
        self.row_max.set(new_max)
        return rescale, probs

    def normalizer(self, sink: tl.Value | None = None) -> tl.Value:
        """What turns the accumulated `probs @ v` into the output. A row without scores gives zeros."""
        denominator = self.row_sum if sink is None else self.row_sum + tl.exp2(sink * LOG2_E - self.row_max)
        return tl.where(self.row_sum == 0.0, 0.0, 1.0 / denominator)

    def max_logits(self) -> tl.Value:
        """In natural units; -inf without scores."""
        return tl.where(self.row_sum == 0.0, -inf, self.row_max * (1 / LOG2_E))

    def lse(self) -> tl.Value:
        """The log-sum-exp in natural units; +inf without scores."""
        return tl.where(self.row_sum == 0.0, inf, self.lse2() * (1 / LOG2_E))

    def lse2(self) -> tl.Value:
        return self.row_max + tl.log2(self.row_sum)


# The steps of an update, for schedules whose roles hand row_max to each other in between.


def raised_max(row_max: tl.Value, scores: tl.Value) -> tl.Value:
    return tl.maximum(row_max, tl.reduce("max", scores, tl.COLUMNS))


def exponentials(old_max: tl.Value, new_max: tl.Value, scores: tl.Value) -> tuple[tl.Value, tl.Value]:
    rescale, probs = tl.exp2(old_max - new_max), tl.exp2(scores - new_max)
    return rescale, probs


def raised_sum(row_sum: tl.Value, rescale: tl.Value, probs: tl.Value) -> tl.Value:
    return row_sum * rescale + tl.reduce("sum", probs, tl.COLUMNS)
