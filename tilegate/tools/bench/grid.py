"""The shapes that servers run: real models' layers, whole and split over GPUs, at uneven token counts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilegate.tools.bench.attention import CausalAttention, DecodingAttention
from tilegate.tools.bench.cases import Case
from tilegate.tools.bench.dense import Projections
from tilegate.tools.bench.linear_attention import BoundedKda, GatedDeltaRule, GatedDeltaStep
from tilegate.tools.bench.moe import Moe
from tilegate.tools.bench.sparse_mla import Decode, IndexerScores, SparseMla, TopK

TOKENS = (1, 7, 32, 200, 1500, 16384)
PROMPTS, BATCHES = (200, 1500, 16384), (1, 7, 32, 200)


@dataclass(frozen=True)
class Layer:
    """One GPU's share of a model's layer, under tensor parallelism `ways` wide."""

    group: str
    model: str
    ways: int
    case_at: Callable[[int], Case]
    tokens: Sequence[int] = TOKENS

    @property
    def name(self) -> str:
        return f"{self.group}:{self.model}/{self.ways}"

    @property
    def cases(self) -> dict[str, Case]:
        return {f"{self.name}@{tokens}": self.case_at(tokens) for tokens in self.tokens}


def _experts(group: str, model: str, ways: int, skew: float = 0.0, format: str | None = None) -> Layer:
    experts, top_k, hidden, intermediate = {
        "Qwen3-30B": (128, 8, 2048, 768),
        "Qwen3-Next": (512, 10, 2048, 512),
        "DeepSeek-V3": (256, 8, 7168, 2048),
        "Mixtral": (8, 2, 4096, 14336),
        "GLM-4.5-Air": (128, 8, 4096, 1408),
        "gpt-oss-20b": (32, 4, 2880, 2880),
        "gpt-oss-120b": (128, 4, 2880, 2880),
    }[model]
    formats = (format, format if format == "fp8_block" else None)
    return Layer(
        group,
        model,
        ways,
        lambda tokens: Moe(tokens, experts, top_k, hidden, intermediate // ways, *formats, skew),
    )


def _uneven(tokens: int) -> tuple[int, ...]:
    """A few prompts that share a step."""
    cuts = np.random.default_rng(tokens).choice(tokens, tokens.bit_length() // 4, replace=False)
    return tuple(np.diff([0, *sorted(cuts), tokens]).tolist())


def _moe() -> Iterator[Layer]:
    yield _experts("moe", "Qwen3-30B", 1)
    yield _experts("moe", "Qwen3-30B", 4, skew=1.0)
    yield _experts("moe", "Qwen3-Next", 1)
    yield _experts("moe", "DeepSeek-V3", 8, skew=0.5)
    yield _experts("moe", "Mixtral", 2)
    yield _experts("moe", "GLM-4.5-Air", 2, skew=1.0)
    yield _experts("moe-fp8", "Qwen3-30B", 1, skew=1.0, format="fp8_block")
    yield _experts("moe-fp8", "DeepSeek-V3", 8, format="fp8_block")
    yield _experts("mxfp4", "gpt-oss-20b", 1, format="mxfp4")
    yield _experts("mxfp4", "gpt-oss-120b", 2, skew=1.0, format="mxfp4")


def _dense() -> Iterator[Layer]:
    for model, ways, columns, depth in (
        ("Llama-8B-qkv", 1, 6144, 4096),
        ("Llama-8B-down", 4, 4096, 14336 // 4),
        ("Llama-70B-gate-up", 8, 57344 // 8, 8192),
        ("Qwen3-30B-out", 2, 2048, 4096 // 2),
    ):
        yield Layer("dense", model, ways, partial(Projections, columns=columns, depth=depth))


def _attention() -> Iterator[Layer]:
    for model, ways, heads, kv_heads, width in (
        ("Llama-8B", 1, 32, 8, 128),
        ("Llama-70B", 8, 64, 8, 128),
        ("Qwen3-Next", 2, 16, 2, 256),
    ):
        shape = {"heads": heads // ways, "kv_heads": kv_heads // ways, "width": width}
        yield Layer("attention", model, ways, partial(CausalAttention, 1, **shape), PROMPTS)  # type: ignore[arg-type]
        yield Layer("decoding", model, ways, partial(DecodingAttention, tokens=9000, **shape), BATCHES[:3])  # type: ignore[arg-type]


def _recurrences(ways: int) -> Iterator[Layer]:
    keys, values = 16 // ways, 32 // ways
    yield Layer("delta", "Qwen3-Next", ways, lambda n: GatedDeltaRule(_uneven(n), keys, values), PROMPTS)
    yield Layer(
        "delta-step", "Qwen3-Next", ways, lambda n: GatedDeltaStep(n, keys, values, has_slots=True), BATCHES
    )
    yield Layer("kda", "Kimi-Linear", ways, lambda n: BoundedKda(_uneven(n), values, values), PROMPTS)


def _sparse(ways: int) -> Iterator[Layer]:
    model, heads = "DeepSeek-V3.2", 128 // ways
    yield Layer("mla", model, ways, lambda n: SparseMla(n, 32768, heads, 576, 2048), PROMPTS)
    yield Layer("mla-decode", model, ways, lambda n: Decode(n, 8192, heads, 2048), BATCHES)


LAYERS = [
    *_moe(),
    *_dense(),
    *_attention(),
    *_recurrences(1),
    *_recurrences(4),
    *_sparse(1),
    *_sparse(2),
    Layer("indexer", "DeepSeek-V3.2", 1, lambda n: IndexerScores(n, 32768), PROMPTS),
    Layer("top-k", "DeepSeek-V3.2", 1, lambda n: TopK(n, 131072, 2048), TOKENS[:5]),
]
