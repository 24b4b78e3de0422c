"""The mixture-of-experts layer: its cases, other libraries' GPU kernels, and Transformers' CPU code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilegate as tg
from tilegate.reference.formats import round_activations
from tilegate.runtime.quantized import spread as spread_arrays
from tilegate.tools.bench.cases import Arguments, Call, Case, Expected, Peer, Peers, spread
from tilegate.tools.bench.limits import Demand


@dataclass(frozen=True)
class Moe(Case):
    operator = "moe"
    narrow_limit = 5e-3
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    format: str | None = None
    activation_format: str | None = None
    skew: float = 0.0
    """The spread of a bias on each expert's logits. At 1, a tenth of 128 experts get about half the pairs."""

    def _draw(self) -> Arguments:
        experts, hidden, intermediate = self.experts, self.hidden, self.intermediate
        logits = torch.randn(self.tokens, experts)
        logits, ids = (logits + self.skew * torch.randn(experts) if self.skew else logits).topk(self.top_k)
        arguments: Arguments = {
            "x": self._tokens(),
            "w_gate_up": self._weights(experts, 2 * intermediate, hidden),
            "w_down": self._weights(experts, hidden, intermediate),
            "ids": ids.int(),
            "weights": logits.softmax(-1),
        }
        return arguments | ({"activation_format": self.activation_format} if self.activation_format else {})

    def _tokens(self) -> Tensor:
        """If they will be quantised, on FP8's grid: contenders would round ties in different ways."""
        x = self._normal(self.tokens, self.hidden)
        if not self.activation_format:
            return x
        return torch.as_tensor(tg.quantize(x, "fp8_group", group_size=128).dequantize()).to(x)

    def _weights(self, *shape: int) -> Tensor | tg.Quantized:
        weights = self._normal(*shape, scale=shape[-1] ** -0.5)
        return tg.quantize(weights, self.format) if self.format else weights

    @property
    def peer_group(self) -> str:
        return f"moe {self.activation_format or 'mixed-input'}" if self.format else "moe"

    @property
    def limit(self) -> float:
        """Quantised activations that lie near a tie may round either way. Quantising itself costs 4e-2."""
        return 2e-2 if self.activation_format else super().limit

    def expected(self, arguments: Arguments) -> list[Expected]:
        """On the case's device, as the host would take seconds to widen the chosen experts."""
        tokens = sorted(set(spread(self.tokens)))
        x, ids, weights = (arguments[name][tokens] for name in ("x", "ids", "weights"))

        def project(rows: Tensor, w: Any) -> Tensor:
            rounded = torch.as_tensor(round_activations(rows.flatten(0, 1), self.activation_format))
            pairs = zip(rounded.to(x.device).view(rows.shape), ids, strict=True)
            return torch.stack([_matrices(w, chosen).double() @ own[..., None] for own, chosen in pairs])[
                ..., 0
            ]

        gate, linear = project(x[:, None], arguments["w_gate_up"]).chunk(2, -1)
        rows = project(gate * gate.sigmoid() * linear, arguments["w_down"])
        return [Expected(tokens, (rows * weights[..., None]).sum(1).cpu().numpy())]

    def demand(self, arguments: Arguments) -> Demand:
        stored = spread_arrays({name: arguments[name] for name in ("w_gate_up", "w_down")}).values()
        read = len(arguments["ids"].unique()) / self.experts * sum(w.nbytes for w in stored)
        flops = 6 * self.tokens * self.top_k * self.hidden * self.intermediate
        return Demand(flops, read + 2 * arguments["x"].nbytes, is_fp8=bool(self.activation_format))


def _matrices(w: Tensor | tg.Quantized, experts: Tensor) -> Tensor:
    if isinstance(w, Tensor):
        return w[experts]
    return torch.as_tensor(tg.Quantized(w.format, w.values[experts], w.scales[experts]).dequantize())


@dataclass(frozen=True)
class Routing:
    """(token, choice) pairs sorted by expert into slots, with each expert padded to whole tiles.

    These tables are not timed, which favours the peers: tilegate's time includes its own.
    """

    slot_of_pair: Tensor
    pair_of_slot: Tensor
    """The number of pairs marks padding."""
    expert_of_slot: Tensor
    """-1 marks padding."""
    group_ends: Tensor

    @staticmethod
    def of(ids: Tensor, experts: int, tile: int) -> Routing:
        sorted_ids, order = ids.flatten().sort(stable=True)
        counts = sorted_ids.bincount(minlength=experts)
        padding = -counts % tile
        ends = (counts + padding).cumsum(0)
        slots = torch.arange(len(order), device=ids.device) + (padding.cumsum(0) - padding)[sorted_ids]
        pair_of_slot = order.new_full((int(ends[-1]),), len(order)).index_put((slots,), order)
        expert_of_slot = ids.new_full(pair_of_slot.shape, -1).index_put((slots,), sorted_ids)
        return Routing(slots[order.argsort()].int(), pair_of_slot.int(), expert_of_slot.int(), ends.int())


