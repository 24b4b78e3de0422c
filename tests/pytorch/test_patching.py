import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import tilegate as tg
from tests.pytorch.models import FAMILIES, HAS_OUR_INDEXER, OTHERS, build, padded_batch
from tilegate.pytorch import patch

pytestmark = pytest.mark.filterwarnings(f"error:{'' if HAS_OUR_INDEXER else '(?!.*Indexer)'}.*stays as it is")
OPERATORS = {
    "experts": {"Moe"},
    "linear_attn": {"LinearAttention", "LinearAttentionStep"},
    "self_attn": {"SparseMla"},
    "indexer": {"LightningIndexer"},
}
POOLING = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek_v4", "qwen4_text", "minimax_m3_vl_text")
]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)


@torch.no_grad()
def logits(model, device="cpu"):
    batch = padded_batch(device)
    return model(**batch, use_cache=False).logits[batch["attention_mask"].bool()]


def generated(model, device="cpu", **options):
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True} | options
    output = model.generate(**padded_batch(device), return_dict_in_generate=True, **options)
    return output.sequences, torch.stack(output.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_patched_model_matches_itself(family, device, operators_run):
    model = build(family)
    expected = logits(model), *generated(model)  # on the CPU, where nothing rounds to tf32

    changed = {name.rpartition(".")[2] for name in patch(model.to(device))}
    with torch.backends.cudnn.flags(enabled=False):
        actual = logits(model, device), *generated(model, device)

    assert changed == FAMILIES[family][1] - (set() if HAS_OUR_INDEXER else {"indexer"})
    operators = OPERATORS | ({"self_attn": {"Attention"}} if family == "deepseek_v3" else {})
    assert operators_run == set().union(*(operators[name] for name in changed))
    assert_close([tensor.cpu() for tensor in actual], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "deepseek_v32"])
def test_in_bf16_patching_costs_no_accuracy(family):
    """All experts and all rows are chosen, since rounding would otherwise change the choices."""
    model = build(family, num_experts_per_tok=4, index_topk=32).bfloat16()
    exact = logits(copy.deepcopy(model).float())
    before = logits(model).float()
    patch(model.cuda())
    after = logits(model, "cuda").float().cpu()
    assert (after - exact).norm() <= 1.5 * (before - exact).norm()


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v32", "deepseek_v3", *POOLING])
@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
def test_other_ways_to_generate(family, options):
    model = build(family, **OTHERS.get(family, {}))
    expected = generated(model, **options)
    patch(model)
    assert_close(generated(model, **options), expected)


def test_a_cache_can_roll_back_a_step():
    model, ids = build("qwen3_next"), padded_batch()["input_ids"][:1]
    patch(model)
    with torch.no_grad():
        cache = transformers.DynamicCache(config=model.config)
        cache.activate_past_recording()
        model(ids, cache=cache)
        first = model(ids[:, :1], cache=cache).logits
        cache.crop(-1)
        assert_close(model(ids[:, :1], cache=cache).logits, first)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@torch.no_grad()
def test_latent_attention_keeps_to_a_mask_that_is_not_causal(implementation, operators_run):
    model, ids = build("deepseek_v3", num_hidden_layers=1), padded_batch()["input_ids"][:1]
    model.set_attn_implementation(implementation)
    masks = [torch.zeros(1, 1, 21, 21), torch.full((1, 1, 21, 21), -1.0).triu(1)]
    expected = [model(ids, attention_mask=mask).logits for mask in masks]
    patch(model)
    assert_close([model(ids, attention_mask=mask).logits for mask in masks], expected)
    if implementation == "eager":
        assert model(ids, output_attentions=True).attentions[0].shape[2:] == (21, 21)
    assert not operators_run


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v3"])
@torch.no_grad()
def test_packed_sequences_stay_apart(family):
    model = build(family)
    ids = padded_batch()["input_ids"][:1]
    expected = torch.cat([model(part).logits for part in ids.split([15, 6], dim=1)], dim=1)
    patch(model)
    positions = torch.cat([torch.arange(15), torch.arange(6)])[None]
    packed = model(ids, position_ids=positions, cu_seq_lens_q=torch.tensor([0, 15, 21]), use_cache=False)
    assert_close(packed.logits, expected)


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v32"])
def test_weights_stay_where_they_are_and_other_models_as_they_were(family, operators_run):
    model = build(family)
    other = type(model)(model.config).eval()  # shares the very configuration object
    expected = logits(other)
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    patch(model)
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == addresses
    assert torch.equal(logits(other), expected)
    assert not operators_run


def test_transposed_weights_are_replaced_and_still_save_and_load(tmp_path):
    model = build("gpt_oss")
    experts = model.model.layers[0].mlp.experts
    expected, original = logits(model), weakref.ref(experts.gate_up_proj.untyped_storage())
    patch(model)
    gc.collect()
    assert original() is None

    model.save_pretrained(tmp_path)
    reloaded = type(model).from_pretrained(tmp_path)
    assert_close(logits(reloaded), expected)
    model.load_state_dict(reloaded.state_dict())
    assert_close(logits(model), expected)
    for weight in (experts.gate_up_proj, experts.half().down_proj):
        assert weight.mT.is_contiguous(), "every call would copy it"


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v32"])
def test_copies_are_patched_and_have_their_own_weights(family, operators_run):
    model = build(family)
    expected = logits(model)
    patch(model)
    torch.save(model, file := io.BytesIO())
    clones = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in model.parameters():
        parameter.detach().zero_()
    for clone in clones:
        assert patch(clone) == []
        assert_close(logits(clone), expected)
    assert len(operators_run) > 1


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v32"])
def test_a_patched_model_compiles_as_one_graph(family):
    model = build(family)
    expected, graphs = logits(model), []
    patch(model)
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(logits(compiled), expected)
    called = {node.args[0] for node in graphs[0].graph.nodes if node.target is tg.pytorch.library.call}
    assert called == set().union(*(OPERATORS[name] for name in FAMILIES[family][1])) - {"LinearAttentionStep"}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4_text", *POOLING])
