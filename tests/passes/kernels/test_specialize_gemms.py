import pytest

import tilegate as tg
from tests.passes.kernels.programs import GEMM, check_meaning, gemm_graph, labels, moe_graph, tilings
from tests.support.passes import filecheck, run_pass
from tilegate.compiling import lower


def linear(rows, dtype="bf16", target="sm_90a"):
    specs = tg.Spec((rows, 64), dtype), tg.Spec((16, 64), dtype)
    return run_pass("specialize-gemms", lower(lambda x, w: x @ w.T, *specs, target=target, stage="graph"))


def test_a_dynamic_gemm_gets_a_variant_for_few_rows_that_takes_over_its_result():
    filecheck(
        linear("T"),
        """
        CHECK: %[[Y:[a-z0-9_]+]] = "kernel.grouped_gemm"{{.*}}label = "linear"{{.*}}only_if = "T > 16"
        CHECK-NEXT: , %[[Y]]){{.*}}label = "linear_few"{{.*}}only_if = "T <= 16", tiling = {rows = 16
    """,
    )


@pytest.mark.parametrize(
    ("arguments", "label"),
    [((16,), "linear_few"), ((17,), "linear"), (("T", "f32"), "linear"), (("T", "bf16", "cpu"), "linear")],
)
def test_a_variant_that_never_runs_or_gains_nothing_is_left_out(arguments, label):
    module = linear(*arguments)
    assert labels(module) == [label]
    assert "only_if" not in str(module)


def test_a_call_with_pins_has_one_variant():
    assert labels(run_pass("specialize-gemms", moe_graph(tiling={"band": 8})))[:2] == [
        "experts_up",
        "experts_down",
    ]


def test_split_k_leaves_the_epilogue_to_the_reduction():
    split = run_pass("specialize-gemms", gemm_graph(tiling={"splits": 2, "rows": 32, "depth": 64}))
    filecheck(
        split,
        """
        CHECK: "kernel.split_k_gemm"({{[^)]*}}) {covers_rest{{.*}}-> tensor<170x2x384xf32>
        CHECK-NEXT: "kernel.split_k_reduce"({{[^)]*}}) {activation = "swiglu"
    """,
    )
    assert list(tilings(split).values()) == [{"rows": 32, "depth": 64}, {"rows": 32}]
    check_meaning(split, "gated_gemm", GEMM)


@pytest.mark.parametrize(("target", "splits", "legal"), [("sm_90a", 9, 8), ("cpu", 2, 1)])
def test_too_many_splits_are_refused(target, splits, legal):
    with pytest.raises(
        tg.CompileError, match=f"(?s)got splits = {splits}.*nearest legal value is splits = {legal}"
    ):
        run_pass("specialize-gemms", gemm_graph(target, tiling={"splits": splits}))
