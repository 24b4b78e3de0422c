"""Autotuning. Where a test needs a certain winner, the clock is replaced; none depends on real times."""

import re

import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators.test_paged_attention import Layer
from tests.support.checks import f32
from tilegate.compiler import tuning
from tilegate.dialect.tile import language as tl
from tilegate.frontend import eager
from tilegate.passes.kernels.winners import winners_of
from tilegate.passes.schedules.fused.schedule import FusedSchedule
from tilegate.passes.schedules.tiling import one_of
from tilegate.tools.bench.calls import split_call

X = np.random.default_rng(0).standard_normal((20, 32), np.float32)


def square(x):
    return x * x


def offer(monkeypatch, **entries):
    rules = {key: one_of(values, "the test says so") for key, values in entries.items()}
    monkeypatch.setattr(FusedSchedule, "rules", lambda schedule: rules)


def rows_of(program):
    return int(re.search(r"rows = (\d+)", program.plan.explanation)[1])


@pytest.fixture(scope="module")
def module():
    return tg.compile(square, tg.Spec(("T", 32), "f32"), target="cpu")


@pytest.fixture
def races(monkeypatch, tmp_path):
    """Fewer rows are faster. Records who took part in each race."""
    races = []

    def milliseconds(trial, programs):
        races.append(list(map(rows_of, programs)))
        return races[-1]

    monkeypatch.setattr(tuning.Trial, "milliseconds", milliseconds)
    offer(monkeypatch, rows=[128, 8, 0], columns=[32])  # no tile has 0 rows, so that one fails to compile
    monkeypatch.setenv("TILEGATE_CACHE_DIR", str(tmp_path / "cache"))
    return races


def test_the_fastest_legal_tiling_wins_and_the_cache_keeps_it(module, races, capsys, tmp_path):
    tuned = module.autotune(X)
    assert races == [[128, 8]]
    assert "2/2" in capsys.readouterr().err
    assert "why: autotuned among 2 of 3 tilings: 8 ms a call, against 128 ms" in tuned.explain()
    assert (rows_of(tuned._program), rows_of(module._program)) == (8, 256)
    np.testing.assert_array_equal(tuned(X), X * X)

    assert module.autotune(X[:17]).explain() == tuned.autotune(X).explain() == tuned.explain()
    assert len(races) == 1

    (tmp_path / "graph.mlir").write_text(tuned.ir("graph"))
    assert "autotuned" in tg.compile(tmp_path / "graph.mlir").explain()
    assert "autotuned" not in tg.compile(tmp_path / "graph.mlir", target="sm_80").explain()


def test_among_many_tilings_one_entry_is_decided_at_a_time(module, races, monkeypatch):
    offer(monkeypatch, rows=[128, 8], columns=[32, 16])
    monkeypatch.setattr(tuning, "FEW_TILINGS", 2)
    assert "autotuned among 3 of 4" in module.autotune(X).explain()
    assert races == [[128, 8], [128, 8, 8]]


def test_a_models_like_layers_are_tuned_together_on_its_weights(races, monkeypatch):
    torch = pytest.importorskip("torch")
    layers = [kind for _ in range(3) for kind in (torch.nn.Linear(32, 32, bias=False), torch.nn.Softmax(-1))]
    model, x = torch.nn.Sequential(*layers).requires_grad_(False), torch.from_numpy(X)
    monkeypatch.setattr(tuning.Trial, "milliseconds", lambda _, programs: [*range(len(programs), 0, -1)])
    tuned = tg.compile(model, tg.Spec(("T", 32), "f32"), target="cpu").autotune(x)
    with (graph := tuned._pipeline.first_module()).context:
        winners = [each for each in winners_of(graph) if each["label"].startswith("fused")]
    assert [(each["occurrence"], each["tiling"]["rows"]) for each in winners] == [(0, 8), (1, 8), (2, 8)]
    torch.testing.assert_close(tuned(x), model(x))


