"""Transformers models, compiled whole."""

import copy
import re

import pytest
import torch

import tilegate as tg
from tests.pytorch.models import VOCABULARY, build, padded_batch
from tilegate.compiling import open_pipeline

IDS, BATCH = [tg.Spec((1, "T"), "i64")], [tg.Spec(("B", "T"), "i64")] * 2


def target_of(device):
    return "cpu" if device == "cpu" else None


ORDINARY = ("elementwise", "constant", "iota", "view", "concatenate", "gather", "reduce", "scan")


def operators_in(graph):
    return set(re.findall(r'"tg\.(\w+)"', graph)) - {"call", "reshape", *ORDINARY}


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, atol=3e-4, rtol=3e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "operators"),
    [
        ("qwen3_next", {"head_dim": 256}, {"linear_attention", "attention", "moe", "route", "linear"}),
        (
            "deepseek_v32",
            {"num_hidden_layers": 1, "first_k_dense_replace": 0, "topk_group": 1},
            {"sparse_mla", "batched_matmul", "moe", "route", "linear"},
        ),
    ],
    ids=["qwen3_next", "deepseek_v32"],
)
@torch.no_grad()
def test_one_module_gives_the_logits_of_any_batch(family, changes, operators, device):
    model = build(family, **changes)
    plain = copy.deepcopy(model)
    module = tg.compile(model.to(device), *BATCH, target=target_of(device))

    assert operators <= operators_in(module.ir("graph")) and "code generator" not in module.explain()
    assert model.config._attn_implementation == plain.config._attn_implementation
    assert not any("forward" in vars(part) for part in model.modules())
    for shape in [(1, 1), (1, 2), (2, 37), (1, 150)]:
        ids = torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
        assert_close(module(ids.to(device), torch.ones_like(ids).to(device)), plain(ids).logits)
    batch, is_token = padded_batch(), padded_batch()["attention_mask"].bool()
    assert_close(module(*padded_batch(device).values()).cpu()[is_token], plain(**batch).logits[is_token])


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@torch.no_grad()
def test_a_model_on_the_host_runs_on_a_gpu_and_from_files(family, tmp_path):
    model, ids = build(family), torch.arange(2, 42)[None]
    expected, module = model(ids).logits, tg.compile(model, *IDS)
    module.save(tmp_path / "model.vmfb", weights=tmp_path / "model.safetensors")
    loaded = tg.load(tmp_path / "model.vmfb", weights=tmp_path / "model.safetensors")
    for compiled in (module, loaded):
        assert_close(compiled(ids), expected)
        assert_close(compiled(ids.cuda()), expected)
    assert module(ids[:, :0].cuda()).shape == (1, 0, VOCABULARY)


def test_layers_share_kernels_and_masks_become_options():
    """gpt-oss has sinks, transposed experts, and a window in every other layer."""
    model = build("gpt_oss", num_hidden_layers=3)
    pipeline = open_pipeline(model, IDS, "cpu")
    graph, tiles = pipeline.text_at("graph"), pipeline.text_at("tile")

    attentions = re.findall(r'"tg\.attention".*', graph)
    assert ["window = 8" in op for op in attentions] == [True, False, True]
    assert all("causal = true" in op and '"sinks"' in op and "key_mask" not in op for op in attentions)
    assert not re.search(r"tensor<[\dx]*\?x\?x", graph)  # nothing grows with the square of the length
    assert graph.count("axes = [0, 2, 1]") == 2 * 3
    launched = re.findall(r"kernel = @(\w+)", tiles)
    assert len({name for name in launched if name.startswith("attention")}) == 2
    assert len(set(launched)) < len(launched) / 2
    assert "tg.call" not in graph


def test_positions_that_may_pack_sequences_keep_their_mask():
    class WithPositions(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build("llama", num_hidden_layers=1)

        def forward(self, ids, positions):
            return self.model(ids, position_ids=positions).logits

    graph = open_pipeline(WithPositions(), IDS * 2, "cpu").text_at("graph")
    assert operators_in(graph) == {"linear", "batched_matmul"}
    assert "layers.0.self_attn (LlamaAttention): its mask says more than" in graph


@torch.no_grad()
def test_experts_that_stay_as_they_are_still_compile_and_are_named():
    model, ids = build("mixtral", hidden_act="mish"), torch.arange(2, 9)[None]
    module = tg.compile(model, *IDS, target="cpu")
    said = "model.layers.0.mlp.experts and 1 more (MixtralExperts): its gate cannot be traced"
    assert f"\nstays as it is: {said}" in module.explain()
    assert_close(module(ids), model(ids).logits)


@pytest.mark.slow
def test_a_layer_that_fixes_the_length_is_named():
    with pytest.raises(tg.CompileError, match=r"only T = 13\n +in backbone.layers.0.mixer \(MambaMixer\)"):
        tg.compile(build("mamba", state_size=4, num_hidden_layers=1), *IDS, target="cpu")


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_no_language_model_needs_irees_code_generator(family):
    """docs/families.md has more, in a slow test."""
    assert "tg.call" not in open_pipeline(build(family).bfloat16(), IDS, "cpu").text_at("graph")
