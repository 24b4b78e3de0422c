"""Other libraries' GPU kernels.

A peer takes the operator's arguments, does what need not be timed, and returns the call to time.
That call's results are laid out as tilegate's. A peer that is not installed raises ImportError.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]
Peer = Callable[..., Call]


def flash_mla(q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float) -> Call:
    if find_spec("flash_mla"):
        from flash_mla import flash_mla_sparse_fwd
    else:
        from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    return lambda: flash_mla_sparse_fwd(q, kv, indices, sm_scale)


def fla(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, cu_seqlens: Tensor, **_: Any
) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    lengths = cu_seqlens.diff().tolist()
    batch, bounds = (len(lengths), None) if len(set(lengths)) == 1 else (1, cu_seqlens.long())
    batched = [tensor.unflatten(0, (batch, -1)) for tensor in (q, k, v, log_gate, beta)]

    def call() -> tuple[Tensor, Tensor]:
        o, state = chunk_gated_delta_rule(*batched, output_final_state=True, cu_seqlens=bounds)
        return o.flatten(0, 1), state

    return call


def flashinfer(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, cu_seqlens: Tensor, **_: Any
) -> Call:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    gate = log_gate.exp()
    options = {"cu_seqlens": cu_seqlens.long(), "max_seqlen": int(cu_seqlens.diff().max())}

    def call() -> tuple[Tensor, Tensor]:
        o, state = chunk_gated_delta_rule(q, k, v, gate, beta, output_final_state=True, **options)
        return o, state.mT

    return call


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
    def of(ids: Tensor, experts: int, tile: int) -> "Routing":
        sorted_ids, order = ids.flatten().sort(stable=True)
        counts = sorted_ids.bincount(minlength=experts)
        padding = -counts % tile
        ends = (counts + padding).cumsum(0)
        slots = torch.arange(len(order), device=ids.device) + (padding.cumsum(0) - padding)[sorted_ids]
        pair_of_slot = order.new_full((int(ends[-1]),), len(order)).index_put((slots,), order)
        expert_of_slot = ids.new_full(pair_of_slot.shape, -1).index_put((slots,), sorted_ids)
        return Routing(slots[order.argsort()].int(), pair_of_slot.int(), expert_of_slot.int(), ends.int())


def _sorted_moe(
    multiply: Callable[[Tensor, Tensor, Routing], Tensor],
    tile: int,
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Call:
    """The layer around a grouped GEMM that wants its rows sorted by expert."""
    from tilegate.bench.glue import combine, swiglu

    routing = Routing.of(ids, len(w_down), tile)
    token_of_slot = (routing.pair_of_slot.long() // ids.shape[1]).clamp(max=len(x) - 1)

    def call() -> Tensor:
        hidden = swiglu(multiply(x.index_select(0, token_of_slot), w_gate_up, routing))
        return combine(multiply(hidden, w_down, routing), routing.slot_of_pair, weights)

    return call


def grouped_mm(**arguments: Tensor) -> Call:
    return _sorted_moe(
        lambda rows, w, routing: torch._grouped_mm(rows, w.mT, routing.group_ends), 1, **arguments
    )


def deep_gemm(**arguments: Tensor) -> Call:
    from deep_gemm import m_grouped_bf16_gemm_nt_contiguous

    def multiply(rows: Tensor, w: Tensor, routing: Routing) -> Tensor:
        products = rows.new_empty(len(rows), w.shape[1])
        m_grouped_bf16_gemm_nt_contiguous(rows, w, products, routing.expert_of_slot)
        return products

    return _sorted_moe(multiply, 128, **arguments)


def vllm_triton(x: Tensor, w_gate_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Call:
    from triton.language import bfloat16
    from vllm.model_executor.layers.fused_moe import fused_moe

    from tilegate.bench.glue import combine, swiglu

    (tokens, top_k), (experts, hidden, intermediate) = ids.shape, w_down.shape
    tiling = fused_moe.get_default_config(tokens, experts, intermediate, hidden, top_k, None)
    if tiling["BLOCK_SIZE_M"] == 128:  # faster on Hopper than vLLM's untuned default
        tiling |= {"BLOCK_SIZE_N": 256, "GROUP_SIZE_M": 16, "num_stages": 4}
    routing = Routing.of(ids, experts, tiling["BLOCK_SIZE_M"])
    expert_of_tile = routing.expert_of_slot[:: tiling["BLOCK_SIZE_M"]].contiguous()
    tables = (routing.pair_of_slot, expert_of_tile, routing.group_ends[-1:].clone())
    pairs = torch.arange(ids.numel(), dtype=torch.int32, device=x.device)

    def multiply(rows: Tensor, w: Tensor, pairs_per_row: int) -> Tensor:
        products = rows.new_empty(tokens, top_k, w.shape[1])
        no_scales, unquantised = [None] * 3, [False] * 5
        fused_moe.invoke_fused_moe_triton_kernel(
            rows, w, products, *no_scales, *tables, False, pairs_per_row, tiling, bfloat16, *unquantised
        )
        return products.flatten(0, 1)

    return lambda: combine(multiply(swiglu(multiply(x, w_gate_up, top_k)), w_down, 1), pairs, weights)


PEERS: dict[str, dict[str, Peer]] = {
    "sparse_mla": {"FlashMLA": flash_mla},
    "linear_attention": {"FlashInfer": flashinfer, "flash-linear-attention": fla},
    "moe": {"vLLM Triton": vllm_triton, "DeepGEMM": deep_gemm, "torch._grouped_mm": grouped_mm},
}
