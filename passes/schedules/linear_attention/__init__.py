"""Linear attention: chunked for prefill, and token by token for decoding."""

from tilegate.dialect.kernels.linear_attention import LinearAttentionKernel, SummarizeSegments
from tilegate.passes.schedules.linear_attention import preparation, segments, step
from tilegate.passes.schedules.linear_attention.hopper import HopperLinearAttention, HopperPreparedChunks
from tilegate.passes.schedules.linear_attention.hopper_kda import HopperKda
from tilegate.passes.schedules.linear_attention.portable import PortableLinearAttention
from tilegate.passes.schedules.schedule import register_schedules

register_schedules(SummarizeSegments, HopperLinearAttention, HopperPreparedChunks, PortableLinearAttention)
register_schedules(
    LinearAttentionKernel, HopperLinearAttention, HopperPreparedChunks, HopperKda, PortableLinearAttention
)
