"""The cache spares a model's import and its kernels, and never answers for a model that has changed."""

import pytest
import torch
from torch import nn

import tilegate as tg
from tilegate.lowering.iree import ptx
from tilegate.pytorch.importer import translation

X = torch.arange(32.0).reshape(4, 8) / 8
ROWS = tg.Spec(("T", 8), "f32")
SETTINGS = {"shift": 1.0, "longest": 100}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.scale = nn.Parameter(torch.rand(8), requires_grad=False), 2.0

    def forward(self, x):
        if x.shape[0] > SETTINGS["longest"]:
            return x
        return (x * self.gain).cumsum(1) * self.scale + SETTINGS["shift"] + torch.tensor([1.0] * 8)


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def test_a_model_with_other_weights_is_not_imported_again(monkeypatch):
    first, model = tg.compile(Layer(), ROWS, target="cpu"), Layer()
    imports = calls_of(monkeypatch, translation, "_translate")
    second = tg.compile(model, ROWS, target="cpu")
    assert not imports and second.ir("graph") == first.ir("graph")
    torch.testing.assert_close(second(X), model(X))


CHANGES = {
    "attribute": lambda model, patch: setattr(model, "scale", 3.0),
    "global": lambda model, patch: patch.setitem(SETTINGS, "shift", -1.0),
    "hook": lambda model, patch: model.register_forward_hook(lambda _, __, y: -y),
    "method": lambda model, patch: patch.setattr(torch.Tensor, "cumsum", torch.Tensor.cumprod),
    "type of a weight": lambda model, patch: model.half(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_compiled_again(monkeypatch, change):
    tg.compile(model := Layer(), ROWS, target="cpu")
    CHANGES[change](model, monkeypatch)
    torch.testing.assert_close(tg.compile(model, ROWS, target="cpu")(X), model(X))


def test_so_is_one_whose_branch_has_moved(monkeypatch):
    tg.compile(Layer(), ROWS, target="cpu")
    monkeypatch.setitem(SETTINGS, "longest", 20)
    with pytest.raises(tg.InputError, match="T <= 20"):
        tg.compile(Layer(), ROWS, target="cpu")(torch.ones(21, 8))


def test_models_share_their_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEGATE_CACHE_DIR", str(tmp_path))
    compiles = calls_of(monkeypatch, ptx, "_compile")
    first = tg.compile(nn.Softmax(1), ROWS, target="sm_80")
    second = tg.compile(nn.Sequential(nn.Linear(8, 8), nn.Softmax(1), nn.Linear(8, 8)), ROWS, target="sm_80")
    assert [len(kernels) for kernels, _ in compiles] == [1, len(second._program.ptx) - 1]
    assert first.asm() in second.asm()
