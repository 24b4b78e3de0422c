"""The `tg` dialect: operators on whole arrays, as the user wrote them.

Each op's `infer` is its verifier, and also the source of the front door's argument errors.
"""

from tilegate.dialect.graph.arrays import Call, Elementwise, Reshape
from tilegate.dialect.graph.attention import Attention
from tilegate.dialect.graph.linear_attention import (
    CHECKPOINT_UNIT,
    RECURRENCE_DEFAULTS,
    STATE_AXES,
    LinearAttention,
    LinearAttentionStep,
)
from tilegate.dialect.graph.moe import GATE_CONSTANTS, GatedGemm, Moe, Route, has_gate, product_dtype
from tilegate.dialect.graph.products import BatchedMatmul, Linear
from tilegate.dialect.graph.quantization import Dequantize, Quantize, encoded
from tilegate.dialect.graph.sparse_mla import (
    LightningIndexer,
    LightningScores,
    SparseMla,
    SparseMlaDecode,
    TopKIndices,
    WriteMlaCache,
)
