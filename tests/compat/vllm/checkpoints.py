"""Small random checkpoints, whose heads are as wide as vLLM's own kernels need."""

import copy
import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import tilegate as tg

VOCABULARY, HIDDEN, EXPERTS, CHOSEN = 256, 256, 8, 128
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.06,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 384, "head_dim": 64, "norm_topk_prob": True}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_LATENT = {"num_key_value_heads": 4, "moe_intermediate_size": 128, "first_k_dense_replace": 1}
_DEEPSEEK = _LATENT | {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 2, "q_lora_rank": 128}
_SPARSE = _DEEPSEEK | {
    "index_topk": CHOSEN,
    "index_n_heads": 32,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_GPT_OSS = {
    "num_local_experts": EXPERTS,
    "head_dim": 64,
    "intermediate_size": 96,
    "max_position_embeddings": 131072,
}
KDA = {
    "kda_layers": [1],
    "full_attn_layers": [],
    "num_heads": 2,
    "head_dim": 128,
    "short_conv_kernel_size": 4,
}
_FAMILIES = {
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN | _HYBRID | {"shared_expert_intermediate_size": 128},
    "qwen3_5_text": _HYBRID,
    "gpt_oss": _GPT_OSS,
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"indexer_types": ["full", "shared"], "indexer_rope_interleave": True},
    "kimi_linear": _LATENT
    | {
        "num_hidden_layers": 1,
        "layer_types": ["linear_attention"],
        "mlp_layer_types": ["sparse"],
        "first_k_dense_replace": 0,
    }
    | {"num_local_experts": EXPERTS, "linear_attn_config": KDA},
    "mamba2": {
        "intermediate_size": 512,
        "num_heads": 8,
        "head_dim": 64,
        "state_size": 128,
        "n_groups": 2,
        "chunk_size": 64,
    },
}


def write(name, folder, **changes):
    """`name` is a model type, perhaps with `+fp8` or `+mxfp4`. Also returns the stored model in f32."""
    family, _, format = name.partition("+")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    for key, weight in model.named_parameters():
        if key.endswith("A_log"):  # slow decay, so that a wrong state shows many tokens later
            weight.uniform_(-5, -1)
        elif weight.ndim == 1 or key.endswith("bias"):
            weight += 0.2 * torch.randn_like(weight)
        elif "conv1d" in key:
            weight.normal_(0, 0.5)
    rounded = copy.deepcopy(model).bfloat16()  # a copy, since that rounds the rotary frequencies too
    rounded.save_pretrained(folder)
    model.load_state_dict(rounded.state_dict())
    if format:
        tensors, settings = (
            load_file(folder / "model.safetensors"),
            json.loads((folder / "config.json").read_text()),
        )
        settings["quantization_config"] = {"fp8": _to_fp8, "mxfp4": _to_mxfp4}[format](model, tensors)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(settings))
    return folder, model


def _rounded(weight, format):
    """Rounds `weight` in place too. Its blocks differ in size, so that a scale in the wrong place shows."""
    for axis in (1, 2):
        shape = [-1 if other == axis else 1 for other in range(3)]
        weight *= (0.6 + 0.4 * (torch.arange(weight.shape[axis]) // 128 % 3)).view(shape)
    quantized = tg.quantize(weight.contiguous(), format)
    weight.copy_(quantized.dequantize())
    return quantized


def _to_fp8(model, tensors):
    for key, weight in model.named_parameters():
        if ".experts." in key:
            prefix, projection = key.rsplit(".", 1)
            parts, quantized = projection.removesuffix("_proj").split("_"), _rounded(weight, "fp8_block")
            for suffix, stacked in {"weight": quantized.values, "weight_scale_inv": quantized.scales}.items():
                for part, matrices in zip(parts, stacked.chunk(len(parts), dim=1), strict=True):
                    tensors |= {
                        f"{prefix}.{e}.{part}_proj.{suffix}": m.clone() for e, m in enumerate(matrices)
                    }
    dense = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    routers = [name for name, _ in model.named_modules() if name.endswith(".gate")]
    options = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"quant_method": "fp8", "modules_to_not_convert": dense + routers, **options}


def _to_mxfp4(model, tensors):
    for key, weight in model.named_parameters():
        if ".experts." in key and weight.ndim == 3:
            quantized = _rounded(weight.mT, "mxfp4")
            del tensors[key]
            tensors[f"{key}_blocks"] = quantized.values.view(torch.uint8).unflatten(2, (-1, 16))
            tensors[f"{key}_scales"] = quantized.scales.view(torch.uint8)
    return {"quant_method": "mxfp4"}
