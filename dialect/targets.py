"""The table of hardware. No other file knows a lane count, a memory size or a fragment layout."""

from dataclasses import dataclass, replace
from typing import Literal

from numpy._core._multiarray_umath import __cpu_features__

from tilegate.dialect.ir.dtypes import DType, bf16, e4m3, e5m2, f16, f32
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.tile.layout import COLUMNS, ROWS, Layout

KIB = 1024
WGMMA = "wgmma"
"""Hopper's asynchronous MMA. Its warps hold their rows as if each issued `mma.m16n8k16`."""


@dataclass(frozen=True)
class MmaInstruction:
    """An m x k by k x n MMA of one warp, and how its lanes hold the three matrices."""

    name: str
    dtypes: tuple[DType, ...]
    m: int
    n: int
    k: int
    lhs: Layout
    rhs: Layout
    accumulator: Layout
    result_scale: float = 1.0
    """By how much its results are too small, because it reads its operands in another encoding."""

    def lhs_layout(self, accumulator: Layout) -> Layout:
        """Warps that share rows of the result hold the same rows of the left operand."""
        return self.lhs.then(*self._warps(accumulator).collapsed(COLUMNS).digits)

    def rhs_layout(self, accumulator: Layout, block_k: int = 0) -> Layout:
        """In a batched MMA, whose blocks are each `block_k` deep, a warp holds only its own block."""
        warps = self._warps(accumulator)
        if not block_k:
            return self.rhs.then(*warps.collapsed(ROWS).digits)
        own = [d._replace(stride=d.stride // self.m * block_k) if d.axis == ROWS else d for d in warps.digits]
        return self.rhs.then(*own)

    def _warps(self, accumulator: Layout) -> Layout:
        return accumulator.split(self.accumulator.threads)[1]


@dataclass(frozen=True)
class Chip:
    """The GPU that the cost model takes a target for. Hopper's figures are fitted, and others round."""

    name: str
    cores: int
    flops: float
    """In dense 16-bit MMAs."""
    memory_bandwidth: float
    l2_bandwidth: float
    core_bandwidth: float = 100e9
    """Between one SM and L2."""
    load_seconds: float = 1e-6
    """From asking device memory for a tile until it is there."""
    launch_seconds: float = 2e-6
    pipeline_seconds: float = 1e-6
    cluster_seconds: float = 0.75e-6
    """What the blocks of a cluster lose by starting and ending together."""


@dataclass(frozen=True)
class Target:
    name: str
    backend: Literal["vector", "nvvm", "rocdl"]
    """The name of the stage that holds this target's per-thread code."""
    driver: str
    """The IREE driver that runs it."""
    lanes: int
    smem_bytes: int
    """Fast memory for one block; on a CPU, the scratch that should stay in a core's cache."""
    vector_bytes: int = 16
    cache_line_bytes: int = 128
    mma_instructions: tuple[MmaInstruction, ...] = ()
    warpgroup_warps: int = 0
    """Warps that issue one wgmma together; 0 where there is no wgmma."""
    has_cp_async: bool = False
    has_tma: bool = False
    tma_max_rank: int = 0
    tma_max_box_rows: int = 0
    tma_gather_rows: int = 0
    """Rows that one TMA gather loads; 0 where TMA cannot gather."""
    has_ldmatrix: bool = False
    has_stmatrix: bool = False
    has_fp8: bool = False
    has_bf16_dot: bool = False
    """AVX-512's, which does two products of bf16 in each lane of f32; and the byte lookups that feed it."""
    has_fast_bf16_dot: bool = False
    """Whether it runs as often as an FMA. On Intel's CPUs it only saves widening the operands."""
    has_dependent_launch: bool = False
    """Programmatic dependent launch: a kernel can start its prologue while the one before it finishes."""
    tmem_columns: int = 0
    tmem_min_columns: int = 0
    """The smallest allocation."""
    block_registers: int = 64 * KIB
    thread_registers: int = 255
    min_registers: int = 24
    """The least that `setmaxnreg` can leave a thread, in multiples of `register_step`."""
    register_step: int = 8
    chip: Chip | None = None

    @property
    def is_gpu(self) -> bool:
        return self.backend != "vector"

    def registers_each(self, threads: int) -> int:
        """Where so many share an SM."""
        share = min(self.block_registers // threads, self.thread_registers)
        return share - share % self.register_step

    def operand_dtype(self, dtype: DType) -> DType:
        """The type in which matrices of `dtype` are multiplied. A CPU widens them once."""
        return dtype if self.is_gpu else f32

    def has_warp_mma(self, dtype: DType, k: int = 0) -> bool:
        return any(i.name != WGMMA and dtype in i.dtypes and k % i.k == 0 for i in self.mma_instructions)

    def mma_instruction(self, dtype: DType, k: int = 0) -> MmaInstruction:
        """The deepest one that divides `k`, or else the shallowest."""
        if candidates := [
            instruction for instruction in self.mma_instructions if dtype in instruction.dtypes
        ]:
            return max(candidates, key=lambda i: -i.k if k % i.k else i.k)
        raise CompileError(f"{self.name} cannot multiply matrices of {dtype}", help="use bf16, f16 or f32")


def _instruction(name: str, dtypes: tuple[DType, ...], m: int, n: int, k: int, lanes: str) -> MmaInstruction:
    # Every instruction is issued so that its accumulator is laid out like its left operand.
    layout = Layout.parse(lanes)
    return MmaInstruction(name, dtypes, m, n, k, layout, layout.transposed, layout)


def _fp8_instruction(name: str, n: int, lhs: str, accumulator: str) -> MmaInstruction:
    layout = Layout.parse(lhs)
    return MmaInstruction(name, (e4m3, e5m2), 16, n, 32, layout, layout.transposed, Layout.parse(accumulator))


_HAS_BF16_DOT = all(map(__cpu_features__.get, ("AVX512BF16", "AVX512VBMI")))

CPU = Target(
    "cpu",
    "vector",
    "local-task",
    lanes=1,
    smem_bytes=512 * KIB,
    cache_line_bytes=64,
    vector_bytes=64 if __cpu_features__.get("AVX512F") else 32 if __cpu_features__.get("AVX2") else 16,
    has_bf16_dot=_HAS_BF16_DOT,
    has_fast_bf16_dot=_HAS_BF16_DOT and not __cpu_features__.get("AVX512FP16"),  # which all of Intel's have
)

SM_80 = Target(
    "sm_80",
    "nvvm",
    "cuda",
    lanes=32,
    smem_bytes=99 * KIB,  # the least of the chips that run sm_80 code
    mma_instructions=(
        _instruction("mma.m16n8k16", (bf16, f16), 16, 8, 16, "4c2 8r1"),
        _instruction("mma.m16n8k8", (f32,), 16, 8, 8, "4c2 8r1"),
    ),
    has_cp_async=True,
    has_ldmatrix=True,
    chip=Chip("an A100", 108, 250e12, 1.8e12, 4e12, core_bandwidth=60e9),
)

SM_90A = replace(
    SM_80,
    name="sm_90a",
    smem_bytes=227 * KIB,
    warpgroup_warps=4,
    has_tma=True,
    tma_max_rank=5,
    tma_max_box_rows=256,
    has_stmatrix=True,
    has_fp8=True,
    has_dependent_launch=True,
    chip=Chip("an H100", 132, 950e12, 3.1e12, 20e12, core_bandwidth=185e9, launch_seconds=0.6e-6),
    mma_instructions=(
        *SM_80.mma_instructions,
        _fp8_instruction(WGMMA, 8, lhs="4c4 8r1", accumulator="4c2 8r1"),
    ),
)

SM_100A = replace(
    SM_90A,
    name="sm_100a",
    warpgroup_warps=0,
    mma_instructions=SM_80.mma_instructions,
    tma_gather_rows=4,
    tmem_columns=512,
    tmem_min_columns=32,
    chip=Chip("a B200", 148, 1700e12, 7e12, 12e12),
)

GFX90A = Target(
    "gfx90a",
    "rocdl",
    "hip",
    lanes=64,
    smem_bytes=64 * KIB,
    mma_instructions=(
        _instruction("mfma.16x16x16", (bf16, f16), 16, 16, 16, "16r1 4c4"),
        _instruction("mfma.16x16x4", (f32,), 16, 16, 16, "16r1 4c4"),
    ),
    block_registers=128 * KIB,
    thread_registers=512,
    chip=Chip("one die of an MI250X", 110, 150e12, 1.4e12, 3e12, core_bandwidth=60e9),
)

_FP8_MFMA = _fp8_instruction("mfma.16x16x32", 16, lhs="16r1 4c8", accumulator="16r1 4c4")

GFX942 = replace(
    GFX90A,
    name="gfx942",
    # Its FP8 is "fnuz", in which the bits of a finite e4m3 mean half as much.
    mma_instructions=(*GFX90A.mma_instructions, replace(_FP8_MFMA, dtypes=(e4m3,), result_scale=4.0)),
    chip=Chip("an MI300X", 304, 1000e12, 4.5e12, 12e12),
)

GFX950 = replace(
    GFX90A,
    name="gfx950",
    smem_bytes=160 * KIB,
    chip=Chip("an MI355X", 256, 1900e12, 7e12, 16e12),
    mma_instructions=(
        *GFX90A.mma_instructions,
        _FP8_MFMA,
        _instruction("mfma.16x16x32", (bf16, f16), 16, 16, 32, "16r1 4c4"),
    ),
)

TARGETS = {target.name: target for target in (CPU, SM_80, SM_90A, SM_100A, GFX90A, GFX942, GFX950)}
_HYGON_PARTS = ("gfx936", "gfx938")


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name.lower() not in TARGETS:
        note = (
            "it is a Hygon part, for which LLVM has no back end"
            if str(name).lower() in _HYGON_PARTS
            else None
        )
        raise CompileError(
            f"target: {name!r} is not a target", note=note, help=f"use one of {', '.join(TARGETS)}"
        )
    return TARGETS[name.lower()]
