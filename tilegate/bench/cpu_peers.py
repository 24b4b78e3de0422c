"""The PyTorch code that Transformers runs for each operator on a CPU. See gpu_peers.py for the protocol."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilegate.bench.gpu_peers import Call, Peer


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


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_gate: Tensor, beta: Tensor, cu_seqlens: Tensor, **_: Any
) -> Call:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    batched = [tensor.unflatten(0, (len(cu_seqlens) - 1, -1)) for tensor in (q, k, v, log_gate, beta)]

    def call() -> tuple[Tensor, Tensor]:
        o, state = torch_chunk_gated_delta_rule(*batched, output_final_state=True)
        return o.flatten(0, 1), state

    return call


def sparse_attention(implementation: str, q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float) -> Call:
    """DeepSeek-V3.2 expands every cached row into per-head keys and values, and masks a dense product.

    Its queries and outputs are in the expanded space, so there are no results to compare.
    """
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as model

    heads = q.shape[1]
    config = model.DeepseekV32Config(num_attention_heads=heads, num_key_value_heads=heads)
    config._attn_implementation = implementation
    module = model.DeepseekV32Attention(config, layer_idx=0).to(q.dtype).eval()
    attend = model.ALL_ATTENTION_FUNCTIONS.get_interface(implementation, model.eager_attention_forward)
    queries = q[None, :, :, : module.qk_head_dim].transpose(1, 2).contiguous()
    latent, rotary = kv.transpose(0, 1)[None].split([module.kv_lora_rank, module.qk_rope_head_dim], dim=-1)

    def call() -> None:
        keys, values = module.expand_kv(latent, rotary)
        mask = model.build_attention_mask_from_topk(config, indices.transpose(0, 1), queries, len(kv))
        attend(module, queries, keys, values, mask, scaling=sm_scale)

    return call


PEERS: dict[str, dict[str, Peer]] = {
    "sparse_mla": {f"Transformers {name}": partial(sparse_attention, name) for name in ("sdpa", "eager")},
    "linear_attention": {"Transformers": gated_delta_rule},
    "moe": {f"Transformers {name}": partial(experts, name) for name in ("grouped_mm", "eager")},
}
