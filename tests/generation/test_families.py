"""Every kind of layer gives Transformers' tokens, however prompts are packed, chunked and paged."""

import copy
from types import MethodType

import numpy as np
import pytest
import torch

import tilegate as tg
from tests.generation.models import TIGHT, compiled, greedy, logits_of, model_of, prompts_of
from tests.pytorch.models import FAMILIES, HAS_OUR_INDEXER, OTHERS, build
from tilegate.pytorch import patch

ALL = [
    "llama",
    "qwen3",
    "mistral",
    "gemma3_text",
    "gpt2",
    *FAMILIES,
    pytest.param("deepseek_v4", marks=pytest.mark.slow),
]
"""docs/families.md has more, in a slow test."""
RAGGED = prompts_of(21, 1, 7, 37, 4, 16)


@pytest.mark.parametrize("family", ALL)
def test_greedy_ids_and_logits_are_transformers(family):
    model, lm = model_of(family), compiled(family)
    expected = [greedy(model, prompt, 12) for prompt in RAGGED]
    assert lm.generate(RAGGED, 12) == expected
    assert lm.generate(RAGGED[0], 12) == expected[0]
    np.testing.assert_allclose(lm.logits(RAGGED[3]), logits_of(model, RAGGED[3]), atol=1e-4)
    assert not lm.module._program.plan.calls


def test_the_last_layers_experts_get_only_the_tokens_that_get_logits():
    first, last = [line for line in compiled("qwen3_moe").module.ir("graph").splitlines() if "tg.moe" in line]
    assert '["T"]' in first and '["T"]' not in last and '["K"]' in last


@pytest.mark.parametrize("family", ["mistral", "qwen3_next"])
def test_sequences_that_outgrow_the_cache_are_recomputed(family):
    prompts = prompts_of(9, 5, 11, 3, 8)
    lm = compiled(family, cache_tokens=12 if family == "mistral" else 32)
    assert lm.generate(prompts, 20) == [greedy(model_of(family), prompt, 20) for prompt in prompts]


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [3, 64])
@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_text", "minimax_m3_vl_text", "llama4_text"])
def test_groups_of_keys_cross_pages_and_chunks_and_are_taken_over_by_the_next_turn(family, page_size):
    model, prompts = model_of(family), prompts_of(19, 5, 30, 3, 8)
    with tg.LanguageModel(
        model, "cpu", page_size=page_size, chunk_tokens=7, max_sequences=3, cache_tokens=66
    ) as lm:
        answers = lm.generate(prompts, 15)
        assert answers == [greedy(model, prompt, 15) for prompt in prompts]
        for kept in 15, 11:
            follow_up = prompts[4] + answers[4][:kept] + prompts[3]
            assert lm.generate(follow_up, 9) == greedy(model, follow_up, 9)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_moe_text", "minimax_m3_vl_text", "llama4_text"])
def test_such_models_load_from_their_checkpoints_and_from_a_save(family, tmp_path):
    (model := model_of(family)).save_pretrained(tmp_path / "checkpoint")
    tg.LanguageModel(tmp_path / "checkpoint", "cpu", **TIGHT).save(tmp_path / "saved")
    lm = tg.LanguageModel(tmp_path / "saved", chunk_tokens=9)
    assert lm.generate(RAGGED[:2], 5) == [greedy(model, prompt, 5) for prompt in RAGGED[:2]]


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("deepseek_v4", marks=pytest.mark.slow)])
def test_a_model_may_have_been_patched(family):
    patch(patched := copy.deepcopy(model_of(family)))
    lm = tg.LanguageModel(patched, "cpu", **TIGHT)
    np.testing.assert_allclose(lm.logits(RAGGED[0]), logits_of(model_of(family), RAGGED[0]), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("family", ["llama4_text", "deepseek_v4", "qwen4_text", "minimax_m3_vl_text"])
def test_such_models_compile_for_gpus(family, target):
    assert f"target: {target}" in tg.LanguageModel(model_of(family), target, "bf16").module.explain()


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
def test_a_simulated_gpu_generates(target):
    model, prompts = build("qwen3_moe", num_hidden_layers=1), prompts_of(5, 2)
    lm = tg.LanguageModel(
        model, target, device="simulator", cache_tokens=16, page_size=4, chunk_tokens=8, max_sequences=2
    )
    assert lm.generate(prompts, 2) == [greedy(model, prompt, 2) for prompt in prompts]


@pytest.mark.gpu
@pytest.mark.parametrize("executor", ["stream", "iree"])
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gpt_oss", "qwen3_moe", "qwen3_5_moe_text", "deepseek_v3"]
)
def test_a_gpu_generates(family, executor):
    model = model_of(family)
    with tg.LanguageModel(model, executor=executor, **TIGHT) as lm:
        assert lm.generate(RAGGED, 12) == [greedy(model, prompt, 12) for prompt in RAGGED]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "family", ["llama4_text", "deepseek_v32", "deepseek_v4", "qwen4_text", "minimax_m3_vl_text"]
)
@pytest.mark.skipif(not HAS_OUR_INDEXER, reason="it needs the hooks of Transformers 5.27")
def test_a_gpu_attends_to_chunks_and_to_chosen_keys(family):
    model = model_of(family)
    with tg.LanguageModel(model, **TIGHT) as lm:
        assert lm.generate(RAGGED, 12) == [greedy(model, prompt, 12) for prompt in RAGGED]


