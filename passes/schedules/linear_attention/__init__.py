"""Linear attention: chunked for prefill, and token by token for decoding."""

from tilegate.dialect import kernels
from tilegate.passes.schedules.linear_attention.hopper import HopperLinearAttention
from tilegate.passes.schedules.linear_attention.portable import PortableLinearAttention
from tilegate.passes.schedules.linear_attention.segments import ChainSegments, PlanSegments
from tilegate.passes.schedules.linear_attention.step import Step
from tilegate.passes.schedules.schedule import Table

SCHEDULES: Table = {
    kernels.PlanSegments: (PlanSegments,),
    kernels.SummarizeSegments: (HopperLinearAttention, PortableLinearAttention),
    kernels.ChainSegments: (ChainSegments,),
    kernels.LinearAttention: (HopperLinearAttention, PortableLinearAttention),
    kernels.LinearAttentionStep: (Step,),
}
