"""A compiled model's weights, files and stages."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import tilegate as tg
from tests.support.assemblers import check_ptx
from tilegate.compiler.report import facts
from tilegate.tools import cli

WORDS, WIDTH, LONGEST = 500, 64, 20
IDS = torch.arange(3, 10)[None]
WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["iree.compiler", "torch"]))
import numpy as np
import tilegate as tg

np.save(sys.argv[3], tg.load(sys.argv[1], weights=sys.argv[2])(np.arange(3, 10)[None]).astype("f4"))
"""


class Model(nn.Module):
    """Tied, transposed and unused weights, a buffer that no checkpoint holds, and an op in f64, for IREE."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.gain, self.unused = nn.Parameter(torch.rand(WIDTH)), nn.Parameter(torch.ones(3))
        self.mix = nn.Parameter(torch.randn(WIDTH, WIDTH).T / 8)
        self.register_buffer("positions", torch.randn(LONGEST, WIDTH), persistent=False)
        self.bfloat16()

    def forward(self, ids):
        x = self.embedding(ids) + self.positions[: ids.shape[1]]
        return self.head((x * (1 + self.gain.double()).to(x.dtype)) @ self.mix)


def assert_matches(logits, model, ids=IDS):
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(ids)
    assert (torch.as_tensor(logits).double() - expected).norm() < 1e-2 * expected.norm()


def compiled(model, target="cpu"):
    return tg.compile(model, tg.Spec((1, "T"), "i64"), target=target)


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture(scope="module")
def module(model):
    return compiled(model)


@pytest.fixture
def files(module, tmp_path):
    module.save(tmp_path / "model.vmfb", weights=tmp_path / "model.safetensors")
    return tmp_path / "model.vmfb", tmp_path / "model.safetensors"


def test_weights_are_read_where_they_lie_and_every_change_shows():
    model = Model()
    module, addresses = compiled(model), [weight.data_ptr() for weight in model.parameters()]
    assert_matches(module(IDS), model)
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    model.gain.data += 1  # `1 + gain` must not have been computed once and for all
    model.mix.data *= -1
    assert_matches(module(IDS), model)
    model.positions = model.positions * 3
    assert_matches(module(IDS), model)
    with pytest.raises(tg.InputError, match=r"got f32\[64\]; expected bf16\[64\]"):
        model.float()
        module(IDS)


def test_only_the_unaligned_weights_that_need_it_move_and_only_once():
    def misalign(weight):
        memory = weight.new_empty(weight.numel() + 12)[12:]
        weight.data = memory.as_strided(weight.shape, weight.stride()).copy_(weight.data)
        return weight.data_ptr()

    model = Model()
    gain, mix = misalign(model.gain), misalign(model.mix)
    module = compiled(model)
    with torch.inference_mode():
        assert_matches(module(IDS), model)
    assert (gain % 64, model.gain.data_ptr() % 64, model.mix.data_ptr()) == (24, 0, mix)
    moved = model.gain.data_ptr()
    model.gain.data += 1
    assert_matches(module(IDS), model)
    assert model.gain.data_ptr() == moved and not model.gain.is_inference()


def test_an_id_out_of_range_is_an_error(module):
    wild = torch.tensor([[-1, WORDS, 2**40, -(2**62), 5]])
    with pytest.raises(tg.InputError, match=rf"test_weights\.py:\d+: got the index .* of length {WORDS}"):
        module(wild)


def test_ids_may_be_int32_strided_unaligned_or_none(module, model):
    assert_matches(module(IDS.int()), model)
    assert_matches(module(torch.arange(3, 10).repeat_interleave(2)[None, ::2]), model)
    assert_matches(module(torch.arange(2, 10)[None, 1:]), model)
    assert module(IDS[:, :0]).shape == (1, 0, WORDS)


def test_a_wrong_batch_or_too_many_tokens_are_refused(module):
    with pytest.raises(tg.InputError, match=r"ids: got i64\[2, 7\]; expected i64\[1, T\]"):
        module(IDS.repeat(2, 1))
    with pytest.raises(tg.InputError, match=rf"got T = 21; expected T <= {LONGEST}"):
        module(IDS.repeat(1, 3))


def test_the_files_hold_code_and_weights_apart_under_the_models_keys(files, model):
    tensors = load_file(files[1])
    assert files[0].stat().st_size < model.embedding.weight.nbytes
    assert set(tensors) == {"embedding.weight", "gain", "mix", "positions"}
    assert torch.equal(tensors["mix"], model.mix)
    assert_matches(tg.load(files[0], weights=files[1])(IDS), model)
    tensors["head.weight"] = tensors.pop("embedding.weight")
    assert_matches(tg.load(files[0], weights=tensors)(IDS), model)


def test_fp8_bytes_booleans_and_plain_tensors_are_saved_too(tmp_path):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("narrow", torch.arange(4.0).to(torch.float8_e4m3fn))
            self.register_buffer("unsigned", torch.tensor([0, 1, 200, 255], dtype=torch.uint8))
            self.register_buffer("mask", torch.tensor([True, False, True, True]))
            self.plain = torch.tensor(2.0)

        def forward(self, x):
            return (x * self.narrow.float() + self.unsigned.float()) * self.mask + self.plain

    model, x, files = Mixed(), torch.ones(3, 4), (tmp_path / "mixed.vmfb", tmp_path / "mixed.safetensors")
    module = tg.compile(model, x, target="cpu")
    module.save(files[0], weights=files[1])
    assert torch.equal(tg.load(files[0], weights=files[1])(x), model(x))
    assert load_file(files[1])["unsigned"].dtype == torch.uint8
    assert [pane["name"] for pane in facts(module._pipeline, module._program.plan)["panes"]][-2:] == [
        "hal",
        "assembly",
    ]


def test_a_saved_model_runs_without_torch_or_the_compiler(files, model, tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *files, tmp_path / "logits.npy"], check=True)
    assert_matches(np.load(tmp_path / "logits.npy"), model)
    np.save(ids := tmp_path / "ids.npy", IDS.numpy())
    output = tmp_path / "logits.safetensors"
    assert (
        cli.main(list(map(str, ["run", files[0], "--weights", files[1], "--input", ids, "--output", output])))
        == 0
    )
    assert_matches(load_file(output)["result0"], model)


def test_missing_wrong_or_damaged_weights_are_named(files, model):
    with pytest.raises(tg.InputError, match="weights: got none; expected the 4 of this model"):
        tg.load(files[0])(IDS)
    with pytest.raises(tg.InputError, match=r"gain: got bf16\[3\]; expected bf16\[64\]"):
        tg.load(files[0], weights=load_file(files[1]) | {"gain": model.unused})
    files[1].write_bytes(files[1].read_bytes()[:-9])
    with pytest.raises(tg.InputError, match=r"cannot read .*model\.safetensors"):
        tg.load(files[0], weights=files[1])
    save_file({key: value.contiguous().clone() for key, value in model.state_dict().items()}, files[1])
    with pytest.raises(tg.InputError, match=r"model\.safetensors lacks 1 of .* such as positions"):
        tg.load(files[0], weights=files[1])


def test_a_model_without_weights_compiles_for_a_later_file(files, model, tmp_path):
    module = compiled(Model().to("meta"))
    with pytest.raises(tg.InputError, match="on meta"):
        module(IDS)
    module.save(tmp_path / "empty.vmfb")
    weights = load_file(files[1])
    assert_matches(
        tg.load(tmp_path / "empty.vmfb", weights=weights | {"head.weight": weights["embedding.weight"]})(IDS),
        model,
    )


@pytest.mark.parametrize("stage", ["graph", "hal"])
def test_a_stage_compiles_onward(module, model, files, stage, tmp_path):
    (tmp_path / "stage.mlir").write_text(module.ir(stage))
    tg.compile(tmp_path / "stage.mlir").save(files[0])
    assert_matches(tg.load(files[0], weights=files[1])(IDS), model)


def test_explain_and_asm_show_irees_kernels_beside_ours(model):
    module = compiled(model, "sm_90a")
    assert "compiled by: IREE" in module.explain() and "test_weights.py:" in module.explain()
    assert "wgmma" in module.asm() and "_dispatch_0_" in module.asm()
    check_ptx(module.asm(), "sm_90a")
    with pytest.raises(tg.InputError, match="IREE's code generator compiles"):
        tg.simulate(module, IDS)


def test_amd_targets_take_irees_kernels_too():
    assert "_dispatch_0_" in compiled(Model(), "gfx942").asm()
