import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators import test_sparse_mla
from tests.frontend.operators.test_gated_gemm import batches
from tests.passes.kernels.programs import (
    edited,
    gemm_graph,
    graph_of,
    tilings,
)
from tests.support.checks import RMS_LIMIT, assert_close, bf16
from tests.support.passes import run_pass
from tests.support.places import PLACES
from tilegate import reference
from tilegate.compiling import lower
from tilegate.dialect import tile
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels.gemm import GroupedGemm
from tilegate.dialect.targets import SM_90A
from tilegate.passes.kernels.tiling_space import TilingSpace


def chosen(pins, target="sm_90a"):
    return tilings(run_pass("choose-tilings", gemm_graph(target, tiling=pins)))["grouped_gemm"]


def smem_bytes(pins):
    module = lower(gemm_graph(tiling=pins), stage="layout")
    with module.context:
        return tile.kernel_facts(tile.kernels(module)[-1])["smem_bytes"]


@pytest.mark.parametrize("run", PLACES[1:])
@pytest.mark.parametrize(
    "pins", [{"rows": 32, "columns": 64}, {"rows": 64}, {"rows": 16, "depth": 64, "splits": 3}], ids=str
)
def test_a_pinned_tiling_gives_the_same_result(run, pins):
    inputs = batches((144, 328), bf16, 170, [90, 0, 65, 9]) | {"bias": np.ones((4, 144), bf16)}
    assert_close(
        *run("gated_gemm", **inputs, tiling=Pins(pins)), reference.gated_gemm(**inputs), RMS_LIMIT[bf16]
    )


class Pins(dict):
    def __hash__(self):
        return hash(tuple(self.items()))


def test_unpinned_entries_follow_from_the_pinned():
    assert (chosen({"columns": 128})["stages"], chosen({"columns": 64})["stages"]) == (4, 6)
    assert chosen({"stages": 6})["columns"] == 64


def test_the_legal_tilings_agree_with_the_pins_and_the_best_comes_first():
    module = run_pass("select-schedules", gemm_graph())
    with module.context:
        legal = list(TilingSpace(*find(module, GroupedGemm), SM_90A).legal({"columns": 64, "rows": 128}))
    assert legal[0] == chosen({"columns": 64, "cluster": 2})
    assert {tiling["columns"] for tiling in legal} == {64}
    assert {tiling["stages"] for tiling in legal} == {2, 3, 4, 5, 6}


@pytest.mark.parametrize("pins", [{"columns": 128}, {"columns": 64, "rows": 64, "cluster": 1}], ids=str)
def test_the_pipeline_gets_exactly_the_stages_that_the_planner_can_place(pins):
    deepest, shallower = (smem_bytes(pins | {"stages": chosen(pins)["stages"] - fewer}) for fewer in (0, 1))
    assert deepest <= SM_90A.smem_bytes < 2 * deepest - shallower


def test_a_smaller_sm_gets_a_smaller_tile():
    inputs = test_sparse_mla.HOPPER.inputs(1)
    large, small = (
        tilings(run_pass("choose-tilings", graph_of("sparse_mla", inputs, target)))["sparse_mla"]
        for target in ("gfx950", "gfx942")
    )
    assert (large["depth"], small["depth"]) == (576, 64)


@pytest.mark.parametrize(
    ("target", "pins", "rule", "advice"),
    [
        ("sm_90a", {"rows": 100}, "expected 16, 32, 64 or 128, since warps share", "rows = 128"),
        (
            "sm_90a",
            {"columns": 256},
            "expected 64 or 128, since .* at most 256 rows of weights",
            "columns = 128",
        ),
        ("sm_90a", {"columns": 128, "stages": 7}, "expected 2, 3 or 4, since .* 49168 B", "stages = 4"),
        (
            "sm_90a",
            {"rows": 16, "stages": 3},
            "this schedule has no such option",
            "pin rows, columns, warps or",
        ),
        (
            "gfx942",
            {"rows": 32, "depth": 256},
            "expected 64 or 128, since depth = 256 does not fit",
            "depth = 128",
        ),
    ],
)
def test_an_illegal_tiling_is_refused_with_its_rule_and_the_nearest_legal_value(target, pins, rule, advice):
    with pytest.raises(tg.CompileError, match=f"(?s){rule}.*{advice}"):
        chosen(pins, target)


def test_a_winner_that_is_no_launch_is_refused():
    winner = '{label = "grouped_gemm", occurrence = 1, tiling = {}, why = ""}'
    listed = edited(gemm_graph(), "tg.stage", f"tg.tuned = [{winner}], tg.stage")
    with pytest.raises(tg.CompileError, match="lists occurrence 1 of grouped_gemm, but there is no such"):
        run_pass("apply-tuning", listed)


@pytest.mark.parametrize(("rows", "columns"), [(1280, 256), (640, 128)])
def test_an_experts_tiles_are_the_cost_models_first(rows, columns):
    """With the fewer rows, the rules' 256 columns would leave half of the SMs idle."""
    specs = tg.Spec((rows, 4096), "bf16"), tg.Spec((2, 2560, 4096), "bf16"), tg.Spec((2,), "i32")
    graph = lower(lambda *arrays: tg.gated_gemm(*arrays, None), *specs, target="sm_90a", stage="graph")
    assert tilings(run_pass("choose-tilings", graph))["grouped_gemm"]["columns"] == columns
