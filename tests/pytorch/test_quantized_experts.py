"""`patch` on the experts that Transformers keeps in FP8 or MXFP4."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations import finegrained_fp8, mxfp4

from tests.generation.test_checkpoints import in_mxfp4
from tests.pytorch.models import OTHERS, build
from tilegate.pytorch import patch

IDS = torch.arange(2, 13)[None]


def in_fp8(model, block):
    """A copy. The model itself gets the numbers that the copy's experts stand for."""
    ours, settings = copy.deepcopy(model), transformers.FineGrainedFP8Config(weight_block_size=block)
    dense = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    finegrained_fp8.replace_with_fp8_linear(ours, dense, settings, pre_quantized=True)
    experts = ours.model.layers[0].mlp.experts.to_empty(device="cpu")
    for name in ("gate_up_proj", "down_proj"):
        values, scales = getattr(experts, name), getattr(experts, f"{name}_scale_inv")
        values.copy_(torch.randn(values.shape))
        scales.uniform_(0.05, 0.2)
        sides = [
            min(side, size // count)
            for side, size, count in zip(
                block or values.shape[1:], values.shape[1:], scales.shape[1:], strict=True
            )
        ]
        getattr(model.model.layers[0].mlp.experts, name).copy_(
            values.float() * scales.kron(torch.ones(1, *sides))
        )
    return ours


@pytest.mark.parametrize(
    "block", [(128, 128), *(pytest.param(each, marks=pytest.mark.slow) for each in (None, (16, 32)))]
)
@torch.no_grad()
def test_fp8_experts(block):
    ours = in_fp8(model := build("qwen3_moe", num_hidden_layers=1), block)
    assert patch(ours) == ["model.layers.0.mlp.experts"]
    torch.testing.assert_close(ours(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_mxfp4_in_the_module_of_fp8_experts():
    ours = copy.deepcopy(model := build("deepseek_v4", **OTHERS["deepseek_v4"]))
    dense = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    settings = transformers.FineGrainedFP8Config(scale_fmt="ue8m0", expert_dtype="fp4")
    finegrained_fp8.replace_with_fp8_linear(ours, dense, settings, pre_quantized=True)
    for plain, layer in zip(model.model.layers, ours.model.layers, strict=True):
        experts = layer.mlp.experts.to_empty(device="cpu")
        for name in ("gate_up_proj", "down_proj"):
            blocks, scales, numbers = in_mxfp4(getattr(plain.mlp.experts, name).shape)
            getattr(plain.mlp.experts, name).copy_(numbers.mT)
            getattr(experts, name).view(torch.uint8).copy_(blocks.flatten(2))
            getattr(experts, f"{name}_scale_inv").view(torch.uint8).copy_(scales)
    assert "model.layers.1.mlp.experts" in patch(ours)
    torch.testing.assert_close(ours(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


def test_blocks_that_no_format_has_are_named():
    with torch.no_grad():
        ours = in_fp8(build("qwen3_moe", num_hidden_layers=1), (8, 8))
    with pytest.raises(ValueError, match="FP8Experts stays as it is: gate_up_proj fits none of our formats"):
        patch(ours)


def swizzled(rows):
    """As Transformers sees a tensor of Triton's."""
    layout = SimpleNamespace(unswizzle_data=lambda data: data.flip(1))
    return SimpleNamespace(storage=SimpleNamespace(data=rows.mT.flip(1), layout=layout))


@torch.no_grad()
def test_mxfp4_experts_run_and_can_still_be_saved():
    ours = copy.deepcopy(model := build("gpt_oss", num_hidden_layers=1))
    plain, experts = model.model.layers[0].mlp.experts, mxfp4.Mxfp4GptOssExperts(model.config)
    ours.model.layers[0].mlp = mxfp4.Mxfp4GptOssMLP(ours.model.layers[0].mlp.router, experts)
    for name in ("gate_up_proj", "down_proj"):
        blocks, scales, numbers = in_mxfp4(getattr(plain, name).mT.shape)
        getattr(plain, name).copy_(numbers)
        getattr(experts, f"{name}_bias").copy_(getattr(plain, f"{name}_bias"))
        del experts._parameters[name]
        setattr(experts, name, swizzled(blocks.flatten(2)))
        setattr(experts, f"{name}_precision_config", SimpleNamespace(weight_scale=swizzled(scales)))
    assert patch(ours) == ["model.layers.0.mlp", "model.layers.0.mlp.experts"]
    torch.testing.assert_close(ours(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)
    key = "model.layers.0.mlp.experts.down_proj_blocks"
    saved = mxfp4.Mxfp4ReverseDeserialize(None).convert({}, ours, key)
    assert torch.equal(saved[key], blocks) and torch.equal(saved[key.replace("blocks", "scales")], scales)
