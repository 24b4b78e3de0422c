"""The `kernel` dialect: one op for each launch, still on whole arrays."""

from tilegate.dialect.kernels.arrays import Elementwise
from tilegate.dialect.kernels.attention import Attention
from tilegate.dialect.kernels.kernel import KernelOp
from tilegate.dialect.kernels.linear_attention import (
    PLANNED_TOGETHER,
    SEGMENT_FIELDS,
    SHORTEST_CUT_SEQUENCE,
    ChainSegments,
    LinearAttention,
    LinearAttentionStep,
    PlanSegments,
    Recurrence,
    SummarizeSegments,
)
from tilegate.dialect.kernels.moe import (
    Combine,
    CountPairs,
    FinishSums,
    GroupedGemm,
    PairKernel,
    PartialSums,
    PlacePairs,
    PlanTiles,
    Route,
    SortPairs,
    SumCounts,
)
from tilegate.dialect.kernels.quantization import Decode, Encode, FindScales, decoded_depth
from tilegate.dialect.kernels.sparse_mla import (
    CollectPositions,
    FindThresholds,
    LightningScores,
    MergePieces,
    PlanPieces,
    ScoreAndSelect,
    SparseMla,
    SparseMlaPieces,
    WriteCache,
)
