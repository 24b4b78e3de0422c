"""The instructions that lower-to-threads picks on NVIDIA's GPUs."""

import pytest

import tilegate as tg
from tests.lowering.programs import gram_matrix, to_threads, whole
from tests.support.passes import filecheck
from tests.support.tile_programs import module_of
from tilegate.dialect.ir.dtypes import bf16, f32, i32
from tilegate.dialect.tile import language as tl


def test_ampere_feeds_mma_sync_by_cp_async_and_ldmatrix():
    filecheck(to_threads(gram_matrix, "sm_80"), """
        CHECK-NOT: griddepcontrol
        CHECK: cp.async.cg.shared.global
        CHECK: nvvm.cp.async.wait.group 0
        CHECK: nvvm.barrier
        CHECK: nvvm.ldmatrix
        CHECK: nvvm.mma.sync
    """)  # fmt: skip


def test_hopper_fences_commits_and_waits_for_its_wgmmas():
    filecheck(to_threads(gram_matrix, "sm_90a"), """
        CHECK: nvvm.fence.proxy
        CHECK: nvvm.wgmma.fence.aligned
        CHECK-COUNT-4: wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16
        CHECK-NOT: mma_async
        CHECK: nvvm.wgmma.commit.group
        CHECK-NEXT: wgmma.wait_group.sync.aligned 0
    """)  # fmt: skip


def test_roles_are_branches_that_meet_at_mbarriers_after_a_prologue_that_may_start_early():
    def program(x, y):
        operand, loaded = tl.smem("x", (64, 64), bf16), tl.Channel("loaded")
        with tl.role("producer", warps=4):
            loaded.copy(0, whole(x), operand)
            loaded.commit(0)
        with tl.role("consumer", warps=4):
            loaded.wait(0)
            whole(y).store(tl.mma(operand, operand.T))

    filecheck(to_threads(program, "sm_90a"), """
        CHECK: tensormap.cp_fenceproxy
        CHECK: nvvm.mbarrier.init
        CHECK: griddepcontrol.wait
        CHECK: nvvm.barrier
        CHECK: cp.async.bulk.tensor.2d
        CHECK: mbarrier.arrive.expect_tx{{.*}} 8192;
        CHECK: end of role 1
        CHECK: } else {
        CHECK: mbarrier.try_wait.parity
        CHECK: wgmma.mma_async
        CHECK: end of role 2
    """)  # fmt: skip


@pytest.mark.parametrize(
    ("before", "condition", "may_be_constant"),
    [("mask", "data", True), ("data", "data", False), ("data", "counter", True)],
)
def test_an_operand_is_disguised_if_a_branch_may_leave_constants_in_it(before, condition, may_be_constant):
    """A counter is known while compiling if its loop runs just once."""

    def program(x, y):
        rhs = tl.staged("x", whole(x), bf16)
        triangle = (tl.iota(64, tl.ROWS) >= tl.iota(64, tl.COLUMNS)).to(bf16)
        for step in tl.loop(0, 1):
            lhs = tl.Variable(-triangle if before == "mask" else whole(x).load())
            with tl.when(x.read(0, 0) > 0.0 if condition == "data" else step == 0):
                lhs.set(triangle)
            whole(y).store(tl.mma(lhs, rhs.T))

    assert ("%ctaid.y" in to_threads(program, "sm_90a").get_asm()) == may_be_constant


def test_a_warp_reduces_integers_in_one_instruction_and_loads_narrow_rows_in_whole_vectors():
    def program(x, y):
        rows = x[tl.Span(0, 4), tl.Span(0, 256)].load().to(f32)
        y[tl.Span(0, 4), 0].store(tl.reduce("max", rows.to(i32), tl.COLUMNS))
        y[tl.Span(4, 4), 0].store(tl.reduce("sum", rows, tl.COLUMNS))
        y[tl.Span(8, 56), 0].store(0.0)
        y[tl.Span(0, 64), tl.Span(1, 64)].store(0.0)

    filecheck(to_threads(program, "sm_80"), "CHECK: llvm.load{{.*}}vector<8xbf16>\nCHECK: redux.sync.max.s32")


@pytest.mark.parametrize(
    ("start", "may_follow"),
    [
        (lambda x: tl.prefetch(whole(x)), True),
        (lambda x: tl.prefetch(x[tl.Span(x.read(0, 0).to(i32), 1), tl.Span(0, 64)]), False),
        (lambda x: tl.launch_dependents(), False),
    ],
    ids=["prefetches", "reads an input", "lets the next start"],
)
def test_a_first_launch_may_overlap_other_work_only_if_it_touches_nothing_before_its_wait(start, may_follow):
    def program(x, y):
        start(x)
        whole(y).store(1.0)

    module = module_of(program, {"x": "64,64:f32"}, {"y": "64,64:f32"}, target="sm_90a", settled=[0])
    (dispatch,) = tg.compile(module)._program.plan.dispatches
    assert dispatch.may_follow_anything == may_follow
