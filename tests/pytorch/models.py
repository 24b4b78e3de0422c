"""A small random model of each family."""

import sys

import pytest
import torch
import transformers

from tests.pytorch import calls

HAS_OUR_INDEXER = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
VOCABULARY = 96
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": calls.HIDDEN,
    "intermediate_size": calls.INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": calls.HEADS,
    "num_key_value_heads": calls.HEADS,
    "num_experts_per_tok": calls.TOP_K,
    "initializer_range": 0.15,  # large enough that every layer matters to the logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_LOCAL = {"num_local_experts": calls.EXPERTS}
_QWEN = {"num_experts": calls.EXPERTS, "moe_intermediate_size": calls.INNER}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": calls.KEY_HEADS,
    "linear_num_value_heads": calls.VALUE_HEADS,
    "linear_key_head_dim": calls.KEY_WIDTH,
    "linear_value_head_dim": calls.VALUE_WIDTH,
}
_HYBRID_MOE = _QWEN | _HYBRID | {"shared_expert_intermediate_size": calls.INNER}
_DEEPSEEK = {
    "n_routed_experts": calls.EXPERTS,
    "moe_intermediate_size": calls.INNER,
    "n_group": 2,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": calls.LATENT,
    "qk_rope_head_dim": calls.ROTARY,
    "qk_nope_head_dim": calls.NO_ROTARY,
    "v_head_dim": 24,
}
# With few index heads, scores would tie at 0.
_SPARSE = _DEEPSEEK | {"index_topk": calls.CHOSEN, "index_n_heads": 32, "index_head_dim": 32}
_SPARSE_MODULES = {"experts", "self_attn", "indexer"}

# By model type: the configuration, and the last names of the modules to change.
FAMILIES = {
    "qwen3_moe": (_QWEN, {"experts"}),
    "qwen3_next": (_HYBRID_MOE, {"experts", "linear_attn"}),
    "qwen3_5_text": (_HYBRID, {"linear_attn"}),
    "qwen3_5_moe_text": (_HYBRID_MOE, {"experts", "linear_attn"}),
    "deepseek_v3": (_DEEPSEEK, {"experts", "self_attn"}),
    "mixtral": (_LOCAL, {"experts"}),
    "granitemoe": (_LOCAL, {"experts"}),
    "gpt_oss": (_LOCAL | {"head_dim": 16, "sliding_window": 8, "swiglu_limit": 1.5}, {"experts"}),
    "deepseek_v32": (_SPARSE, _SPARSE_MODULES),
    "glm_moe_dsa": (
        _SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
        _SPARSE_MODULES,
    ),
}

_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
_SLIDING = _GROUPED | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_MIXED = {"layer_types": ["linear_attention", "full_attention"]}
_SECOND_SPARSE = {"mlp_layer_types": ["dense", "sparse"], "moe_intermediate_size": calls.INNER}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": calls.HIDDEN // 2, "mamba_d_state": 16, "mamba_chunk_size": 8}
_SCAN = {"n_groups": 2, "chunk_size": 8}
_KDA = _DEEPSEEK | _MIXED | _SECOND_SPARSE | _LOCAL | {"q_lora_rank": None}
_CLAMPED = {"swiglu_limit": 1.0}
_BLOCKS = {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 4, "index_topk_blocks": 3}
_POOLED = (
    _GROUPED
    | {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8, "indexer_budget": 8}
    | {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_compress_ratio": 2}
)
_RATES = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 10}

# The configurations of those that only some tests take.
OTHERS = {
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 6},
    "gemma2": _SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gemma3_text": _SLIDING,
    "gemma4_text": _SLIDING
    | _QWEN
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    "gpt2": {},
    "llama4_text": _GROUPED
    | _LOCAL
    | {"intermediate_size_mlp": 32}
    | {"attention_chunk_size": 6, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 0.5},
    "lfm2_moe": _QWEN | {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "minimax": _GROUPED | _LOCAL | _MIXED | {"block_size": 8},
    "minimax_m3_vl_text": _GROUPED
    | _LOCAL
    | _SECOND_SPARSE
    | _CLAMPED
    | _BLOCKS
    | {"dense_intermediate_size": 32, "shared_intermediate_size": 32, "rotary_dim": 8}
    | {"layer_types": ["full_attention", "minimax_m3_sparse"]},
    "olmo_hybrid": _HYBRID,
    "qwen4_text": _HYBRID | _POOLED,
    "qwen4_moe_text": _HYBRID_MOE | _POOLED | {"indexer_budget": 9, "indexer_compress_ratio": 3},
    "kimi_linear": _KDA | {"linear_num_heads": 2, "linear_head_dim": 16},
    "bailing_hybrid": _KDA
    | {"head_dim": 16, "expert_swiglu_limit_list": [0.0, 1.0], "share_expert_swiglu_limit_list": [0.0, 0.0]},
    "mamba2": _SCAN | {"num_heads": 4, "head_dim": calls.HIDDEN // 2, "state_size": 16},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "granitemoehybrid": _MAMBA | _MIXED | _LOCAL | {"shared_intermediate_size": 32},
    "nemotron_h": _GROUPED
    | _SCAN
    | {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "moe", "full_attention"]}
    | {"mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 16, "n_routed_experts": calls.EXPERTS}
    | {"moe_intermediate_size": calls.INNER, "moe_shared_expert_intermediate_size": 32},
    "deepseek_v2": _DEEPSEEK,
    "axk2": _SPARSE | _SECOND_SPARSE,
    "dots3_note_text": _SPARSE | _SECOND_SPARSE | {"shared_experts_intermediate_size": 32},
    "hy_v4": _SPARSE | _SECOND_SPARSE | _CLAMPED | {"indexer_types": ["full", "shared"]},
    "deepseek_v4": _CLAMPED
    | {"layer_types": list(_RATES), "compress_rates": _RATES, "mlp_layer_types": ["moe", "moe"]}
    | {"hc_mult": 2, "hc_sinkhorn_iters": 1}
    | {"n_routed_experts": calls.EXPERTS, "moe_intermediate_size": calls.INNER, "num_key_value_heads": 1}
    | {"head_dim": 32, "partial_rotary_factor": 0.25, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
    | {"index_topk": 4, "index_n_heads": 32, "index_head_dim": 32, "sliding_window": 6},
}


def build(family, device="cpu", **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {family}")
    settings = FAMILIES[family][0] if family in FAMILIES else {}
    config = transformers.AutoConfig.for_model(family, **(_COMMON | settings | changes))
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patches:
        patches.setitem(sys.modules, "fla", None)  # some versions would hand it even CPU tensors
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith(("_proj_bias", "embed_tokens.weight")):  # a token of zeros would tie every score
            torch.nn.init.normal_(parameter, std=0.3)
        if name.endswith("position_bias"):
            torch.nn.init.normal_(parameter)
        if name.endswith("A_log"):  # a state that decays slowly shows whether it is carried
            torch.nn.init.constant_(parameter, -3)
    return model.eval().to(device)


def padded_batch(device="cpu"):
    """Longer than the indexer's budget, shorter than it, and of one token."""
    mask = torch.arange(21) >= torch.tensor([[0], [16], [20]])
    ids = torch.randint(2, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}
