from pathlib import Path

import pytest

import tilegate as tg
from tests.passes.kernels.programs import edited, gemm_graph
from tests.support.passes import run_pass
from tilegate.compiler.sources import parse_file
from tilegate.compiling import lower
from tilegate.passes.kernels.winners import launches_of, winners_of

FILES = sorted((Path(__file__).parent / "data").glob("tuned-*.mlir"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_graph_that_release_0_1_tuned_keeps_its_tilings(file):
    """Every GEMM has a winner, whose `why` is the label that its launch had in that release."""
    graph = parse_file(file)
    with graph.context:
        winners = winners_of(graph)
    module = run_pass("apply-tuning", graph)
    with module.context:
        gemms = [op for op in launches_of(module).values() if "w" in op.names and "dtype" in op.options]
        assert 3 < len(gemms) <= len(winners) <= len(gemms) + 2  # those of an unused result come first
        for op, winner in zip(gemms, winners[-len(gemms) :], strict=True):
            assert op.why[-1] == winner["why"] == op.label.replace("_reduce", "_finish")
            assert op.tiling == op.tiling | {k: v for k, v in winner["tiling"].items() if k in op.tiling}


def test_a_number_that_is_no_launch_is_refused():
    listed = edited(gemm_graph(), "tg.stage", 'tg.tuned = [{kernel = 2, tiling = {}, why = ""}], tg.stage')
    with pytest.raises(tg.CompileError, match=r"tg\.tuned lists kernel 2, but there are 2"):
        run_pass("apply-tuning", listed)


def test_quantised_weights_keep_the_schedule_that_their_winner_is_for():
    w = tg.Quantized("mxfp4", tg.Spec((128, 64), "bytes"), tg.Spec((128, 4), "bytes"))
    graph = lower(lambda x, w: x @ w.T, tg.Spec((100, 128), "bf16"), w, target="sm_90a", stage="graph")
    winner = 'tg.tuned = [{kernel = 0, tiling = {columns = 128, depth = 64, warps = 8}, why = ""}]'
    text = str(run_pass("apply-tuning", edited(graph, "tg.stage", f"{winner}, tg.stage")))
    assert 'schedule = "swapped"' in text
    assert "warps = 8" in text
