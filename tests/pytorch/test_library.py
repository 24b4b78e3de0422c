import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import tilegate as tg
from tests.pytorch.calls import CALLS, copies, draw, moe, prefill, step
from tilegate.pytorch import library

ARGUMENTS = draw("moe", 7)
each_call = pytest.mark.parametrize("name", CALLS)


class Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if op.namespace == "tilegate":
            self.call = op, arguments
        return op(*arguments, **(keywords or {}))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@each_call
def test_opcheck(name, device):
    with Recorder() as recorder:
        CALLS[name][0](*draw(name, 7, device))
    assert set(torch.library.opcheck(*recorder.call).values()) == {"SUCCESS"}


@each_call
def test_one_graph_serves_every_length(name, device):
    function = CALLS[name][0]
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((19, "default"), (23, "fail_on_recompile")):
        arguments = draw(name, tokens, device)
        expected = function(*(own := copies(arguments)))
        with torch.compiler.set_stance(stance):
            assert_same(compiled(*arguments), expected)
        assert_same(arguments, own)


def test_inductor_keeps_updates_in_order_and_a_snapshot_between_them(device):
    def two_steps(*arguments):
        first, pool = step(*arguments)
        return first, pool.clone(), step(*arguments[:-1], pool)[0]

    arguments = draw("step", 3, device)
    expected = two_steps(*(own := copies(arguments)))
    assert_same(torch.compile(two_steps, fullgraph=True)(*arguments), expected)
    assert_same(arguments, own)


def test_symbolic_tracing_keeps_the_default_scale():
    traced = make_fx(lambda *arguments: prefill(*arguments), tracing_mode="symbolic")(*draw("prefill", 19))
    arguments = draw("prefill", 23)
    assert_same(traced(*arguments), prefill(*arguments))


def test_an_exported_program_saves_and_loads(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x, w_gate_up, w_down, ids, weights):
            return moe(x, w_gate_up, w_down, ids, weights)

    tokens = {0: torch.export.Dim("T")}
    program = torch.export.export(
        Layer(), (*draw("moe", 7),), dynamic_shapes=[tokens, {}, {}, tokens, tokens]
    )
    assert "tilegate.moe" in str(program.graph)
    torch.export.save(program, tmp_path / "layer.pt2")
    arguments = draw("moe", 11)
    assert_same(torch.export.load(tmp_path / "layer.pt2").module()(*arguments), moe(*arguments))


def test_quantised_weights_compile():
    def layer(x, w_gate_up, w_down, ids, weights):
        w_down = tg.quantize(w_down, "mxfp4")
        return tg.moe(x, w_gate_up, w_down, ids, weights, activation="GeGLU", limit=7)

    with FakeTensorMode() as mode:
        x, w_gate_up, w_down, ids, weights = map(mode.from_tensor, ARGUMENTS)
        x, w_gate_up = x.bfloat16(), tg.quantize(w_gate_up, "mxfp4")
        y = torch.compile(layer, fullgraph=True, backend="eager")(x, w_gate_up, w_down, ids, weights)
    assert (y.shape, y.dtype) == (x.shape, torch.bfloat16)


def test_a_fake_call_rejects_what_a_real_one_does():
    with FakeTensorMode() as mode:
        x, *others = map(mode.from_tensor, ARGUMENTS)
        with pytest.raises(tg.InputError, match=r"w_gate_up: got .* with H = 63, from x"):
            moe(x[:, 1:], *others)
        with pytest.raises(tg.InputError, match=r"x: .*float64"):
            moe(x.double(), *others)


def test_a_plain_call_goes_round_the_dispatcher(monkeypatch):
    monkeypatch.delattr(library, "call")
    x, *others = draw("moe", 7)
    with torch.no_grad():
        assert_same(moe(x.clone().requires_grad_(), *others), moe(x, *others))


@pytest.mark.parametrize("name", ["moe", "prefill", "attention"])
@pytest.mark.parametrize("compiles", [False, True])
def test_backward_names_the_operator(name, compiles):
    function, arguments = CALLS[name][0], draw(name, 7)
    expected = function(*arguments)
    arguments[1].requires_grad_()
    results = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiles else function)(
        *arguments
    )
    assert_same(results, expected)
    with pytest.raises(NotImplementedError, match=r"tg\.\w+ has no gradient: tilegate is for inference"):
        results[-1].sum().backward()


def test_numpy_arrays_may_stand_beside_a_parameter():
    x, *others = draw("moe", 7)
    (y,) = moe(torch.nn.Parameter(x), *(tensor.numpy() for tensor in others))
    assert y.requires_grad
    assert_same(y, moe(x, *others)[0])


def test_an_update_refuses_a_gradient_before_it_writes():
    q, *others = draw("step", 3)
    before = copies(others)
    with pytest.raises(tg.InputError, match=r"q: got a tensor that requires a gradient.*torch\.no_grad"):
        step(q.requires_grad_(), *others)
    assert_same(others, before)


def test_forward_mode_is_refused():
    x, *others = draw("moe", 7)
    with pytest.raises(tg.InputError, match="x: got a tensor with a tangent"):
        torch.func.jvp(lambda x: moe(x, *others), (x,), (x,))


def _other_operators(x, w, lengths, cache, q, pool):
    """Outside the patched models' calls, and with every way to update in place."""
    ids, _ = tg.route(x, 2, "deepseek_v3", bias=x[0])
    h = tg.gated_gemm(x, w, lengths[:4], route_map=ids.flatten())
    tg.write_mla_cache(cache, x, lengths)
    indices = tg.top_k_indices(x, 8, lengths)
    out, lse = tg.sparse_mla_decode(q[:, None], cache, indices[:, None], 0.5, 32)
    scores = tg.lightning_scores(q, x, q[..., 0])
    o, state, _ = tg.linear_attention(
        q, q, q, checkpoints=pool, checkpoint_starts=lengths[:1], checkpoint_every=64
    )
    return ids, h, out, lse, scores, o, state


def other_arguments(tokens):
    lengths = torch.ones(tokens, dtype=torch.int32)
    shapes = (tokens, 64), (4, 32, 64), (3, 16, 1, 64), (tokens, 2, 64), (5, 2, 64, 64)
    x, w, cache, q, pool = map(torch.randn, shapes)
    return x, w, lengths, cache, q, pool


def test_the_other_operators_have_fake_implementations():
    with FakeTensorMode():
        results = torch.compile(_other_operators, fullgraph=True, backend="eager")(*other_arguments(7))
    shapes = [(7, 2), (14, 16), (7, 1, 2, 32), (7, 2, 1), (7, 7), (7, 2, 64), (1, 2, 64, 64)]
    assert [result.shape for result in results] == shapes
    assert [result.dtype for result in results] == [torch.int32] + [torch.float32] * 6
