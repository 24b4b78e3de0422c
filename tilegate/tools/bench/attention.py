"""Dense attention: its cases, and torch's kernels."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilegate import reference
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peers, spread
from tilegate.tools.bench.limits import Demand


@dataclass(frozen=True)
class CausalAttention(Case):
    operator = "attention"
    narrow_limit = 5e-3
    sequences: int
    tokens: int
    heads: int
    kv_heads: int
    width: int

    def _draw(self) -> Arguments:
        heads = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        arrays = {name: self._normal(self.sequences, self.tokens, heads[name], self.width) for name in heads}
        return {**arrays, "causal": True}

    def expected(self, arguments: Arguments) -> list[Expected]:
        q, k, v = (arguments[name][-1:] for name in "qkv")
        tokens = spread(self.tokens)
        rows = [reference.attention(q[:, t : t + 1], k[:, : t + 1], v[:, : t + 1])[0] for t in tokens]
        return [Expected((-1, tokens), np.concatenate(rows))]

    def demand(self, arguments: Arguments) -> Demand:
        flops = 2 * self.sequences * self.tokens**2 * self.heads * self.width
        return Demand(flops, sum(arguments[name].nbytes for name in "qkvq"))


@dataclass(frozen=True)
class DecodingAttention(CausalAttention):
    """One query for each sequence, which sees all its `tokens`."""

    def _draw(self) -> Arguments:
        k, v = (self._normal(self.sequences, self.tokens, self.kv_heads, self.width) for _ in "kv")
        return {"q": self._normal(self.sequences, 1, self.heads, self.width), "k": k, "v": v, "causal": False}

    def expected(self, arguments: Arguments) -> list[Expected]:
        return [Expected(-1, reference.attention(*(arguments[name][-1:] for name in "qkv"))[0])]

    def demand(self, arguments: Arguments) -> Demand:
        flops = 4 * self.sequences * self.tokens * self.heads * self.width
        return Demand(flops, arguments["k"].nbytes + arguments["v"].nbytes)


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    heads_first = [array.transpose(1, 2) for array in (q, k, v)]

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(
                1, 2
            )

    return call


GPU_CASES: dict[str, Case] = {
    "A1": CausalAttention(sequences=1, tokens=8192, heads=16, kv_heads=2, width=256),
    "A2": CausalAttention(sequences=1, tokens=8192, heads=32, kv_heads=8, width=128),
    "A3": CausalAttention(sequences=4, tokens=2048, heads=16, kv_heads=8, width=64),
    "A4": CausalAttention(sequences=1, tokens=4096, heads=32, kv_heads=4, width=512),
    "A5": DecodingAttention(sequences=1, tokens=32768, heads=16, kv_heads=2, width=256),
    "A6": DecodingAttention(sequences=1, tokens=32768, heads=32, kv_heads=8, width=128),
    "A6-short": DecodingAttention(sequences=1, tokens=2048, heads=32, kv_heads=8, width=128),
    "A6-batch": DecodingAttention(sequences=20, tokens=4096, heads=32, kv_heads=8, width=128),
    "A7": DecodingAttention(sequences=4, tokens=16384, heads=64, kv_heads=8, width=64),
    "A8": DecodingAttention(sequences=1, tokens=32768, heads=32, kv_heads=4, width=512),
}
GPU_PEERS: Peers = {
    "attention": {
        "SDPA, cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
        "SDPA, flash": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    },
}
