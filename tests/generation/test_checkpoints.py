"""Quantised and multimodal checkpoints as they are published."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4

import tilegate as tg
from tests.generation.models import TIGHT, logits_of, model_of, prompts_of
from tests.pytorch.models import build
from tilegate import reference
from tilegate.pytorch.quantization.packed import Packed, is_transposed
from tilegate.pytorch.stepping.checkpoints import open_checkpoint

WRITTEN = {path.stem: path for path in sorted(Path(__file__).with_name("data").glob("*.safetensors"))}
"""By the makers' own libraries; see data/write_checkpoints.py."""
(PROMPT,) = prompts_of(11)
_Q, _EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


def written(name):
    with safe_open(WRITTEN[name], "pt") as file:
        about = json.loads(file.metadata()["about"])
    return about["config"], load_file(WRITTEN[name]), about["prompt"], about["logits"]


def publish(folder, config, tensors):
    """In two shards, between which a weight and its scales are parted."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shards = {key: f"model-{place % 2}.safetensors" for place, key in enumerate(sorted(tensors))}
    for shard in set(shards.values()):
        save_file(
            {key: own.contiguous() for key, own in tensors.items() if shards[key] == shard}, folder / shard
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def unquantised(model, folder):
    model.save_pretrained(folder)
    tensors = {key: own.clone() for key, own in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return json.loads((folder / "config.json").read_text()), tensors


def as_read(folder):
    """Transformers' model with the weights that we read, decoded by the reference; and the packed ones."""
    model, readers, _ = open_checkpoint(folder, torch.float32)
    found = {}
    for path, layer in model.named_modules():
        for table in (layer._parameters, layer._buffers):
            for name in [name for name, tensor in table.items() if tensor is not None]:
                table[name] = readers[f"{path}.{name}".removeprefix(".")]().to(table[name].dtype)
        for name, weight in [each for each in vars(layer).items() if isinstance(each[1], Packed)]:
            found[f"{path}.{name}"] = weight.rows()
            rows = torch.from_numpy(reference.dequantize(weight.rows())).float()
            if weight.order is not None:
                rows = rows.take_along_dim(weight.order.argsort()[..., None, :], -1)
            setattr(layer, name, rows.mT if is_transposed(layer) else rows)
    model.set_experts_implementation("eager")
    return model, found


def check(folder, prompt, expected, packed, is_compiled=False):
    model, found = as_read(folder)
    np.testing.assert_allclose(logits_of(model, prompt), expected, atol=1e-4)
    assert len(found) == packed
    if is_compiled:
        np.testing.assert_allclose(
            tg.LanguageModel(folder, "cpu", "f32", **TIGHT).logits(prompt), expected, atol=1e-4
        )
    return found


def logits_with(model, tensors):
    return logits_of(type(model).from_pretrained(None, config=model.config, state_dict=tensors), PROMPT)


@pytest.mark.parametrize("name", WRITTEN)
def test_weights_are_read_as_their_makers_read_them_and_stay_packed(name, tmp_path):
    config, tensors, prompt, logits = written(name)
    check(publish(tmp_path, config, tensors), prompt, logits, packed=6)


@pytest.mark.parametrize(
    "name", [name if "ordered" in name else pytest.param(name, marks=pytest.mark.slow) for name in WRITTEN]
)
def test_logits_are_those_of_the_dequantised_model(name, tmp_path):
    config, tensors, prompt, logits = written(name)
    lm = tg.LanguageModel(publish(tmp_path, config, tensors), "cpu", **TIGHT)
    np.testing.assert_allclose(lm.logits(prompt), logits, atol=1e-4)
    lm.save(tmp_path / "saved")
    np.testing.assert_array_equal(tg.LanguageModel(tmp_path / "saved").logits(prompt), lm.logits(prompt))


