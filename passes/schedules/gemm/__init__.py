"""The grouped GEMM, with its fused gather and epilogue. Dense and batched GEMMs are special cases of it."""

from tilegate.dialect.kernels.gemm import (
    CombiningGemv,
    Gemv,
    GroupedGemm,
    RoutingGemv,
    SplitKGemm,
    SplitKReduce,
)
from tilegate.passes.schedules.gemm.blackwell import BlackwellGemm
from tilegate.passes.schedules.gemm.combining_gemv import HopperCombiningGemv, PortableCombiningGemv
from tilegate.passes.schedules.gemm.cpu_gemv import CpuCombiningGemv, CpuGemv
from tilegate.passes.schedules.gemm.gemv import PortableGemv, PortableRoutingGemv
from tilegate.passes.schedules.gemm.hopper import HopperGemm
from tilegate.passes.schedules.gemm.hopper_fp8 import HopperFp8Gemm
from tilegate.passes.schedules.gemm.hopper_mixed import HopperMixedGemm
from tilegate.passes.schedules.gemm.hopper_swapped import HopperSwappedGemm
from tilegate.passes.schedules.gemm.hopper_swapped_fp8 import HopperSwappedFp8Gemm
from tilegate.passes.schedules.gemm.hopper_swapped_mixed import HopperSwappedMixedGemm
from tilegate.passes.schedules.gemm.hopper_tall import HopperTallGemm
from tilegate.passes.schedules.gemm.portable import PortableGemm
from tilegate.passes.schedules.gemm.portable_fp8 import PortableFp8Gemm
from tilegate.passes.schedules.gemm.split_k import HopperSplitK, PortableReduce, SwappedSplitK
from tilegate.passes.schedules.gemm.swapped import SwappedGemm
from tilegate.passes.schedules.schedule import register_schedules

register_schedules(
    GroupedGemm,
    BlackwellGemm,
    HopperGemm,
    HopperSwappedFp8Gemm,
    HopperFp8Gemm,
    HopperMixedGemm,
    HopperSwappedMixedGemm,
    PortableFp8Gemm,
    HopperSwappedGemm,
    SwappedGemm,
    HopperTallGemm,
    PortableGemm,
)
register_schedules(SplitKGemm, HopperSplitK, SwappedSplitK)
register_schedules(SplitKReduce, PortableReduce)
register_schedules(Gemv, CpuGemv, PortableGemv)
register_schedules(RoutingGemv, PortableRoutingGemv)
register_schedules(CombiningGemv, CpuCombiningGemv, HopperCombiningGemv, PortableCombiningGemv)