@pytest.mark.slow
def test_the_constant_of_a_split_is_tuned_too(races, monkeypatch):
    monkeypatch.setattr(tuning.Trial, "milliseconds", lambda _, programs: [*range(len(programs), 0, -1)])
    monkeypatch.setattr(tuning, "_offers", lambda *_: [])
    inputs = Layer(1, 1, 112, 16, 16, f32).inputs([(300, 1)])
    program, arrays = split_call("paged_attention", inputs)
    module = tg.compile(program, *arrays, target="cpu")
    tuned = module.autotune(*arrays)
    assert "_cores * 2" in module.ir("kernels") and "_cores * 2" not in tuned.ir("kernels")
    assert "blocks to an SM: 1, autotuned among 2" in tuned.explain()


def test_other_sizes_and_a_damaged_record_are_tuned_again(module, races):
    module.autotune(X)
    (record,) = tuning.cache.directory().glob("*.json")
    record.write_text(record.read_text().replace('"rows"', '"rowz"'))
    assert rows_of(module.autotune(X)._program) == 8
    module.autotune(X[:2])
    assert len(races) == 3


def test_a_tiling_with_a_wrong_result_cannot_win(module, races, monkeypatch, capsys):
    def program(schedule, x, y):
        rows = tl.Span(tl.block_id() * schedule.rows, schedule.rows), tl.Span(0, 32)
        y[rows].store(square(x[rows].load()) * (1.0 if schedule.rows == 128 else 1.001))

    monkeypatch.setattr(FusedSchedule, "program", program)
    assert rows_of(module.autotune(X)._program) == 128
    assert "{'rows': 8, 'columns': 32} gives another result" in capsys.readouterr().err


def test_the_environment_tunes_eager_calls_on_the_real_clock(monkeypatch):
    monkeypatch.setattr(eager, "_programs", {})
    monkeypatch.setenv("TILEGATE_AUTOTUNE", "1")
    np.testing.assert_array_equal(tg.route(X, 2)[0], tg.reference.route(X, 2)[0])
    (program,) = eager._programs.values()
    assert "autotuned among 2 of 2 tilings" in program.plan.explanation


def test_what_cannot_be_tuned_says_why(module, tmp_path):
    with pytest.raises(tg.InputError, match=r"x: got f32\[3, 5\]"):
        module.autotune(X[:3, :5])
    with pytest.raises(tg.InputError, match="got arrays on cpu for the target sm_80"):
        tg.compile(square, X, target="sm_80").autotune(X)
    module.save(tmp_path / "saved.vmfb")
    with pytest.raises(tg.InputError, match="holds no IR"):
        tg.load(tmp_path / "saved.vmfb").autotune(X)


@pytest.mark.gpu
def test_a_product_is_tuned_on_the_gpu(capsys):
    import torch

    x, w = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(512, 256), (128, 256)])
    tuned = tg.compile(lambda x, w: x @ w.T, x, w).autotune(x, w)
    assert int(re.search(r"autotuned among (\d+) of", tuned.explain())[1]) > 1
    assert "another result" not in capsys.readouterr().err
    exact = x.double() @ w.double().T
    assert (tuned(x, w).double() - exact).norm() < 4e-3 * exact.norm()


def test_a_model_is_tuned_around_irees_kernels_and_keeps_its_state(races):
    torch = pytest.importorskip("torch")

    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.taps = torch.nn.Parameter(torch.rand(1, 1, 3, 3) / 4, requires_grad=False)
            self.register_buffer("total", torch.zeros(1, 20, 32))

        def forward(self, x):
            for _ in range(2):
                x = torch.conv2d(x.tanh().view(1, 20, 32), self.taps, padding=1)
            self.total += x

    model = Layers()
    tuned = tg.compile(model, X, target="cpu").autotune(X)
    assert not model.total.any()
    assert set(re.findall(r"tiling: .*rows = (\d+)", tuned.explain())) == {"8"}
    tuned(X)
    ours = model.total.clone()
    model(torch.from_numpy(X))
    torch.testing.assert_close(ours * 2, model.total)