def in_fp8_blocks(tensors, keys):
    """With partial blocks, and the scales' exponents alone in every other layer."""
    stored, decoded = dict(tensors), dict(tensors)
    for key in keys:
        *stack, rows, depth = tensors[key].shape
        exponents = torch.randint(-10, -8, (*stack, -(-rows // 128), -(-depth // 128)))
        scales = 2.0**exponents * (1 if ".1." in key[:16] else 1 + torch.rand(exponents.shape))
        each = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :depth]
        stored[key] = (tensors[key] / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored[f"{key}_scale_inv"] = scales.to(torch.float8_e8m0fnu) if ".1." in key[:16] else scales
        decoded[key] = stored[key].float() * each
    return stored, decoded


_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.parametrize(
    ("inner", "scale_rows", "is_compiled"),
    [(128, 2, False), (144, 288, False), pytest.param(144, 288, True, marks=pytest.mark.slow)],
)
def test_fp8_blocks_may_be_partial_and_need_not_line_up_with_the_gate(
    inner, scale_rows, is_compiled, tmp_path
):
    model = build("deepseek_v3", hidden_size=160, moe_intermediate_size=inner, initializer_range=0.05)
    config, tensors = unquantised(model, tmp_path)
    keys = [key for key in tensors if "_proj" in key and "o_proj" not in key]
    stored, decoded = in_fp8_blocks(tensors, keys)
    found = check(
        publish(tmp_path, config | _BLOCKS, stored), PROMPT, logits_with(model, decoded), 14, is_compiled
    )
    assert found["model.layers.1.mlp.experts.gate_up_proj"].scales.shape == (4, scale_rows, 2)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_stacked_fp8_experts_lie_as_the_unquantised_ones_would(family, tmp_path):
    model = build(family, hidden_size=160)
    tensors = model.state_dict()
    stored, decoded = in_fp8_blocks(tensors, [key for key in tensors if key.endswith("_proj")])
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "fp8"}}  # blocks are implied
    check(publish(tmp_path, config, stored), PROMPT, logits_with(model, decoded), 4)


@pytest.mark.parametrize("block", [None, (128, 128), (32, 32), (1, 32)])
def test_fp8_as_transformers_quantises_it(block, tmp_path):
    options = {"quant_method": "mxfp8", "scale_fmt": "ue8m0"} if block == (1, 32) else {}
    model = build("mixtral", hidden_size=128, intermediate_size=128, initializer_range=0.05)
    (config, stored), settings = (
        unquantised(model, tmp_path),
        transformers.FineGrainedFP8Config(weight_block_size=block, **options),
    )
    quantize = finegrained_fp8.Fp8Quantize(type("Quantizer", (), {"quantization_config": settings}))
    decoded = dict(stored)
    for key in [key for key in stored if "_proj" in key or "experts" in key]:
        stored |= quantize.convert({key: [stored[key]]})
        scales = torch.atleast_2d(stored[f"{key}_scale_inv"]).float()
        decoded[key] = stored[key].float() * scales.kron(torch.ones(block or stored[key].shape))
    folder = publish(tmp_path, config | {"quantization_config": settings.to_dict()}, stored)
    check(folder, PROMPT, logits_with(model, decoded), 12)


def test_fbgemm_stores_fp8_by_channel_as_compressed_tensors_does(tmp_path):
    config, tensors, prompt, logits = written("compressed-fp8-channel")
    config["quantization_config"] = {"quant_method": "fbgemm_fp8"}
    check(publish(tmp_path, config, tensors), prompt, logits, packed=6)


def in_mxfp4(shape):
    *rows, depth = shape
    blocks = torch.randint(256, (*rows, depth // 32, 16), dtype=torch.uint8)
    scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_mxfp4_of_gpt_oss(is_compiled, tmp_path):
    config, stored = unquantised(model := model_of("gpt_oss"), tmp_path)
    decoded = dict(stored)
    for key in [key for key in stored if key.endswith("_proj")]:
        stored[f"{key}_blocks"], stored[f"{key}_scales"], decoded[key] = in_mxfp4(stored.pop(key).mT.shape)
    folder = publish(tmp_path, config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)
    check(folder, PROMPT, logits_with(model, decoded), 4, is_compiled)


def test_fp4_experts_among_fp8_blocks_as_in_deepseek_v4(tmp_path):
    config, stored = unquantised(model := model_of("qwen3_moe"), tmp_path)
    decoded = dict(stored)
    for key in [key for key in stored if ".experts." in key]:
        blocks, scales, numbers = in_mxfp4((1, *stored[key].shape))
        stored[key], decoded[key] = blocks[0].flatten(1).view(torch.int8), numbers[0].T
        stored[key.replace("weight", "scale")] = scales[0].view(torch.float8_e8m0fnu)
    check(publish(tmp_path, config | _BLOCKS, stored), PROMPT, logits_with(model, decoded), 4)


def with_random_orders(model, folder):
    """In compressed-tensors' int4 with activation order, which its later versions no longer write."""
    config, stored = unquantised(model, folder)
    decoded = dict(stored)
    for key in [key for key in stored if key.endswith("_proj.weight")]:
        rows, depth = shape = stored.pop(key).shape
        words, groups = torch.randint(-(2**31), 2**31, (rows, depth // 8)).int(), torch.randperm(depth) // 16
        scales = 0.05 * torch.rand(rows, depth // 16)
        parts = {"packed": words, "scale": scales, "g_idx": groups.int(), "shape": torch.tensor(shape)}
        stored |= {f"{key}_{name}": part for name, part in parts.items()}
        decoded[key] = ((words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8) * scales[:, groups]
    settings = written("compressed-int4")[0]["quantization_config"]
    return publish(folder, config | {"quantization_config": settings}, stored), logits_with(model, decoded)


def test_experts_whose_gate_has_an_order_of_its_own_are_decoded_with_a_warning(tmp_path):
    folder, expected = with_random_orders(model_of("qwen3_moe"), tmp_path)
    with pytest.warns(match="4 weights take their unquantised size, .*gate_up_proj: .*activation orders"):
        check(folder, PROMPT, expected, packed=8)


@pytest.mark.parametrize(
    ("name", "file"), [("modelopt-nvfp4", "hf_quant_config.json"), ("autogptq-int8", "quantize_config.json")]
)
def test_older_folders_have_their_settings_in_another_file(name, file, tmp_path):
    config, tensors, prompt, logits = written(name)
    settings = {
        key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"
    }
    publish(tmp_path, config, tensors)
    with pytest.raises(tg.InputError, match=r"has no quantization_config|lacks the weight"):
        tg.LanguageModel(tmp_path, "cpu")
    (tmp_path / file).write_text(json.dumps({"quantization": settings} if "modelopt" in name else settings))
    check(tmp_path, prompt, logits, packed=6)


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model."])
def test_the_text_model_inside_a_multimodal_checkpoint(prefix, tmp_path):
    config, tensors, prompt, logits = written("compressed-int4")
    tensors = {key.replace("model.", prefix, 1): own for key, own in tensors.items()}
    whole = {"model_type": "llava", "text_config": config, "tie_word_embeddings": True}
    check(
        publish(tmp_path, whole, tensors | {"vision_tower.patches.weight_packed": torch.ones(3)}),
        prompt,
        logits,
        6,
    )


_ONES = torch.ones(3, 3)


@pytest.mark.parametrize(
    ("name", "settings", "changes", "message"),
    [
        ("autoawq", {"quant_method": "hqq"}, {}, "quant_method is 'hqq'; expected 'fp8' or"),
        ("autoawq", {"version": "gemv"}, {}, "version is 'gemv'"),
        ("autoawq", {"group_size": 32}, {}, r"\.scales is f16\[2, 32\]; expected .*\[1, 32\]"),
        ("autogptq-int8", {"bits": 3}, {}, "bits is 3"),
        ("autogptq-int8", {"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        ("autogptq-int8", {}, {f"{_Q}.g_idx": torch.arange(32) % 3 * 2}, f"{_Q}.g_idx does not put"),
        ("autogptq-int4-ordered", {}, {f"{_Q}.g_idx": None}, f"lacks {_Q}.g_idx"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, {}, "quant_algo is 'W4A8_AWQ'"),
        ("modelopt-fp8", {}, {f"{_Q}.weight_scale": None}, f"lacks {_Q}.weight_scale"),
        (
            "modelopt-fp8",
            {},
            {f"{_Q}.weight": _ONES.to(torch.float8_e4m3fn)},
            rf"{_Q}.weight .* needs \[32, 32\]",
        ),
        ("modelopt-nvfp4", {}, {f"{_Q}.pre_quant_scale": _ONES}, f"{_Q}.pre_quant_scale would"),
        ("modelopt-nvfp4", {}, {f"{_Q}.weight_scale_2": None}, f"lacks {_Q}.weight_scale_2"),
        ("compressed-nvfp4", {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ("compressed-nvfp4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
        ("compressed-nvfp4", {}, {f"{_Q}.weight_global_scale": None}, f"lacks {_Q}.weight_global_scale"),
        ("compressed-int4", {"config_groups": 7}, {}, "cannot read .*config.json"),
        (
            "compressed-int4",
            {},
            {f"{_Q}.weight_scale": _ONES},
            rf"{_Q}.weight_scale is f32\[3, 3\]; .*\[32, 2\]",
        ),
        ("compressed-int4", {}, {f"{_EXPERTS}.1.up_proj.weight_packed": None}, "gate_up_proj do not fit"),
        (
            "compressed-int4-zero-points",
            {},
            {f"{_Q}.weight_zero_point": None},
            f"lacks {_Q}.weight_zero_point",
        ),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(name, settings, changes, message, tmp_path):
    config, tensors, *_ = written(name)
    config["quantization_config"] |= settings
    publish(tmp_path, config, {key: own for key, own in (tensors | changes).items() if own is not None})
    with pytest.raises(tg.InputError, match=message):
        tg.LanguageModel(tmp_path, "cpu")
