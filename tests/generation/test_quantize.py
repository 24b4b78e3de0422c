"""Weights quantised while they are loaded."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

import tilegate as tg
from tests.generation.models import TIGHT, compiled, logits_of, model_of, prompts_of
from tests.pytorch.models import build
from tilegate.dialect.formats import FORMATS

(PROMPT,) = prompts_of(11)
_LAYERS = ("_proj", "_proj_with_mqa", "c_attn", "c_fc", "in_proj_qkvz", "in_proj_ba", "experts")


def dequantised(model, format, layers=_LAYERS):
    model = copy.deepcopy(model)
    for path, layer in model.named_modules():
        for name, weight in layer.named_parameters(recurse=False):
            if path.endswith(layers) and "kv_b" not in path and not name.endswith("bias"):
                is_transposed = type(layer).__name__ in ("Conv1D", "Llama4TextExperts", "GptOssExperts")
                rows = weight.data.mT if is_transposed else weight.data
                rows.copy_(tg.quantize(rows.contiguous(), format).dequantize())
    return model


def weight_bytes(lm):
    return sum(int(weight.bytes) for weight in lm.module._program.plan.weights)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        ("mixtral", "fp8"),
        pytest.param("gpt2", "nvfp4", marks=pytest.mark.slow),
        *(pytest.param("qwen3_moe", format, marks=pytest.mark.slow) for format in FORMATS),
        pytest.param("deepseek_v3", "fp8_block", marks=pytest.mark.slow),
        pytest.param("llama4_text", "fp8_row", marks=pytest.mark.slow),
        pytest.param("qwen3_next", "fp8_row", marks=pytest.mark.slow),
    ],
)
def test_logits_are_those_of_the_dequantised_model(family, format):
    model = model_of(family)
    before = logits_of(model, PROMPT)
    lm, rounded = compiled(family, quantize=format), dequantised(model, format)
    np.testing.assert_allclose(lm.logits(PROMPT), logits_of(rounded, PROMPT), atol=1e-4)
    np.testing.assert_array_equal(logits_of(model, PROMPT), before)
    pairs = zip(model.parameters(), rounded.parameters(), strict=True)
    assert weight_bytes(lm) < sum(old.nbytes * (1 if torch.equal(old, new) else 0.3) for old, new in pairs)


@pytest.mark.slow
def test_patterns_choose_the_layers():
    expected = logits_of(dequantised(model_of("gpt_oss"), "mxfp4", "experts"), PROMPT)
    lm = tg.LanguageModel(model_of("gpt_oss"), "cpu", quantize={"*.experts": "MXFP4"}, **TIGHT)
    np.testing.assert_allclose(lm.logits(PROMPT), expected, atol=1e-4)


def test_a_folder_is_quantised_and_saved_packed_for_a_machine_without_torch(tmp_path):
    model_of("mixtral").save_pretrained(tmp_path / "checkpoint")
    lm = tg.LanguageModel(tmp_path / "checkpoint", "cpu", quantize="fp8", **TIGHT)
    np.testing.assert_array_equal(lm.logits(PROMPT), compiled("mixtral", quantize="fp8").logits(PROMPT))
    lm.save(folder := tmp_path / "saved")
    script = f"""
import sys, tilegate as tg
print(tg.LanguageModel({str(folder)!r}, quantize="FP8").generate({PROMPT}, 6), "torch" in sys.modules)"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert ran.stdout == f"{lm.generate(PROMPT, 6)} False\n"
    with pytest.raises(tg.InputError, match="was saved with 'fp8'"):
        tg.LanguageModel(folder, quantize="mxfp4")


def test_what_cannot_be_quantised_is_refused_or_named():
    for wrong in ("fp7", True, {}, {"*": "q4_0"}):
        with pytest.raises(tg.InputError, match=r"quantize: got .*expected one of fp8,"):
            tg.LanguageModel("no such folder", "cpu", quantize=wrong)
    with pytest.raises(tg.InputError, match=r"no layer like '\*.experts'"):
        tg.LanguageModel(model_of("llama"), "cpu", quantize={"*.experts": "fp8"})
    odd = build("llama", intermediate_size=40, num_hidden_layers=1)
    with pytest.raises(tg.InputError, match=r"down_proj.weight: got rows of 40; expected a multiple of 32"):
        tg.LanguageModel(odd, "cpu", quantize={"*.down_proj": "mxfp4"})
    with pytest.warns(match="stay unquantised, such as .*down_proj"), pytest.raises(tg.InputError):
        tg.LanguageModel(odd, "cpu", quantize={"*.mlp.*": "mxfp4", "none": "fp8"})
