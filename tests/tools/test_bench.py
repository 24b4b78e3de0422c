"""What the benchmark checks and reports. No test here depends on how long anything takes."""

import argparse
import json
from dataclasses import replace

import pytest

import tilegate as tg
from tilegate import reference
from tilegate.tools import bench

torch = pytest.importorskip("torch")

from tilegate.tools.bench import (  # noqa: E402
    fused,
    generation,
    grid,
    linear_attention,
    models,
    moe,
    report,
    sparse_mla,
    suite,
    sweep,
    timing,
)
from tilegate.tools.bench.cases import Case  # noqa: E402
from tilegate.tools.bench.measure import Entry, Result, measure  # noqa: E402

MOE = moe.Moe(tokens=40, experts=6, top_k=2, hidden=128, intermediate=192)
DELTA_RULE = linear_attention.GatedDeltaRule(lengths=(70, 70, 70), key_heads=1, value_heads=2)
MLA = sparse_mla.SparseMla(tokens=3, rows=80, heads=8, d_qk=576, topk=70, dtype=torch.float32)


def run_command(*words):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args(["--device", "cpu", "--rounds", "2", *map(str, words)]))


@pytest.mark.parametrize("case", [MOE, DELTA_RULE, MLA], ids=lambda case: case.operator)
def test_tilegate_and_transformers_both_pass_the_check(case):
    pytest.importorskip("transformers")
    result = measure(case, "cpu", suite.CPU_PEERS[case.operator], rounds=1)
    assert {(entry.status, entry.reason) for entry in result.entries.values()} == {("ok", None)}
    assert result.ratio == result.entries["tilegate"].ms / result.entries[result.fastest_peer].ms


SMALL_LLAMA = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("case", "peer"),
    [
        (replace(fused.GPU_CASES["F3-1"], rows=5), fused.plain_copy),
        (models.Prefill("llama", SMALL_LLAMA, tokens=9, layers=1), models.transformers),
    ],
    ids=["fused", "layers"],
)
def test_compiled_cases_pass_the_check(case, peer):
    result = measure(case, "cpu", {"peer": peer}, rounds=1)
    assert {(entry.status, entry.reason) for entry in result.entries.values()} == {("ok", None)}


def test_each_contender_starts_from_the_same_pool():
    peers = {"again": lambda **arguments: lambda: tg.linear_attention_step(**arguments)}
    result = measure(linear_attention.GatedDeltaStep(batch=3, key_heads=1, value_heads=2), "cpu", peers, 1)
    assert [entry.status for entry in result.entries.values()] == ["ok", "ok"]


def test_absent_failing_and_wrong_peers_lose_nothing_and_set_no_ratio():
    def absent(**arguments):
        import no_such_library  # noqa: F401

    peers = {
        "absent": absent,
        "failed": lambda **arguments: lambda: 1 / 0,
        "wrong": lambda x, **arguments: lambda: x,
        "ok": lambda **arguments: lambda: torch.from_numpy(reference.moe(**arguments)),
    }
    result = measure(MOE, "cpu", peers, rounds=2)
    assert [result.entries[name].status for name in peers] == list(peers)
    assert result.is_right
    assert result.fastest_peer == "ok"


