"""Tile programs with layouts to per-thread code, in the `nvvm` or `rocdl` dialect."""

from tilegate.lowering.gpu import channels, copies, products, registers, sums, transfers
from tilegate.lowering.gpu.kernel import lower_to_threads

__all__ = ["lower_to_threads"]
