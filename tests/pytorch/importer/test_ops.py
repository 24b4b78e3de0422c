"""Plain torch modules, compiled whole: the ops that IREE lacks or gets wrong, and what is refused."""

import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tilegate as tg
from tilegate.compiling import open_pipeline

ROWS = tg.Spec(("T", 8), "f32")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arrays):
        return self.function(*arrays)


def compiled(function, *specs, device="cpu"):
    return tg.compile(Function(function), *specs, target="cpu" if device == "cpu" else None)


def graph_of(function, *specs):
    return open_pipeline(Function(function), specs, "cpu").text_at("graph")


def check(module, function, *arrays, device="cpu", tolerance=1e-4):
    """Against torch in float64."""
    expected = function(*(array.double() if array.is_floating_point() else array for array in arrays))
    actual = module(*(array.to(device) for array in arrays))
    torch.testing.assert_close(
        actual, expected, atol=tolerance, rtol=tolerance, check_dtype=False, check_device=False
    )


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_attention_is_ours_for_wide_grouped_and_padded_heads(device):
    def attend(q, k, keys):
        causal = functional.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True)
        padded = functional.scaled_dot_product_attention(q, k, k, keys[:, None, None], enable_gqa=True)
        return causal, padded

    specs = tg.Spec((1, 4, "T", 192), "f32"), tg.Spec((1, 2, "T", 192), "f32"), tg.Spec((1, "T"), "bool")
    module = compiled(attend, *specs, device=device)
    assert module.ir("graph").count('"tg.attention"') == 2
    for tokens in (1, 45):
        keys = torch.arange(tokens)[None] % 3 == 0
        check(module, attend, randn(1, 4, tokens, 192), randn(1, 2, tokens, 192), keys, device=device)


def test_attention_that_our_kernel_cannot_take_is_two_of_our_gemms(device):
    def attend(q, k):  # torch aligns a causal mask with the first key
        return functional.scaled_dot_product_attention(q, k, k, is_causal=True)

    module = compiled(
        attend, tg.Spec((1, 2, "T", 160), "f32"), tg.Spec((1, 2, "S", 160), "f32"), device=device
    )
    assert module.ir("graph").count('"tg.batched_matmul"') == 2
    assert "iree_linalg_ext.attention" not in module.ir("graph")
    check(module, attend, randn(1, 2, 5, 160), randn(1, 2, 19, 160), device=device)


def test_no_matmul_or_convolution_is_left_to_iree():
    def multiply(x, w, heads, taps):
        y = functional.linear(x, w, w[:, 0]) @ w + torch.addmm(x, x, w.T, alpha=2)
        y = torch.einsum("thd,hdc->thc", y.view(-1, 2, 4), heads).flatten(1)
        return functional.conv1d(y.T[None], taps, padding=3, groups=8)

    graph = graph_of(multiply, ROWS, randn(8, 8), randn(2, 4, 4), randn(8, 1, 4))
    assert (graph.count('"tg.linear"'), graph.count('"tg.batched_matmul"')) == (2, 2)
    assert not re.search(r"linalg\.\w*(matmul|conv)", graph)


def test_top_k_is_our_router_for_any_width(device):
    def choose(narrow, wide):
        values, ids = narrow.topk(8, sorted=False)
        return values.sum(1), ids.sum(1), *wide.topk(3, largest=False), narrow.argsort()

    module = compiled(choose, tg.Spec(("T", 256), "f32"), tg.Spec(("T", "S"), "f32"), device=device)
    assert "tg.call" not in module.ir("graph") and '"tg.top_k_indices"' in module.ir("graph")
    check(module, choose, randn(7, 256), randn(7, 2000), device=device)
    with pytest.raises(tg.InputError, match="got T = 7, S = 2; expected S >= 3"):
        module(randn(7, 256).to(device), randn(7, 2).to(device))


@pytest.mark.parametrize("width", [6, 1500])
def test_top_k_ranks_a_nan_above_infinity(width, device):
    def choose(x):
        return *x.topk(3), x[:, :6].topk(6, largest=False).indices

    x = -randn(1, width).abs()
    x[0, :4] = torch.tensor([torch.inf, -torch.inf, torch.nan, 7.0])
    results = compiled(choose, x, device=device)(x.to(device))
    torch.testing.assert_close(results, choose(x), equal_nan=True, check_device=False)


