"""Dense softmax attention."""

from tilegate.dialect import kernels
from tilegate.passes.schedules.attention.hopper import HopperAttention
from tilegate.passes.schedules.attention.portable import PortableAttention
from tilegate.passes.schedules.schedule import Table

SCHEDULES: Table = {kernels.Attention: (HopperAttention, PortableAttention)}
