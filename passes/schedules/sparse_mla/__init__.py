"""Sparse multi-head latent attention."""

from tilegate.dialect import kernels
from tilegate.passes.schedules.schedule import Table
from tilegate.passes.schedules.sparse_mla.hopper import HopperMla
from tilegate.passes.schedules.sparse_mla.portable import PortableMla

SCHEDULES: Table = {
    kernels.SparseMla: (HopperMla, PortableMla),
}
