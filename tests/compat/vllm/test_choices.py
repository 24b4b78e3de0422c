"""The switch, and the layers that are left to vLLM."""

import logging
import os
import subprocess
import sys
from importlib import metadata

import pytest
from vllm import envs
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import tilegate as tg
from tests.compat.vllm.checkpoints import KDA
from tests.compat.vllm.serving import configured
from tilegate.compat import vllm as plugin
from tilegate.compat.vllm import choices


def test_until_it_is_asked_for_the_plugin_imports_nothing_of_vllm():
    program = """
import sys
from importlib.metadata import entry_points
entry_points(group="vllm.general_plugins")["tilegate"].load()()
assert not {"vllm", "torch"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TILEGATE_VLLM": ""}, check=True)


def test_compiled_graphs_are_keyed_by_the_switch(monkeypatch):
    plugin.register()
    plugin.register()
    with_all = envs.compile_factors()
    monkeypatch.setenv("TILEGATE_VLLM", "recurrent, moe")
    assert plugin.chosen_parts() == ["moe", "recurrent"]
    assert envs.compile_factors() != with_all


def test_a_wrong_setting_or_release_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "0.36.0")
    with pytest.raises(tg.InputError, match=r"got vLLM 0\.36\.0; expected 0\.35"):
        plugin.register()
    monkeypatch.setenv("TILEGATE_VLLM", "experts")
    with pytest.raises(tg.InputError, match="expected 0, 1 or some of moe,recurrent,sparse_mla"):
        plugin.register()


@pytest.fixture
def built(saved, caplog, monkeypatch):
    """A model without weights, and the plugin's log. vLLM may have no kernel for its experts here."""
    monkeypatch.setattr(choices, "_logged", set())

    def build(name, **options):
        with configured(saved(name)[0], **options) as config, caplog.at_level(logging.INFO, "vllm.tilegate"):
            monkeypatch.setattr(choices.logger, "handlers", [caplog.handler])
            monkeypatch.setattr(choices.logger, "propagate", False)
            with set_default_torch_dtype(config.model_config.dtype), skip_checkpoint_backend_selection():
                model = initialize_model(config)
        return model, [line for line in caplog.messages if line.startswith("tilegate")]

    return build


def test_each_kind_of_layer_is_logged_once(built):
    model, log = built("qwen3_next", enable_prefix_caching=True)
    assert log == [
        "tilegate takes model.layers.0.linear_attn and the layers like it (gated delta rule)",
        "tilegate takes model.layers.0.mlp.experts and the layers like it (unquantised experts)",
    ]
    assert model.model.layers[0].linear_attn.get_cache_checkpoint_alignment() is None


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"moe_backend": "triton"}, "--moe-backend is triton"),
        ({"enable_lora": True}, "LoRA is enabled"),
        (
            {
                "hf_overrides": {
                    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}
                }
            },
            "128 x 128",
        ),
    ],
)
def test_experts_that_are_left_get_vllms_own_method(built, options, reason):
    model, (line,) = built("qwen3_moe", **options)
    assert line.startswith("tilegate leaves model.layers.0.mlp.experts") and line.endswith(reason)
    assert type(model.model.layers[1].mlp.experts.routed_experts.quant_method).__module__.startswith("vllm.")


def test_a_recurrent_layer_that_is_left_keeps_its_checkpoints(built):
    model, (line,) = built("mamba2", hf_overrides={"hidden_act": "gelu"})
    assert line.endswith("(Mamba-2): its activation is gelu")
    assert model.backbone.layers[0].mixer.get_cache_checkpoint_alignment() == 1


def test_a_models_own_kind_of_layer_is_logged(built):
    _, log = built("kimi_linear", hf_overrides={"linear_attn_config": KDA | {"use_full_rank_gate": True}})
    assert log[0].endswith("(recurrent): KimiK3DeltaAttention is the model's own")
