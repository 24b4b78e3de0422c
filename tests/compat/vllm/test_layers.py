"""Layers that vLLM has built and loaded, against Transformers in f32. They run on a GPU if there is one."""

import pytest
import torch
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.compat.vllm import layers
from tests.compat.vllm.serving import DEVICE, LONGEST, loaded
from tilegate.compat.vllm import compiled, pages
from tilegate.compiler import building

ROUNDED_TO_FP8 = 6e-2
"""Two products of numbers with three bits after the point."""


@pytest.fixture
def forbid_compiling(monkeypatch):
    def forbid():
        for name in ("build", "build_call"):
            monkeypatch.setattr(building, name, lambda *_: pytest.fail("it compiled under traffic"))
        monkeypatch.setattr(compiled, "open_pipeline", lambda *_: pytest.fail("it compiled under traffic"))

    return forbid


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_next", "qwen3_moe+fp8", "gpt_oss", "gpt_oss+mxfp4"])
def test_experts(saved, forbid_compiling, name):
    folder, original = saved(name)
    with loaded(folder) as served:
        forbid_compiling()
        rounds_activations = name.endswith("fp8") and DEVICE.type == "cuda"
        limit = ROUNDED_TO_FP8 if rounds_activations else layers.LIMIT
        layers.check_experts(served, original, (1, 7, 60, 300), limit)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_next", {}),
        (
            "qwen3_next",
            {"enable_prefix_caching": True, "mamba_block_size": 512, "mamba_ssm_cache_dtype": "bfloat16"},
        ),
        ("kimi_linear", {}),
        ("mamba2", {}),
    ],
)
def test_recurrent_layers(saved, forbid_compiling, name, options):
    folder, original = saved(name)
    with loaded(folder, **options) as served:
        layers.check_recurrent(served, original, after_warm_up=forbid_compiling)


def test_the_delta_rule_with_projections_side_by_side(saved):
    """As in Qwen3.5, whose whole model needs torchvision."""
    original, prefix = saved("qwen3_5_text")[1], "model.layers.0.linear_attn"
    parts = {"in_proj_qkv": ("in_proj_qkvz", (0, 1, 2)), "in_proj_z": ("in_proj_qkvz", 3)}
    parts |= {"in_proj_b": ("in_proj_ba", 0), "in_proj_a": ("in_proj_ba", 1)}
    with loaded(saved("qwen3_next")[0]) as served, set_default_torch_dtype(torch.bfloat16):
        served.config.compilation_config.static_forward_context.clear()
        with DEVICE:
            layer = QwenGatedDeltaNetAttention(original.config, served.config, prefix)
        weights = original.get_submodule(prefix).state_dict().items()
        AutoWeightsLoader(layer).load_weights(weights, mapper=WeightsMapper(orig_to_new_stacked=parts))
        for linear in (layer.in_proj_qkvz, layer.in_proj_ba, layer.out_proj):
            linear.quant_method.process_weights_after_loading(linear)
        torch.set_default_dtype(torch.float32)
        layers.check_recurrent(served, original)


@pytest.mark.parametrize(
    ("name", "cache", "limit", "longest_sparse_chunk"),
    [
        ("deepseek_v32", "auto", layers.LIMIT, 256),
        ("deepseek_v32", "auto", layers.LIMIT, 4),
        (
            "glm_moe_dsa",
            "fp8",
            ROUNDED_TO_FP8,
            4 if DEVICE.type == "cuda" else 256,
        ),  # a CPU has no FP8 gather
    ],
)
def test_sparse_attention(saved, forbid_compiling, monkeypatch, name, cache, limit, longest_sparse_chunk):
    monkeypatch.setattr(pages, "LONGEST_SPARSE_CHUNK", longest_sparse_chunk)
    monkeypatch.setattr(pages, "MOST_SCORES", 64 * LONGEST)  # a long chunk then goes in pieces
    folder, original = saved(name)
    with loaded(folder, kv_cache_dtype=cache) as served:
        served.has_strided_pages = longest_sparse_chunk > 4  # vLLM's dense attention cannot gather from them
        forbid_compiling()  # all began as the layers were built
        layers.check_sparse(served, original, limit, after_warm_up=forbid_compiling)
