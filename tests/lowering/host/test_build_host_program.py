"""The commands that build-host-program records, and the buffers that it binds to them."""

import numpy as np
import pytest

import tilegate as tg
from tests.lowering.host.launches import module_with, result_of, saved_plan
from tests.lowering.programs import small_integers
from tests.support.passes import filecheck, run_pass
from tilegate.lowering.gpu.kernel import MOST_BINDINGS

CHAIN = [[0], [1]]
MANY_TEMPORARIES = [[number] for number in range(MOST_BINDINGS)] + [range(MOST_BINDINGS + 1)]


def test_launches_become_one_list_of_commands_on_the_callers_memory():
    after = run_pass("build-host-program", module_with(CHAIN))
    filecheck(after, """
        CHECK: util.func public @run
        CHECK: hal.buffer.subspan
        CHECK-NOT: alloc
        CHECK: stream.cmd.execute
        CHECK-NEXT: stream.cmd.dispatch @step1::@step1
        CHECK-NEXT: ro %
        CHECK-NEXT: rw %[[TEMPORARY:\\w+]][
        CHECK: stream.cmd.dispatch @step2::@step2
        CHECK-NEXT: ro %[[TEMPORARY]][
        CHECK-NOT: stream.cmd.execute
        CHECK: util.func public @main({{.*}}!hal.buffer_view
    """)  # fmt: skip
    module = tg.compile(after)
    for rows in (0, 5):
        x = small_integers((rows, 64), "f32")
        np.testing.assert_array_equal(module(x), result_of(CHAIN, x))


@pytest.mark.parametrize(("target", "has_dynamic_smem"), [("sm_80", True), ("gfx942", False)])
def test_a_gpu_kernel_becomes_an_executable_without_structured_control_flow(target, has_dynamic_smem):
    after = run_pass("build-host-program", module_with([[0]], target))
    filecheck(after, """
        CHECK: hal.executable.source private @step1
        CHECK: llvm.func @step1
        CHECK-NOT: scf.if
        CHECK: cf.cond_br
        CHECK-NOT: scf.if
        CHECK: hal.executable.export public @step1
        CHECK-NOT: @main
    """)  # fmt: skip
    assert ("workgroup_local_memory" in after.get_asm()) == has_dynamic_smem


def test_an_array_that_a_kernel_reads_twice_is_bound_once():
    after = run_pass("build-host-program", module_with([[0], [0, 1, 0]], "sm_80"))
    filecheck(
        after,
        "CHECK: llvm.func @step2(%arg0: !llvm.ptr<1>, %arg1: !llvm.ptr<1>, %arg2: !llvm.ptr<1>, %arg3: i32",
    )
    assert saved_plan(after).dispatches[1].buffers == [0, 2, 1]


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_arrays_beyond_the_limit_of_bindings_are_passed_by_address(target):
    plan = tg.compile(module_with(MANY_TEMPORARIES, target))._program.plan
    last = plan.dispatches[-1]
    assert [plan.buffers[number].name for number in last.addressed] == ["arg0", "step1.y"]
    assert len(last.buffers) == MOST_BINDINGS and plan.addressed == last.addressed


def test_more_arrays_than_constants_can_hold_are_refused():
    reads = [[number] for number in range(50)] + [range(51)]
    with pytest.raises(tg.CompileError, match="takes 52 arrays and 1 sizes, more than IREE passes"):
        run_pass("build-host-program", module_with(reads, "sm_80"))


@pytest.mark.gpu
@pytest.mark.parametrize("reads", [[[0], [0, 1, 0]], MANY_TEMPORARIES], ids=["repeated", "many"])
def test_merged_bindings_reach_the_same_arrays(reads):
    torch, module = pytest.importorskip("torch"), tg.compile(module_with(reads, "sm_80"))
    for step in range(4):  # the later ones are replays
        x = small_integers((3, 64), "f32") + step
        tensor = torch.from_numpy(x).cuda()
        for result in module(x), module(tensor).cpu(), module._program.run([tensor], 0)[0].cpu():
            np.testing.assert_array_equal(result, result_of(reads, x))