def test_cases_are_chosen_by_their_beginnings_and_saved_as_json(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(report, "CPU_CASES", {"G1": MOE, "L1": DELTA_RULE, "G2": MOE})
    assert run_command("g", "--no-peers", "--json", tmp_path / "out.json") == 0
    saved = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert list(saved) == ["G1", "G2"]
    assert [len(entry["samples_ms"]) for entry in saved["G1"]["entries"].values()] == [2]
    assert "GB/s" in capsys.readouterr().out
    with pytest.raises(tg.InputError, match="'M9' names no case; use G1, L1, G2"):
        run_command("M9")


def test_a_wrong_result_fails_the_run_even_outside_the_slice(monkeypatch, capsys):
    def moe(**arguments):
        return torch.from_numpy(reference.moe(**arguments)).index_fill(0, torch.tensor([1]), torch.nan)

    monkeypatch.setattr(report, "CPU_CASES", {"G1": MOE})
    monkeypatch.setattr(tg, "moe", moe)
    assert run_command("--no-peers") == 1
    assert "WRONG" in capsys.readouterr().out


def test_routing_tables_of_the_peers():
    ids = torch.tensor([[0, 2], [2, 3], [2, 0], [3, 2], [2, 0]], dtype=torch.int32)
    routing = moe.Routing.of(ids, experts=4, tile=4)
    assert routing.slot_of_pair.tolist() == [0, 4, 5, 12, 6, 1, 13, 7, 8, 2]
    assert routing.pair_of_slot.tolist() == [0, 5, 9, 10, 1, 2, 4, 7, 8, 10, 10, 10, 3, 6, 10, 10]
    assert routing.expert_of_slot.tolist() == [0, 0, 0, -1, 2, 2, 2, 2, 2, -1, -1, -1, 3, 3, -1, -1]
    assert routing.group_ends.tolist() == [4, 4, 12, 16]


@pytest.mark.parametrize(
    ("name", "amount", "unit"),
    [("M1", 2.336, "TFLOP/s"), ("L2", 0.424, "GB/s"), ("L4", 0.965, "GB/s"), ("G1", 0.6185, "TFLOP/s")],
)
def test_work_that_the_rates_divide_by(name, amount, unit):
    case = suite.GPU_CASES[name]
    arguments = case.arguments("meta") | {"ids": torch.arange(128)}
    assert case.work(arguments) == (pytest.approx(amount, rel=1e-3), unit)


@pytest.mark.slow
def test_a_quantised_model_is_checked_and_its_weights_are_weighed(monkeypatch):
    for name, tokens in {"_PROMPT": 8, "_SHORT": 2, "_LONG": 4, "_PREFILL": 16}.items():
        monkeypatch.setattr(generation, name, tokens)
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    experts = {"num_local_experts": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    case = generation.Generation("gpt_oss", sizes | experts, (1,), quantize={"*.experts": "mxfp4"})
    result = generation.measure(case, case.model("cpu"), rounds=1, with_kernels=False)
    assert result.is_right
    assert result.weight_bytes == pytest.approx(result.checkpoint_bytes, rel=0.01)
    assert any("weights take" in line for line in result.lines("T"))


def test_a_sweep_counts_ties_as_one_and_leaves_mxfp4_out():
    layers = [grid.Layer(group, "m", 1, lambda _: MOE, (1, 2, 3)) for group in ("moe", "mxfp4")]

    def result(ours, peer):
        return Result("", {"tilegate": Entry(False, ms=ours)}, "peer", peer and ours / peer)

    times = {"moe:m/1@1": (0.011, 0.01), "moe:m/1@2": (4, 1), "moe:m/1@3": (1, None), "mxfp4:m/1@1": (9, 1)}
    lines = [
        " ".join(line.split()) for line in sweep.summary(layers, {n: result(*ms) for n, ms in times.items()})
    ]
    assert lines[1:4] == [
        "moe 2 shapes 2.00 4.00",
        "mxfp4 1 shapes 9.00 9.00",
        "all but mxfp4 2 shapes 2.00 4.00",
    ]
    assert lines[4:6] == ["Slower on 1; the worst:", "moe:m/1@2 4.00 peer"]
    assert lines[6].endswith(": moe:m/1@3")


def test_every_shape_of_the_grid_has_limits_and_a_peer():
    for case in (case for layer in grid.LAYERS for case in layer.cases.values()):
        assert type(case).demand is not Case.demand
        assert suite.GPU_PEERS[case.peer_group]


def test_a_sweep_is_plotted(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        grid, "LAYERS", [grid.Layer("moe", "small", 2, lambda n: replace(MOE, tokens=n), (1, 40))]
    )
    with pytest.raises(tg.InputError, match="--plot: got"):
        run_command("--sweep", "--plot", tmp_path / "missing" / "sweep.svg")
    assert run_command("--sweep", "--plot", tmp_path / "sweep.svg") == 0
    assert "all but mxfp4     2 shapes" in capsys.readouterr().out
    assert all(text in (tmp_path / "sweep.svg").read_text() for text in ("moe:small/2", "compute limit"))


def test_a_launch_is_not_charged_for_its_wait_or_for_a_gap_before_it():
    spans = [("norm", 1, 11), ("gemm", 0, 10), ("copy", 15, 17)]
    assert timing.without_overlaps(spans) == [("gemm", 10), ("norm", 1), ("copy", 2)]
