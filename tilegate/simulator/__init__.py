"""Runs kernels in NumPy and reports their faults: `tile` before lowering, and `threads` after it."""

from tilegate.simulator.threads.faults import SimulationError
from tilegate.simulator.threads.host import simulate, simulate_ir
from tilegate.simulator.threads.queues import SimulatedBackend

__all__ = ["SimulatedBackend", "SimulationError", "simulate", "simulate_ir"]
