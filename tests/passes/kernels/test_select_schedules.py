"""Which schedule takes which shape, and why."""

import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators import test_attention as dense
from tests.frontend.operators import test_linear_attention as linear
from tests.frontend.operators import test_moe as moe
from tests.frontend.operators import test_sparse_mla as mla
from tests.frontend.operators.test_sparse_mla import HOPPER, Attention, check
from tests.frontend.operators.test_sparse_mla_decode import PLAIN, V3, V4
from tests.passes.kernels.programs import edited, gemm_graph
from tests.support.checks import bf16, f32
from tests.support.passes import filecheck, run_pass
from tests.support.places import Interpreter, compiled, tile_stage
from tilegate.dialect import tile
from tilegate.tools.bench.calls import split_call

WIDE = Attention(64, 576, 512, 2048, bf16)
BARE = {"attn_sink": None, "topk_length": None}


def facts_of(inputs, operator="sparse_mla"):
    module = tile_stage(split_call(operator, inputs)[0])
    with module.context:
        (facts,) = (
            facts for facts in map(tile.kernel_facts, tile.kernels(module)) if "q" in facts["buffers"]
        )
        return facts


# Hand-written kernels take 64 or 128 heads, rows of 512 or 576 with 512 values, and either a
# topk up to 1024 or one of 2048 without sink or lengths. These lie on both sides of each limit.
@pytest.mark.parametrize(
    ("attention", "change", "schedule"),
    [
        (Attention(64, 512, 512, 512, bf16), {}, "hopper"),
        (Attention(128, 512, 512, 1024, bf16), {}, "hopper"),
        (Attention(128, 512, 512, 1025, bf16), {}, "hopper"),
        (WIDE, BARE, "hopper"),
        (WIDE, {"attn_sink": None}, "hopper"),
        (WIDE, {"topk_length": None}, "hopper"),
        (WIDE._replace(topk=2049), {}, "hopper"),
        (WIDE._replace(topk=1), {}, "hopper"),
        (HOPPER._replace(heads=129), {}, "hopper"),
        (HOPPER._replace(heads=33), {}, "hopper"),
        (HOPPER._replace(heads=32), {}, "hopper_few_heads"),
        (HOPPER._replace(heads=1, d_qk=512), {}, "hopper_few_heads"),
        (HOPPER._replace(d_v=576), {}, "portable"),
        (HOPPER._replace(d_qk=640), {}, "portable"),
        (HOPPER._replace(dtype=f32), {}, "portable"),
    ],
    ids=str,
)
def test_each_side_of_each_boundary_runs(attention, change, schedule):
    inputs = attention.inputs(1) | change
    assert facts_of(inputs)["schedule"] == schedule
    check(Interpreter(), inputs)


@pytest.mark.parametrize(
    ("decoding", "schedule"), [(PLAIN, "hopper"), (V3, "hopper_fp8"), (V4, "hopper_few_heads")], ids=str
)
def test_decoding_has_a_schedule_for_fp8_rows(decoding, schedule):
    assert facts_of(decoding.inputs(1), "sparse_mla_decode")["schedule"] == schedule


@pytest.mark.parametrize("rows", [32767, 32768])
def test_the_size_of_the_cache_changes_nothing(rows):
    check(Interpreter(), WIDE.inputs(1) | BARE | {"kv": np.resize(WIDE.inputs(1)["kv"], (rows, 1, 576))})


def test_both_questions_are_answered_with_reasons():
    assert facts_of(HOPPER._replace(heads=32).inputs(1))["why"][:2] == [
        "hopper can run, but should not: it would pad 32 heads to 64",
        "hopper_few_heads can run, and should",
    ]
    explanation = compiled(split_call("sparse_mla", HOPPER.inputs(1))[0], "cpu").explain()
    assert "hopper cannot run: cpu has no wgmma" in explanation
    assert "portable can run, and should" in explanation


@pytest.mark.parametrize(
    ("operator", "arguments", "hopper_kernels"),
    [
        ("moe", moe.HOPPER.inputs(1), 2),
        ("moe", moe.DEEP.inputs(1), 2),
        ("moe", moe.ODD.inputs(1), 0),
        ("linear_attention", linear.HOPPER.inputs([1]), 2),
        ("linear_attention", linear.OLMO.inputs([1]), 2),
        ("linear_attention", linear.ODD_F32.inputs([1]), 0),
        ("sparse_mla", mla.HOPPER.inputs(1), 1),
        ("sparse_mla", mla.HOPPER_512.inputs(1) | {"attn_sink": None, "topk_length": None}, 1),
        ("sparse_mla", mla.ODD.inputs(1), 0),
        ("attention", dense.SLIDING.inputs(1, 1, 1), 4),
        ("attention", dense.WIDE.inputs(1, 1, 1), 4),
        ("attention", dense.ODD.inputs(1, 1, 1), 0),
    ],
)
def test_hopper_shapes_take_the_hopper_schedules_and_odd_ones_do_not(operator, arguments, hopper_kernels):
    module = tile_stage(split_call(operator, arguments)[0])
    with module.context:
        schedules = [tile.kernel_facts(kernel)["schedule"] for kernel in tile.kernels(module)]
    assert schedules.count("hopper") == hopper_kernels, schedules


@pytest.mark.parametrize(("rows", "schedule"), [(128, "hopper"), (64, "hopper"), (32, "swapped")])
def test_pinned_rows_decide_a_gemms_schedule(rows, schedule):
    selected = run_pass("select-schedules", gemm_graph(tiling={"rows": rows}))
    filecheck(
        selected,
        f'CHECK: kernel.grouped_gemm{{{{.*}}}}schedule = "{schedule}", tiling = {{rows = {rows} : i64}}',
    )


def test_a_schedule_that_is_asked_for_stays_unless_it_cannot_run():
    decomposed = run_pass("decompose-operators", gemm_graph())
    asked = edited(decomposed, r"label = ", 'schedule = "portable", label = ')
    filecheck(run_pass("select-schedules", asked), 'CHECK: why = ["portable was asked for"]')
    with pytest.raises(
        tg.CompileError, match="the blackwell schedule cannot run grouped_gemm: sm_90a has no"
    ):
        run_pass("select-schedules", edited(decomposed, r"label = ", 'schedule = "blackwell", label = '))
