"""The least that a case must compute and move, and how long an H100 needs for that."""

from typing import NamedTuple

BYTES_PER_MS, FLOPS_PER_MS = 3.0e9, 989e9
"""What an H100's memory delivers, and the peak of its tensor cores in bf16."""


class Demand(NamedTuple):
    flops: float = 0
    bytes: float = 0
    is_fp8: bool = False

    @property
    def compute_ms(self) -> float:
        return self.flops / FLOPS_PER_MS / (2 if self.is_fp8 else 1)

    @property
    def memory_ms(self) -> float:
        return self.bytes / BYTES_PER_MS
