"""Shares a batch of KDA between prepared chunks and `HopperKda`, which runs after them.

That one is the faster where it keeps every SM busy, but slow over a single sequence. So prepared
chunks take the sequences that would leave its last wave half empty, or the start of those that
outlast the others, and then hand over their states. Times are counted in tokens of `HopperKda`,
and fit an H100.
"""

from dataclasses import dataclass

from tilegate.dialect.graph.linear_attention import CHECKPOINT_UNIT
from tilegate.dialect.kernels.linear_attention import PLANNED_TOGETHER
from tilegate.dialect.tile import language as tl

LAUNCH_TOKENS = 96
LEVELS = 16
"""So many choices cut the longest sequences down to a level. As many, before them, take whole sequences."""


@dataclass(frozen=True)
class Handover:
    wave: tl.Value
    """The sequences that fill the device."""
    longest: tl.Value

    def prepared_time(self, tokens: tl.Value, longest: tl.Value) -> tl.Value:
        """Memory limits both launches, unless the second waits for its longest sequence."""
        share = tl.unsigned(tokens) // self.wave
        each = share - share // 8
        return each + tl.maximum(each, tl.unsigned(longest) // 3)

    def whole_sequences(self, choice: tl.Value) -> tl.Value:
        """So many of the longest are prepared to their ends."""
        return tl.where(choice < LEVELS - 1, choice, tl.where(choice < LEVELS, PLANNED_TOGETHER, 0))

    def prepared_tokens(self, choice: tl.Value, lengths: tl.Value, ranks: tl.Value) -> tl.Value:
        level = tl.where(choice < LEVELS, self.longest, (choice - LEVELS) * (self.longest // LEVELS))
        excess = tl.unsigned(tl.maximum(lengths - level, 0)) // CHECKPOINT_UNIT * CHECKPOINT_UNIT
        return tl.where(ranks < self.whole_sequences(choice), lengths, tl.where(ranks < self.wave, excess, 0))

    def best_choice(self, lengths: tl.Value, ranks: tl.Value) -> tl.Value:
        """For a row of sequences, whose rank is 0 for the longest."""
        choices = tl.iota(2 * LEVELS, tl.ROWS)
        prepared = self.prepared_tokens(choices, lengths, ranks)
        tokens, longest = (tl.reduce(kind, prepared, tl.COLUMNS) for kind in ("sum", "max"))
        first = tl.where(tokens > 0, self.prepared_time(tokens, longest) + LAUNCH_TOKENS, 0)
        # A sequence waits for one of each earlier wave, which is at least as long.
        waves = tl.unsigned(tl.maximum(ranks - self.whole_sequences(choices), 0)) // self.wave + 1
        share = tl.unsigned(tl.reduce("sum", lengths - prepared, tl.COLUMNS)) // self.wave
        times = first + tl.maximum(share, tl.reduce("max", waves * (lengths - prepared), tl.COLUMNS))
        is_best = times == tl.reduce("min", times, tl.ROWS)
        return tl.scalar(tl.reduce("min", tl.where(is_best, choices, 2 * LEVELS), tl.ROWS))