def test_other_patched_models_compile_as_one_graph(family):
    expected = logits(model := build(family, **OTHERS.get(family, {})))
    patch(model)
    assert_close(logits(torch.compile(model, fullgraph=True, backend="eager")), expected)


def test_training_a_patched_model_fails_at_backward():
    model, ids = build("qwen3_next"), padded_batch()["input_ids"][:1]
    patch(model)
    cache = model(ids).cache
    loss = model(ids[:, :1], cache=cache).logits.sum()
    with pytest.raises(NotImplementedError, match=r"tg\.moe has no gradient"):
        loss.backward()


class Adapted(nn.Module):
    """Like PEFT's layers, it still shows the weight of the one inside."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight

    def forward(self, x):
        return self.base(x) + x[..., :1].tanh()


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def with_bias(linear):
    linear.bias = nn.Parameter(torch.linspace(-1, 1, linear.out_features))


ALTERATIONS = {
    "adapter": lambda attention, _: setattr(attention, "kv_b_proj", Adapted(attention.kv_b_proj)),
    "hook": lambda attention, _: attention.kv_b_proj.register_forward_hook(lambda _, x, y: y.tanh()),
    "pre-hook": lambda attention, _: attention.kv_b_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "forward": lambda attention, _: setattr(
        attention.kv_b_proj,
        "forward",
        lambda x: x.repeat(1, 1, 1, 9)[..., : attention.kv_b_proj.out_features],
    ),
    "bias": lambda attention, _: with_bias(attention.kv_b_proj),
    "parametrised": lambda attention, _: register_parametrization(attention.kv_b_proj, "weight", Doubled()),
    "indexer": lambda attention, _: setattr(attention.indexer, "wq_b", Adapted(attention.indexer.wq_b)),
    "parametrised experts": lambda _, experts: register_parametrization(experts, "down_proj", Doubled()),
    "activation": lambda _, experts: setattr(experts, "act_fn", nn.Tanh()),
    "hooked activation": lambda _, experts: experts.act_fn.register_forward_hook(lambda _, x, y: -y),
    "experts' forward": lambda _, experts: setattr(experts, "forward", lambda x, *_: x),
}


@pytest.mark.parametrize("alteration", ALTERATIONS)
def test_what_is_done_to_a_layer_counts_before_and_after_patching(alteration):
    plain, altered_first, patched_first = (build("deepseek_v32") for _ in range(3))
    before = logits(plain)
    patch(patched_first)
    for model in plain, altered_first, patched_first:
        layer = model.model.layers[1]
        ALTERATIONS[alteration](layer.self_attn, layer.mlp.experts)
    with warnings.catch_warnings(action="ignore"):
        patch(altered_first)
    expected = logits(plain)
    assert not torch.allclose(expected, before, atol=1e-2)
    assert_close([logits(altered_first), logits(patched_first)], [expected] * 2)


def test_a_model_generates_with_an_adapter_and_is_ours_again_without(operators_run):
    plain, model = (build("deepseek_v32", num_hidden_layers=1) for _ in range(2))
    patch(model)
    for each in plain, model:
        ALTERATIONS["adapter"](attention := each.model.layers[0].self_attn, None)
    assert_close(generated(model), generated(plain))
    assert "SparseMla" not in operators_run
    attention.kv_b_proj = attention.kv_b_proj.base
    logits(model)
    assert "SparseMla" in operators_run


@pytest.mark.slow
@pytest.mark.parametrize("family", ["beam", "ergo"])
def test_experts_that_cast_in_their_gate_or_normalise_their_output(family, operators_run):
    sizes = {"num_hidden_layers": 4, "head_dim": 16, "num_experts": 16, "moe_intermediate_size": 32}
    expected = logits(model := build(family, **sizes))
    patch(model)
    assert_close(logits(model), expected)
    assert operators_run == {"Moe"}


def test_nothing_to_replace():
    with pytest.raises(
        tg.InputError, match="got a LlamaForCausalLM with nothing to replace; expected one with"
    ):
        patch(build("llama"))
    with pytest.raises(tg.InputError, match=r"got a str; expected a torch\.nn\.Module"):
        patch("Qwen/Qwen3-30B-A3B")


def test_a_module_that_cannot_be_replaced_says_why():
    with pytest.raises(tg.InputError, match="MixtralExperts stays as it is: its gate cannot be traced"):
        patch(build("mixtral", hidden_act="mish"))
    with pytest.warns(UserWarning, match="Qwen3NextExperts stays as it is: its gate cannot be traced"):
        assert patch(build("qwen3_next", hidden_act="mish")) == ["model.layers.0.linear_attn"]
