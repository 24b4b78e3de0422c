"""Chunked linear attention."""

from tilegate.dialect import kernels
from tilegate.passes.schedules import rowwise
from tilegate.passes.schedules.linear_attention.hopper import HopperLinearAttention
from tilegate.passes.schedules.linear_attention.portable import PortableLinearAttention
from tilegate.passes.schedules.schedule import Table

SCHEDULES: Table = {
    kernels.LinearAttention: (HopperLinearAttention, PortableLinearAttention),
    kernels.Normalize: (rowwise.Normalize,),
}
