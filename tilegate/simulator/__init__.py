"""Executes lowered GPU kernels in NumPy, lane by lane, and reports their faults."""

from tilegate.simulator.faults import SimulationError
from tilegate.simulator.host import simulate, simulate_ir

__all__ = ["SimulationError", "simulate", "simulate_ir"]
