"""`torch.compile(model, backend="tilegate")`, and compiled modules under autograd."""

import copy
import pkgutil
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn

import tilegate as tg
from tilegate.compiler import building

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
BACKEND = pkgutil.resolve_name(PROJECT["entry-points"]["torch_dynamo_backends"]["tilegate"])


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], building.build
    monkeypatch.setattr(building, "build", lambda *given: calls.append(given) or build(*given))
    return calls


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.scale = nn.LayerNorm(16), nn.Linear(16, 32), 0.5
        self.down = nn.Parameter(torch.randn(16, 32).T)

    def forward(self, x):
        hidden = self.up(self.norm(x)).flatten(0, 1).relu() * self.scale
        return x + (hidden @ self.down).view(x.shape) / x.shape[1]


def test_one_program_takes_every_size_and_sees_new_weights(builds):
    model = Block().requires_grad_(False)
    compiled = torch.compile(model, backend=BACKEND, dynamic=True, fullgraph=True)
    for shape in (2, 5, 16), (3, 70, 16), (7, 4, 16):
        torch.testing.assert_close(compiled(x := torch.randn(shape)), model(x))
        model.down.mul_(0.9)
    assert len(builds) == 1
    model.scale = 3.0
    torch.testing.assert_close(compiled(x), model(x))


def test_numbers_views_and_graph_breaks():
    def function(x, count):
        y = x[:, 1:] * count
        if y.sum() > 0:
            y = y - torch.tensor([1.0, 2.0, 3.0])
        return y, x[1:].T, x.shape[0] * 2, None

    compiled = torch.compile(function, backend=BACKEND, dynamic=True)
    for rows, count in (5, 3), (6, 7), (6, -1):
        x = torch.rand(rows + 1, 4)[1:]
        got, expected = compiled(x, count), function(x, count)
        torch.testing.assert_close(got, expected)
        assert got[1].data_ptr() == expected[1].data_ptr()


def test_arguments_and_buffers_are_updated_in_place():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(8))

        def forward(self, cache, places, x):
            self.total += x.sum(0)
            cache[places] = x + self.total
            return cache

    theirs = copy.deepcopy(ours := Counting())
    compiled, caches = torch.compile(ours, backend=BACKEND), torch.zeros(2, 6, 2, 8)
    for places in torch.tensor([[0, 4], [2, 1]]):
        x, cache = torch.randn(2, 8), caches[0, :, 1]
        assert compiled(cache, places, x) is cache
        theirs(caches[1, :, 1], places, x)
    torch.testing.assert_close((caches[0], ours.total), (caches[1], theirs.total))


def test_sizes_that_must_be_equal_or_fixed_are_found_out():
    def function(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v).reshape(-1, 6)

    compiled = torch.compile(function, backend=BACKEND, dynamic=True)
    for queries, keys in (3, 5), (6, 7):
        q, k, v = (torch.randn(1, 2, tokens, 16) for tokens in (queries, keys, keys))
        torch._dynamo.mark_dynamic(v, 2)  # with a symbol of its own
        torch.testing.assert_close(compiled(q, k, v), function(q, k, v))


def test_our_operators_join_the_program(builds):
    def function(logits):
        ids, weights = tg.route(logits * 2, 2)
        return ids + 1, weights

    logits = torch.randn(5, 8)
    got = torch.compile(function, backend=BACKEND, fullgraph=True)(logits)
    assert len(builds) == 1
    torch.testing.assert_close(got, function(logits))


def test_what_cannot_be_compiled_is_refused_at_its_line():
    def function(x):
        return x + torch.rand_like(x)

    line = function.__code__.co_firstlineno + 1
    with pytest.raises(tg.CompileError, match=rf"test_backend.py:{line}: .*random"):
        torch.compile(function, backend=BACKEND)(torch.ones(3))


@pytest.mark.parametrize("way", ["torch.compile", "tg.compile"])
def test_forward_runs_on_tensors_that_need_gradients_and_backward_raises(way):
    model, x = Block(), torch.randn(2, 5, 16, requires_grad=True)
    compiled = (
        tg.compile(model, x, target="cpu") if way == "tg.compile" else torch.compile(model, backend=BACKEND)
    )
    torch.testing.assert_close(y := compiled(x), model(x))
    with pytest.raises(NotImplementedError, match="has no gradient"):
        (y.mul_(2).sum() + x.sum()).backward()
    with torch.no_grad():
        assert not compiled(x).requires_grad


def test_a_module_that_works_in_place_refuses_such_tensors_at_once():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(tg.InputError, match="input: got a tensor that requires a gradient"):
        tg.compile(nn.ReLU(inplace=True), x, target="cpu")(x)
