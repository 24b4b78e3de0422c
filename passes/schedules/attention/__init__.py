"""Softmax attention. `portable` and `hopper` are programs on the tiles of `dense`, `prefill` and `decode`."""

from tilegate.dialect.kernels.attention import AttentionKernel, CombineAttention, SplitKvAttention
from tilegate.dialect.kernels.paged_attention import AppendKv, CombinePaged, PagedDecode, PagedPrefill
from tilegate.passes.schedules.attention.append import PortableAppend
from tilegate.passes.schedules.attention.combine import CombineByHead, CombineByToken
from tilegate.passes.schedules.attention.decode import PortableDecode
from tilegate.passes.schedules.attention.dense import HopperDense, HopperSplit, PortableDense, PortableSplit
from tilegate.passes.schedules.attention.prefill import HopperPrefill, PortablePrefill
from tilegate.passes.schedules.schedule import register_schedules

register_schedules(AttentionKernel, HopperDense, PortableDense)
register_schedules(SplitKvAttention, HopperSplit, PortableSplit)
register_schedules(CombineAttention, CombineByHead, CombineByToken)
register_schedules(AppendKv, PortableAppend)
register_schedules(PagedPrefill, HopperPrefill, PortablePrefill)
register_schedules(PagedDecode, PortableDecode)
register_schedules(CombinePaged, CombineByHead, CombineByToken)