@pytest.mark.slow
def test_rarer_ops_along_a_dynamic_axis(device):
    def mixed(x, ordered):
        steps = x.diff(dim=1)[:, None, :, None].squeeze((1, 3))
        found = torch.searchsorted(ordered, x, right=True)
        few = x.new_ones(torch.sym_min(x.shape[0], 4))
        return (
            steps,
            (x > 0) & (x < 1),
            *x.cummax(1),
            *x.cummin(0),
            *x.sort(0),
            x.logcumsumexp(0),
            found,
            few,
            x.roll(3, 1),
            (found - 3).fmod(2),
        )

    module = compiled(mixed, ROWS, randn(5), device=device)
    for tokens in (2, 9):
        check(module, mixed, randn(tokens, 8), randn(5).sort().values, device=device)


def test_copies_along_two_dynamic_axes_reach_every_row(device):
    def regroup(x):
        parts = x.view(*x.shape[:2], 1, 160).split([16, 16, 64, 64], dim=3)
        return functional.pad(torch.cat([part.flatten(2) for part in parts[:3]], dim=2), (0, 0, 3, 3))

    module = compiled(regroup, tg.Spec(("B", "T", 160), "f32"), device=device)
    for shape in [(1, 150), (150, 1), (70, 70)]:
        check(module, regroup, randn(*shape, 160), device=device)


@pytest.mark.parametrize(("padding", "dilation"), [(3, 1), (0, 2), (5, 3)])
def test_a_short_convolution_of_joined_arrays_stores_no_joined_array(padding, dilation, device):
    def mix(a, b, taps, bias):
        joined = torch.cat([a, b[..., 8:]], dim=2).mT
        y = functional.silu(functional.conv1d(joined, taps, bias, 1, padding, dilation, 200)).mT
        return y[..., :72], y[..., 72:136] * 2, y[..., -64:]

    fixed = randn(200, 1, 4), randn(200)
    specs = tg.Spec(("B", "T", 72), "f32"), tg.Spec(("B", "T", 136), "f32")
    module = compiled(mix, *specs, *fixed, device=device)
    assert "x?x200x" not in module.ir("graph") and "tg.call" not in module.ir("graph")
    assert not re.search(r" i(1|32|64)\[", module.explain()), "shifted places are computed where needed"
    for shape in [(1, 9), (3, 70)]:
        check(module, mix, randn(*shape, 72), randn(*shape, 136), *fixed, device=device)


def look_into_slices(x, ids):
    """Each is a gather, of a source whose rows do not lie end to end."""
    rows = x[:, 1, 8:72]
    picked = (
        rows.index_select(0, ids),
        rows[ids],
        x[:, :, 3:70:2].gather(0, ids[:, None, None].expand(-1, 2, 30)),
    )
    return *picked, rows.flip(0), x[:, 1:, 5:8].flip(0, 2), x[1:, :1, 40:][:, :, ids]


SLICED = tg.Spec(("T", 3, 136), "f32"), tg.Spec(("N",), "i64")


def test_lookups_into_slices(device):
    module, ids = compiled(look_into_slices, *SLICED, device=device), torch.tensor([4, 0, 8, 3, 3])
    check(module, look_into_slices, randn(9, 3, 136), ids, device=device, tolerance=0)


def test_no_lookup_of_a_gpu_kernel_reads_a_slice():
    model = Function(lambda x, ids: x.double()[:, 1, 8:72][ids].float())  # f64 is left to IREE
    stage = open_pipeline(model, (tg.Spec((9, 3, 136), "f32"), SLICED[1]), "gfx950").text_at("hal")
    assert set(re.findall(r"tensor\.extract %.* : tensor<(.*)xf\d+>", stage)) == {"9x3x136"}


def test_indices_that_share_a_dynamic_axis(device):
    def pick(x, last):
        return x[torch.arange(x.shape[0], device=x.device), last], x[last, :, last], x[:, last - 3, -last]

    module = compiled(pick, tg.Spec(("B", "T", 8), "f32"), tg.Spec(("B",), "i64"), device=device)
    x, last = randn(5, 7, 8), torch.tensor([4, 0, -2, 2, 1])
    check(module, pick, x, last, device=device, tolerance=0)


