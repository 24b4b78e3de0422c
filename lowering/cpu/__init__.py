"""Lowers tile programs to loops over the CPU's vector registers. See docs/cpu.md."""

from tilegate.lowering.cpu.executable import IREE_FLAGS, lower_to_vectors

__all__ = ["IREE_FLAGS", "lower_to_vectors"]