def _sorted_moe(
    gemm: Callable[[Tensor, Tensor, Routing], Tensor],
    tile: int,
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Call:
    """The layer around a grouped GEMM that wants its rows sorted by expert."""
    from tilegate.tools.bench.moe_kernels import combine, swiglu

    routing = Routing.of(ids, len(w_down), tile)
    token_of_slot = (routing.pair_of_slot.long() // ids.shape[1]).clamp(max=len(x) - 1)

    def call() -> Tensor:
        hidden = swiglu(gemm(x.index_select(0, token_of_slot), w_gate_up, routing))
        return combine(gemm(hidden, w_down, routing), routing.slot_of_pair, weights)

    return call


def grouped_mm(**arguments: Tensor) -> Call:
    return _sorted_moe(
        lambda rows, w, routing: torch._grouped_mm(rows, w.mT, routing.group_ends), 1, **arguments
    )


def deep_gemm_fp8(
    x: Tensor,
    w_gate_up: tg.Quantized,
    w_down: tg.Quantized,
    ids: Tensor,
    weights: Tensor,
    activation_format: str,
) -> Call:
    from deep_gemm import m_grouped_fp8_gemm_nt_contiguous

    from tilegate.tools.bench.moe_kernels import combine, quantize

    routing = Routing.of(ids, w_down.shape[0], 128)
    token_of_slot = (routing.pair_of_slot // ids.shape[1]).clamp(max=len(x) - 1)

    def gemm(rows: tuple[Tensor, Tensor], w: tg.Quantized) -> Tensor:
        out = x.new_empty(len(token_of_slot), w.shape[1])
        m_grouped_fp8_gemm_nt_contiguous(rows, (w.values, w.scales), out, routing.expert_of_slot)
        return out

    def call() -> Tensor:
        hidden = quantize(gemm(quantize(x, token_of_slot), w_gate_up))
        return combine(gemm(hidden, w_down), routing.slot_of_pair, weights)

    return call


def deep_gemm(**arguments: Tensor) -> Call:
    from deep_gemm import m_grouped_bf16_gemm_nt_contiguous

    def gemm(rows: Tensor, w: Tensor, routing: Routing) -> Tensor:
        out = rows.new_empty(len(rows), w.shape[1])
        m_grouped_bf16_gemm_nt_contiguous(rows, w, out, routing.expert_of_slot)
        return out

    return _sorted_moe(gemm, 128, **arguments)


def vllm_triton(
    tuned: bool,
    x: Tensor,
    w_gate_up: Any,
    w_down: Any,
    ids: Tensor,
    weights: Tensor,
    activation_format: str | None = None,
) -> Call:
    """With `tuned`, it takes the tiling that vLLM ships for this layer and GPU, if there is one."""
    from triton.language import bfloat16
    from vllm.model_executor.layers.fused_moe import fused_moe

    from tilegate.tools.bench.moe_kernels import combine, quantize, swiglu

    (tokens, top_k), (experts, hidden, intermediate) = ids.shape, w_down.shape
    kind, block = ("fp8_w8a8", [128, 128]) if activation_format else (None, None)
    tiling = fused_moe.get_default_config(tokens, experts, intermediate, hidden, top_k, kind, block)
    if tiling["BLOCK_SIZE_M"] == 128:  # faster on Hopper than vLLM's untuned default
        tiling |= {"BLOCK_SIZE_N": 256, "GROUP_SIZE_M": 16, "num_stages": 4}
    if tuned and (shipped := fused_moe.get_moe_configs(experts, intermediate, kind, *(block or ()))):
        tiling = shipped[min(shipped, key=lambda count: abs(count - tokens))]
    routing = Routing.of(ids, experts, tiling["BLOCK_SIZE_M"])
    expert_of_tile = routing.expert_of_slot[:: tiling["BLOCK_SIZE_M"]].contiguous()
    tables = (routing.pair_of_slot, expert_of_tile, routing.group_ends[-1:].clone())
    pairs = torch.arange(ids.numel(), dtype=torch.int32, device=x.device)

    def gemm(rows: tuple[Tensor, Tensor | None], w: Any, pairs_per_row: int) -> Tensor:
        out = x.new_empty(tokens, top_k, w.shape[1])
        values, scales = (w.values, w.scales) if block else (w, None)
        arrays = (rows[0], values, out, rows[1], scales, None, *tables)
        formats = (bool(block), *[False] * 4, block)
        fused_moe.invoke_fused_moe_triton_kernel(*arrays, False, pairs_per_row, tiling, bfloat16, *formats)
        return out.flatten(0, 1)

    def call() -> Tensor:
        gate_up = gemm(quantize(x, pairs[:tokens]) if block else (x, None), w_gate_up, top_k)
        rows = gemm(quantize(gate_up) if block else (swiglu(gate_up), None), w_down, 1)
        return combine(rows, pairs, weights)

    return call


def sonic_moe(x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Call:
    """Its two GEMMs, which are QuACK's, in the tiling that is most often the fastest."""
    from quack.gemm_config import GemmConfig
    from quack.gemm_interface import gemm_gated, gemm_tuned

    from tilegate.tools.bench.moe_kernels import combine

    routing = Routing.of(ids, len(w_down), 1)
    tokens = routing.pair_of_slot // ids.shape[1]
    tiling = GemmConfig(128, 256, pingpong=False, cluster_m=1, is_dynamic_persistent=False)
    groups = {"cu_seqlens_m": torch.nn.functional.pad(routing.group_ends, (1, 0))}
    interleaved = torch.stack(w_gate_up.chunk(2, 1), 2).flatten(1, 2).mT

    def call() -> Tensor:
        _, hidden = gemm_gated(
            x, interleaved, activation="swiglu", A_idx=tokens, store_preact=False, config=tiling, **groups
        )
        rows = x.new_empty(len(tokens), x.shape[1])
        gemm_tuned.fn(hidden, w_down.mT, rows, config=tiling, **groups)
        return combine(rows, routing.slot_of_pair, weights)

    return call


def flashinfer(x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Call:
    """Its CuTe kernels, which are vLLM's default. The second adds each token's rows with atomics."""
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as up
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_grouped_gemm_finalize_fusion as down

    rows, columns = (64, 128) if ids.numel() <= 64 * len(w_down) else (128, 256)
    tiling = {"topk": ids.shape[1], "tile_shape_mn": (rows, columns)}
    routing = Routing.of(ids, len(w_down), rows)
    experts, slots = routing.expert_of_slot.view(-1, rows), len(routing.pair_of_slot)
    ends = torch.arange(0, slots, rows, device=x.device) + (experts >= 0).sum(1)
    tables = experts[:, 0].contiguous(), ends.int(), routing.pair_of_slot, ids.new_tensor([len(experts)])
    interleaved = up.interleave_up_gate_sm90(w_gate_up)

    def call() -> Tensor:
        y = torch.zeros_like(x)
        hidden = up.sm90_contiguous_gather_grouped_gemm_act_fusion(
            x, interleaved, *tables, permuted_m=slots, swizzle_size=8 if rows > 64 else 1, **tiling
        )
        down.sm90_contiguous_grouped_gemm_finalize_fusion(hidden, w_down, *tables, weights, y, **tiling)
        return y

    return call


def ours_in_bf16(w_gate_up: tg.Quantized, w_down: tg.Quantized, x: Tensor, **routing: Any) -> Call:
    wide = [x.new_empty(w.shape) for w in (w_gate_up, w_down)]
    for some in torch.arange(len(wide[0]), device=x.device).split(4):  # all at once would not fit in f32
        for matrices, w in zip(wide, (w_gate_up, w_down), strict=True):
            matrices[some] = _matrices(w, some).to(x)
    return partial(tg.moe, x, *wide, **routing)


def experts(
    implementation: str, x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor
) -> Call:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    count, hidden, intermediate = w_down.shape
    config = Qwen3MoeConfig(num_experts=count, hidden_size=hidden, moe_intermediate_size=intermediate)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.load_state_dict({"gate_up_proj": w_gate_up, "down_proj": w_down}, assign=True)
    return partial(module, x, ids.long(), weights.to(x.dtype))


GPU_CASES: dict[str, Moe] = {
    "G1": Moe(tokens=8192, experts=128, top_k=8, hidden=2048, intermediate=768),
    "G2": Moe(tokens=4096, experts=8, top_k=2, hidden=4096, intermediate=14336),
    "G3": Moe(tokens=4096, experts=32, top_k=8, hidden=7168, intermediate=2048),
    "G4": Moe(tokens=32, experts=128, top_k=8, hidden=2048, intermediate=768),
}
GPU_CASES |= {
    "G1-skewed": replace(GPU_CASES["G1"], skew=1.0),
    "G3-fp8": replace(GPU_CASES["G3"], format="fp8_block", activation_format="fp8_block"),
    "G4-mxfp4": replace(GPU_CASES["G4"], format="mxfp4"),
    "G1-fp8": replace(GPU_CASES["G1"], format="fp8_block"),
    "G1-mxfp4": replace(GPU_CASES["G1"], format="mxfp4"),
    "G4-fp8": replace(GPU_CASES["G4"], format="fp8_block"),
}
_VLLM: dict[str, Peer] = {
    "vLLM Triton": partial(vllm_triton, False),
    "vLLM Triton, tuned": partial(vllm_triton, True),
}
GPU_PEERS: Peers = {
    "moe": {
        **_VLLM,
        "FlashInfer": flashinfer,
        "SonicMoE": sonic_moe,
        "DeepGEMM": deep_gemm,
        "torch._grouped_mm": grouped_mm,
    },
    "moe fp8_block": {**_VLLM, "DeepGEMM": deep_gemm_fp8},
    "moe mixed-input": {"tilegate in bf16": ours_in_bf16},
}
CPU_SHAPES: dict[str, Case] = {
    "G1": Moe(tokens=512, experts=128, top_k=8, hidden=2048, intermediate=768),
    "G5": Moe(tokens=1024, experts=32, top_k=8, hidden=1024, intermediate=512),
}
CPU_PEERS: Peers = {
    "moe": {f"Transformers {name}": partial(experts, name) for name in ("grouped_mm", "eager")},
}