def test_parts_that_overlap_or_span_two_concatenated_arrays_stay_right(device):
    def cut(a, b):
        across, twice, mixed = (torch.cat([a, b * k], dim=1).exp() for k in (1, 2, 3))
        promoted = torch.cat([a, (b > 0).int()], dim=1) * 0.5
        return across[:, 5:11], twice[:, :4], twice[:, 2:6], mixed[:, :8], mixed[:, ::2], promoted[:, 8:]

    check(compiled(cut, ROWS, ROWS, device=device), cut, randn(5, 8), randn(5, 8) / 2, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_copies_of_rows_that_no_vector_fits(dtype, device):
    def shift(x):
        heads = x.view(-1, 3, 343)
        return torch.cat([x[:, 1:129], x[:, 7:1016], x[:, 3:4]], dim=1), heads[..., 5:101]

    x = (8 * randn(37, 1029)).relu().round().to(dtype)
    check(compiled(shift, tg.Spec(("T", 1029), dtype), device=device), shift, x, device=device, tolerance=0)


def test_a_gpu_copies_sixteen_bytes_to_a_thread():
    module = tg.compile(Function(lambda x: x[:, 64:576]), tg.Spec(("T", 1024), "bf16"), target="sm_80")
    assert set(re.findall(r"(?:ld|st)\.global[.\w]*", module.asm())) == {
        "ld.global.v4.b32",
        "st.global.v4.b32",
    }


def test_no_index_looks_into_an_empty_axis():
    def look(x, ids):
        return x[ids], x.index_select(0, ids)

    module, ids = compiled(look, ROWS, tg.Spec(("N",), "i64")), torch.tensor([1, 0])
    check(module, look, randn(2, 8), ids)
    check(module, look, randn(0, 8), ids[:0])
    with pytest.raises(tg.InputError, match="got T = 0, N = 2; expected T >= 1"):
        module(randn(0, 8), ids)


@pytest.mark.parametrize(
    ("function", "least"),
    [
        (lambda x: x[:2] + 1, 2),
        (lambda x: x[-2:] + 1, 2),
        (lambda x: x[1] + 1, 2),
        (lambda x: x[-1] + 1, 1),
        (lambda x: x.diff(dim=0), 1),
        (lambda x: torch.cat([x[1:], x.new_ones(2, 8)]), 1),
        (lambda x: functional.pad(x, (0, 0, 3, 0))[: x.shape[0]] + 1, 0),
    ],
    ids=["head", "tail", "second", "last", "steps", "rest", "shift"],
)
def test_sizes_that_torch_never_considers_are_right_or_refused(function, least):
    module = compiled(function, ROWS)
    check(module, function, randn(least, 8))
    assert re.findall(r"only where: T >= (\d+)", module.explain()) == [str(least)] * bool(least)
    for tokens in range(least):
        with pytest.raises(tg.InputError, match=f"got T = {tokens}; expected T >= {least}"):
            module(randn(tokens, 8))


def test_a_size_may_divide_another():
    def share(x, y):
        return x.new_ones(4 * x.shape[0] // y.shape[0], 8) + y[:1]

    check(compiled(share, ROWS, tg.Spec(("S", 8), "f32")), share, randn(40, 8), randn(3, 8))


def test_the_graph_is_the_same_on_whatever_device_the_model_lies():
    def choose(x):
        ids = torch.arange(8, device=x.device, dtype=torch.int32)
        return torch.where(x > 0, ids, -1), torch.where(x > 1, x, -torch.inf), torch.ones_like(x)

    graphs = []
    for place in ("cpu", "meta"):
        (model := Function(choose)).register_buffer("anchor", torch.ones(1, device=place))
        graphs.append(str(open_pipeline(model, [ROWS], "cpu").module_at("graph")))
    assert graphs[0] == graphs[1]


def test_sixteen_bit_ops_compute_in_f32(device):
    def scale(x):
        return x * 0.22, x.cumsum(1)

    x = torch.linspace(1, 2, 600).bfloat16().view(1, 600)
    results = compiled(scale, x, device=device)(x.to(device))
    assert all(torch.equal(a.cpu(), b.bfloat16()) for a, b in zip(results, scale(x.float()), strict=True))


def test_an_operator_updates_an_argument_in_place_but_not_its_copies(device):
    def step(q, pool, other):
        before = pool.clone()
        o, _ = tg.linear_attention_step(q, q, q, pool)
        return o + tg.linear_attention_step(q, q, q, other.to(torch.float32, copy=True))[0], before

    q, pool, other = arrays = randn(2, 2, 16), randn(2, 2, 16, 16), randn(2, 2, 16, 16) + 1
    given = [array.clone().to(device) for array in arrays]
    y, before = compiled(step, *arrays, device=device)(*given)
    (o, after), (more, _) = (
        tg.reference.linear_attention_step(*[q.numpy()] * 3, state.clone().numpy()) for state in (pool, other)
    )
    for actual, expected in [(y, o + more), (before, pool), (given[1], after), (given[2], other)]:
        np.testing.assert_allclose(actual.cpu(), expected, atol=1e-4, rtol=1e-4)


def unsupported(x):
    return torch.special.bessel_j0(x.sin()) + 1


def crashing(x):
    return x.double()[:, 1:].scatter_add(1, x[:, 1:].long(), x.double()).float()


def sized_by_values(x):
    return x[x > 0]


def branching_on_values(x):
    return x if x.sum() > 0 else -x


def of_fixed_length(x):
    return x.view(13 * 8)


def random(x):
    return functional.dropout(x, 0.5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unsupported, "IREE cannot compile aten.special_bessel_j0"),
        (crashing, "IREE's compiler failed"),
        (sized_by_values, "depends on a tensor's values"),
        (branching_on_values, "tracing cannot follow"),
        (random, r"draws random numbers\n.*model\.eval\(\)"),
    ],
)
def test_what_cannot_be_compiled_is_reported_at_the_users_line(function, message):
    with pytest.raises(tg.CompileError, match=rf"test_ops\.py:\d+:.*{message}") as caught:
        compiled(function, ROWS)
    assert f":{function.__code__.co_firstlineno + 1}:" in str(caught.value)


