import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators import test_attention, test_linear_attention, test_sparse_mla
from tests.passes.kernels.programs import GEMM, edited, gemm_graph, graph_of
from tests.support.passes import filecheck, run_pass
from tilegate.compiling import lower
from tilegate.simulator.tile import interpret

MLA = "sparse_mla", test_sparse_mla.HOPPER.inputs(1)
DELTA_RULE = "linear_attention", test_linear_attention.HOPPER.inputs([1])


def test_equal_ops_share_one_kernel_and_see_their_arrays_through_views():
    w = np.tri(8, dtype=np.float32)
    graph = lower(lambda a, w: a @ w.T @ w.T, tg.Spec(("T", 8), "f32"), w, target="cpu", stage="graph")
    applied = run_pass("apply-schedules", graph)
    filecheck(
        applied,
        """
        CHECK: func.func @linear({{.*}}memref<1x8x8xf32>
        CHECK-NOT: func.func @linear
        CHECK-COUNT-2: "tile.launch"{{.*}}kernel = @linear
    """,
    )
    a = np.arange(40, dtype=np.float32).reshape(5, 8)
    np.testing.assert_array_equal(interpret(applied, a, w), [a @ w.T @ w.T])


@pytest.mark.parametrize(
    ("call", "old", "new", "effect"),
    [
        (
            ("sparse_mla", test_sparse_mla.FEW_HEADS.inputs(1)),
            r"stages = \d+",
            "stages = 4",
            "memref<4x64x192x",
        ),
        (DELTA_RULE, r"(linear_attention.*columns = )128", r"\g<1>64", "memref<6x32x64xbf16"),
        (
            ("attention", test_attention.SLIDING.inputs(1, 1, 1)),
            "keys = 128",
            "keys = 96",
            "memref<2x96x128x",
        ),
    ],
)
def test_an_edited_tiling_takes_effect(call, old, new, effect):
    kernels = lower(graph_of(*call), stage="kernels")
    assert effect not in str(run_pass("apply-schedules", kernels))
    assert effect in str(run_pass("apply-schedules", edited(kernels, old, new)))


@pytest.mark.parametrize(
    ("call", "old", "new", "message"),
    [
        (MLA, "slots = 64", "slots = 32", "got slots = 32; expected 64, since .*value is slots = 64"),
        (MLA, "heads = 64", 'heads = "all"', "got heads = 'all'; expected 64"),
        (
            MLA,
            "heads = 64",
            "warps = 8",
            "got warps = 8; this schedule has no such option.*pin heads, slots or prefetches",
        ),
        (DELTA_RULE, "chunk = 64", "chunk = 32", "got chunk = 32; expected 64, since .*value is chunk = 64"),
        (("gated_gemm", GEMM), r"\brows = 128", "rows = 64", "expected 128, since route-experts has built"),
    ],
)
def test_an_illegal_edit_is_refused_with_a_legal_value(call, old, new, message):
    with pytest.raises(tg.CompileError, match=f"(?s){message}"):
        run_pass("apply-schedules", edited(lower(graph_of(*call), stage="kernels"), old, new))


def test_an_entry_that_an_edit_removes_is_derived_again():
    kernels = edited(
        lower(gemm_graph(tiling={"columns": 128}), stage="kernels"),
        r"columns = 128(.*), stages = \d+ : i64",
        r"columns = 64\1",
    )
    kernels = edited(kernels, r", staged = \d+ : i64", "")
    filecheck(run_pass("apply-schedules", kernels), "CHECK: columns = 64{{.*}}staged = 64 : i64, stages = 6")


def test_ops_that_differ_only_in_their_symbols_share_one_kernel():
    module = tg.compile(
        lambda x, y: (x @ x.T, y @ y.T), *(tg.Spec((n, 8), "f32") for n in "TK"), target="cpu"
    )
    assert len({dispatch.kernel for dispatch in module._program.plan.dispatches}) == 1
    x, y = np.arange(24, dtype=np.float32).reshape(3, 8), np.arange(40, dtype=np.float32).reshape(5, 8)
    assert all(map(np.array_equal, module(x, y), (x @ x.T, y @ y.T)))
