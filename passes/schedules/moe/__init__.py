"""The router, the sort by expert, and the grouped GEMM with its fused gather and activation."""

from tilegate.dialect import kernels
from tilegate.passes.schedules.moe import routing
from tilegate.passes.schedules.moe.hopper import HopperGemm
from tilegate.passes.schedules.moe.portable import PortableGemm
from tilegate.passes.schedules.schedule import Table

SCHEDULES: Table = {
    kernels.GroupedGemm: (HopperGemm, PortableGemm),
    kernels.Route: (routing.Route,),
    kernels.CountPairs: (routing.CountPairs,),
    kernels.SumCounts: (routing.SumCounts,),
    kernels.PlanTiles: (routing.PlanTiles,),
    kernels.PlacePairs: (routing.PlacePairs,),
    kernels.Combine: (routing.Combine,),
}