def test_a_size_that_the_model_fixes_cannot_be_named():
    with pytest.raises(tg.CompileError, match="each named size must be free to vary"):
        compiled(of_fixed_length, ROWS)


def test_irees_own_tool_runs_a_model_that_needs_scratch_memory(tmp_path):
    model = nn.Sequential(nn.ZeroPad1d(1), nn.PReLU(init=0.5))
    tg.compile(model, tg.Spec(("T", 2), "f32"), target="cpu").save(tmp_path / "model.vmfb")
    command = [Path(sys.executable).with_name("iree-run-module"), f"--module={tmp_path / 'model.vmfb'}"]
    command += ["--device=local-task", "--function=main", "--input=1x2xf32=3 -4", "--input=1xf32=0.25"]
    assert "1x4xf32=[0 3 -1 0]" in subprocess.check_output(command, text=True)


def test_a_terminal_is_told_of_each_step(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TILEGATE_CACHE_DIR", "/dev/null")
    tg.compile(nn.ReLU(), ROWS, target="cpu")
    assert re.search(r"(?s)Compiling.*exporting.*build-host-program.*IREE and LLVM", terminal.getvalue())


def test_a_size_that_follows_from_another_is_checked_against_it():
    class Adding(nn.Module):
        def forward(self, x, y):
            return x + y[2:]

    module = tg.compile(Adding(), tg.Spec(("A",), "f32"), tg.Spec(("B",), "f32"), target="cpu")
    assert module(torch.ones(3), torch.ones(5)).tolist() == [2, 2, 2]
    with pytest.raises(tg.InputError, match=r"y: got f32\[4\]"):
        module(torch.ones(3), torch.ones(4))
    with pytest.raises(tg.CompileError, match=r"tensor a \(A\) must match .* \(B - 2\)"):
        tg.compile(Adding(), tg.Spec(("A", 1), "f32"), tg.Spec(("B", "AB"), "f32"), target="cpu")


def test_complex_rotations_become_real_arithmetic():
    class Rotating(nn.Module):
        def forward(self, x, angles):
            turns = (torch.polar(torch.ones_like(angles), angles) * 0.5).unsqueeze(1).to(x.device)
            pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
            return torch.view_as_real(pairs * turns[:, :, :4]).flatten(2)

    module = tg.compile(Rotating(), tg.Spec(("T", 3, 8), "f32"), tg.Spec(("T", 6), "f32"), target="cpu")
    x, angles = torch.randn(5, 3, 8), torch.randn(5, 6)
    torch.testing.assert_close(module(x, angles), Rotating()(x, angles))
    assert not module._program.plan.calls
