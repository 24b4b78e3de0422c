"""The least that a case must compute and move."""

from typing import NamedTuple

from tilegate.tools.bench.attention import CausalAttention, DecodingAttention
from tilegate.tools.bench.cases import Case
from tilegate.tools.bench.dense import Projections
from tilegate.tools.bench.linear_attention import GatedDeltaRule, GatedDeltaStep
from tilegate.tools.bench.moe import Moe
from tilegate.tools.bench.sparse_mla import Decode, IndexerScores, SparseMla, TopK

BYTES_PER_MS, FLOPS_PER_MS = 3.0e9, 989e9
"""What an H100's memory delivers, and the peak of its tensor cores in bf16."""
_WEIGHT_BYTES = {None: 2, "fp8_block": 1, "mxfp4": 17 / 32}
_FP8_ROW_BYTES, _LATENT = 656, 512


class Demand(NamedTuple):
    flops: float
    """Those in FP8 count half, as they run twice as fast."""
    bytes: float


def demand_of(case: Case) -> Demand:
    match case:
        case Moe(tokens, experts, top_k, hidden, intermediate, format, activation_format):
            weights, evenly_hit = 3 * hidden * intermediate, experts * (1 - (1 - top_k / experts) ** tokens)
            flops = (1 if activation_format else 2) * tokens * top_k * weights
            return Demand(flops, evenly_hit * weights * _WEIGHT_BYTES[format] + 4 * tokens * hidden)
        case Projections(rows, columns, depth, layers):
            return Demand(
                2 * layers * rows * columns * depth, 2 * layers * (columns * depth + rows * (columns + depth))
            )
        case DecodingAttention(sequences, tokens, heads, kv_heads, width):
            return Demand(4 * sequences * tokens * heads * width, 4 * sequences * tokens * kv_heads * width)
        case CausalAttention(sequences, tokens, heads, kv_heads, width):
            return Demand(
                2 * sequences * tokens**2 * heads * width, 4 * sequences * tokens * (heads + kv_heads) * width
            )
        case GatedDeltaRule(lengths, key_heads, heads, width):
            vectors, states = (
                4 * sum(lengths) * (key_heads + heads) * width,
                4 * len(lengths) * heads * width**2,
            )
            return Demand(6 * sum(lengths) * heads * width**2, vectors + states)
        case GatedDeltaStep(batch, _, heads, width):
            return Demand(6 * batch * heads * width**2, 8 * batch * heads * width**2)
        case SparseMla(tokens, rows, heads, width, topk):
            moved = tokens * heads * (width + _LATENT) + min(rows, tokens * topk) * width
            return Demand(2 * tokens * heads * topk * (width + _LATENT), 2 * moved)
        case Decode(requests, _, heads, topk, width):
            return Demand(2 * requests * heads * topk * (width + _LATENT), requests * topk * _FP8_ROW_BYTES)
        case IndexerScores(tokens, keys, heads, width):
            return Demand(tokens * (keys - tokens / 2) * heads * width, keys * (width + 4 * tokens))
        case TopK(rows, columns):
            return Demand(rows * columns, 4 * rows * columns)
    raise TypeError(f"{type(case).__name__} has no limits")