@pytest.mark.gpu(target="sm_90a")
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_hoppers_own_schedules_decode_as_they_prefill(family):
    widths = {"hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 256, "initializer_range": 0.04}
    linear = {"linear_key_head_dim": 128, "linear_value_head_dim": 128} if "5" in family else {}
    model, prompts = build(family, "cuda", **widths | linear).bfloat16(), prompts_of(300, 1, 70)
    with tg.LanguageModel(model) as lm:
        answers = lm.generate(prompts, 80, details=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = torch.from_numpy(logits_of(model.float(), prompt + answer.ids))[len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(80), answer.ids].numpy()
        assert np.median(abs(expected - answer.logprobs)) < 0.03  # a router's near ties may fall either way


def test_a_layer_that_cannot_be_bound_is_named():
    with pytest.raises(tg.CompileError, match=r"layers.0.mixer \(MambaMixer\)"):
        tg.LanguageModel(build("mamba", state_size=4), "cpu")


class Mixer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, torch.nn.Identity()

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.cumsum(1), "along the axis of tokens"),
        (lambda x: x - x.mean(1, keepdim=True), "tokens"),
        (lambda x: torch.nn.functional.pad(x, (0, 0, 1, -1)), "tokens"),
        (lambda x: x.roll(1, 1), "token"),
        (lambda x: x.flip(1), "token"),
        (lambda x: x + x[:, :1], "tokens"),
        (lambda x: x + torch.arange(x.shape[1])[:, None], "place in the input"),
        (lambda x: x / x.shape[1], "number of tokens"),
        (lambda x: (x @ x.mT).tril() @ x, "token"),
        (lambda x: x * 2 if x.shape[1] > 8 else x, "branches on the number of tokens"),
        (lambda x: torch.stack([x[:, t] for t in range(x.shape[1])], 1), "loops or branches"),
    ],
)
def test_an_op_that_mixes_tokens_is_refused_by_its_layer(function, cause):
    model = build("llama", num_hidden_layers=1)
    model.model.layers[0].mlp = Mixer(function)
    with pytest.raises(tg.CompileError, match=rf"model.layers.0.mlp \(Mixer\) .*\n.*{cause}"):
        tg.LanguageModel(model, "cpu")


def test_a_buffer_that_all_sequences_would_write_to_is_refused():
    model = build("llama", num_hidden_layers=1)
    model.model.layers[0].mlp = mixer = Mixer(None)
    mixer.register_buffer("calls", torch.zeros(1))
    mixer.forward = MethodType(lambda self, x: x + self.calls.add_(1), mixer)
    with pytest.raises(tg.CompileError, match=r"would share model\.layers\.0\.mlp\.calls"):
        tg.LanguageModel(model, "cpu")


@pytest.mark.slow
def test_longrope_keeps_to_the_context_in_which_sequences_are_independent():
    factors = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 24}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0} | factors
    model = build("llama", **OTHERS["llama"], max_position_embeddings=48, rope_parameters=rope)
    logits_of(model, prompts_of(40)[0])  # which leaves the long frequencies in the model
    lm, (prompt,) = tg.LanguageModel(model, "cpu", **TIGHT), prompts_of(20)
    assert lm.generate(prompt) == greedy(model, prompt, 4)
