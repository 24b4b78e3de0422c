import pytest

import tilegate as tg
from tests.frontend.operators.test_moe import Layer
from tests.passes.kernels.programs import (
    GEMM,
    LAYER,
    check_meaning,
    edited,
    gemm_graph,
    graph_of,
    labels,
    moe_graph,
)
from tests.support.checks import bf16
from tests.support.passes import filecheck, run_pass
from tilegate.compiling import lower

SORT = ["count_pairs", "sum_counts", "plan_tiles", "place_pairs"]


def test_each_variant_has_one_table_under_its_own_guard_which_both_gemms_share():
    routed = run_pass("route-experts", moe_graph())
    assert labels(routed)[:6] == [*SORT, "sort_pairs", "plan_tiles_few"]
    filecheck(
        routed,
        """
        CHECK: %[[MANY:[a-z0-9_]+]]:3 = "kernel.plan_tiles"{{.*}}only_if = "T > 72"{{.*}}tile_rows = 128
        CHECK: %[[FEW:[a-z0-9_]+]]:3 = "kernel.plan_tiles"{{.*}}"T > 16 and T <= 72"{{.*}}tile_rows = 32
        CHECK: %[[MANY]]#1, %[[MANY]]#2{{.*}}"experts_up"
        CHECK-NEXT: %[[FEW]]#1, %[[FEW]]#2{{.*}}"experts_up_few"
        CHECK-NEXT: %[[MANY]]#1, %[[MANY]]#2{{.*}}"experts_down"
        CHECK-NEXT: %[[FEW]]#1, %[[FEW]]#2{{.*}}"experts_down_few"
    """,
    )


@pytest.mark.parametrize("tokens", [3, 70])
def test_an_expert_may_have_no_tokens(tokens):
    inputs = LAYER.inputs(tokens)
    inputs["ids"][inputs["ids"] == 2] = 5
    check_meaning(run_pass("route-experts", moe_graph()), "moe", inputs)


def test_the_tables_follow_an_edit_of_one_gemms_rows():
    routed = run_pass(
        "route-experts", edited(run_pass("choose-tilings", moe_graph()), "rows = 128", "rows = 64")
    )
    filecheck(
        routed,
        """
        CHECK: "kernel.plan_tiles"{{.*}}tile_rows = 64
        CHECK: "kernel.plan_tiles"{{.*}}tile_rows = 128
    """,
    )
    check_meaning(routed, "moe", LAYER.inputs(70))


def test_rows_that_are_sorted_already_need_only_their_tiles():
    routed = run_pass("route-experts", gemm_graph())
    assert labels(routed) == ["plan_tiles", "grouped_gemm"]
    check_meaning(routed, "gated_gemm", GEMM)


def test_a_dense_gemm_needs_no_table():
    specs = tg.Spec((32, 64), "bf16"), tg.Spec((32, 64), "bf16")
    dense = lower(lambda x, w: x @ w.T, *specs, target="sm_90a", stage="graph")
    assert labels(run_pass("route-experts", dense)) == ["linear"]


@pytest.mark.parametrize("experts", [1, 7, 256])
def test_the_one_launch_sort_keeps_neighbouring_experts_counts_apart(experts):
    inputs = Layer(experts, 1, 16, 16, bf16).inputs(min(16 * experts, 600))
    inputs["ids"][::2] = experts // 2
    module = run_pass("route-experts", graph_of("moe", inputs))
    assert "sort_pairs" in labels(module)
    check_meaning(module, "moe", inputs)


@pytest.mark.parametrize(("target", "prefetches"), [("sm_90a", True), ("sm_80", False)])
def test_the_sort_of_few_tokens_prefetches_from_hopper_on(target, prefetches):
    module = run_pass("route-experts", graph_of("moe", LAYER.inputs(20), target=target))
    (sort,) = (line for line in str(module).splitlines() if '"kernel.sort_pairs"' in line)
    assert ('"w"' in sort) == prefetches
    check_meaning(module, "moe", LAYER.inputs(20))
