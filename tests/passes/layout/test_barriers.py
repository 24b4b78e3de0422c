"""insert-barriers."""

import pytest

from tests.passes.layout.programs import (
    SQUARE,
    after,
    assert_meaning_survives,
    gram,
    inspect,
    is_positive,
    square,
)
from tests.support.passes import filecheck
from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import bf16, f32
from tilegate.dialect.ir.ops import walk
from tilegate.dialect.tile import language as tl

ORDERED = (tile.Store, tile.Copy, tile.Barrier, tile.TmaStoreWait, tile.Mma, tile.MmaWait, tile.Release)


def assert_order(program, expected, **options):
    """`expected` names the kernel's ops of the kinds above, and its loads from shared memory."""
    module = after("insert-barriers", program, **options)
    with module.context:
        ops = [
            op
            for op in walk(module)
            if isinstance(op, ORDERED) or (isinstance(op, tile.Load) and "smem" in str(op.source.type))
        ]
    assert " ".join(op.OPERATION_NAME.removeprefix("tile.") for op in ops) == expected
    assert_meaning_survives(module, program, **options)


def test_barriers_stand_only_between_accesses_that_overlap():
    def program(x, y):
        scratch = tl.smem("scratch", (64, 128), f32)
        scratch[:, :64].store(x[SQUARE].load())
        scratch[:, 64:].store(x[SQUARE].load())
        y[SQUARE].store(scratch[:, :64].load() + scratch[:, 64:].T.load())

    assert_order(program, "store store barrier load load store")


def test_matrices_that_the_plan_gave_the_same_bytes_are_kept_apart():
    def program(x, y):
        first, second = (tl.staged("x", square(x, step), bf16).T.load() for step in (0, 1))
        y[SQUARE].store(first + second)

    assert_order(program, "copy barrier load barrier copy barrier load store")


def test_an_iteration_overwrites_only_what_the_last_one_has_read():
    def program(x, y):
        scratch, acc = tl.smem("scratch", (64, 64), f32), tl.Variable(tl.zeros((64, 64)))
        for step in tl.loop(0, 3):
            scratch.store(square(x, step).load())
            acc += scratch.T.load()
        y[SQUARE].store(acc)

    assert_order(program, "barrier store barrier load store")


@pytest.mark.parametrize("column", [0, 1])
def test_a_barrier_under_a_condition_does_not_cover_what_follows_it(column):
    def program(x, y):
        staged, acc = tl.staged("x", x[SQUARE], bf16), tl.Variable(tl.zeros((64, 64)))
        with tl.when(is_positive(x, column)):
            acc.set(staged.T.load().to(f32))
        y[SQUARE].store(acc + staged.load().to(f32))

    assert_order(program, "copy barrier load barrier load store")


def test_a_condition_without_an_else_may_be_skipped_too():
    def program(x, y):
        staged = tl.staged("x", x[SQUARE], bf16)
        with tl.when(is_positive(x, 1)):
            y[SQUARE].store(staged.load())
        y[SQUARE].store(staged.T.load())

    assert_order(program, "copy barrier load store barrier load store")


def test_a_store_under_a_condition_is_waited_for_after_it():
    def program(x, y):
        staged = tl.staged("x", x[SQUARE], bf16)
        with tl.when(is_positive(x)):
            staged.store(square(x, 1).load())
        y[SQUARE].store(staged.T.load())

    assert_order(program, "copy barrier store barrier load store")


@pytest.mark.parametrize(
    ("target", "x", "waits_cp_async", "needs_proxy_fence"),
    [
        ("sm_80", "64,256:bf16", True, False),
        ("sm_90a", "64,256:bf16", True, True),
        ("sm_90a", "64,65:bf16", False, True),
    ],
)
def test_a_barrier_waits_for_cp_async_and_fences_what_wgmma_will_read(
    target, x, waits_cp_async, needs_proxy_fence
):
    def program(x, y):
        y[SQUARE].store(gram(x))

    module = after("insert-barriers", program, target, x=x)
    assert inspect(module, tile.Barrier, "waits_cp_async", "needs_proxy_fence") == [
        (waits_cp_async, needs_proxy_fence)
    ]
    assert_meaning_survives(module, program, x=x)


def test_an_asynchronous_mmas_operand_is_overwritten_once_every_warp_has_waited():
    def program(x, y):
        operand = tl.staged("x", x[SQUARE], bf16)
        (acc,) = tl.mma_wait(tl.mma(operand, operand.T, is_async=True))
        operand.store(acc)
        y[SQUARE].store(operand.T.load())

    assert_order(program, "copy barrier mma mma_wait barrier store barrier load store")


def test_a_tma_store_is_waited_for_before_its_source_changes_and_before_the_role_ends():
    def program(x, y):
        with tl.role("epilogue", warps=4):
            staging = tl.smem("staging", (64, 64), f32)
            for step in tl.loop(0, 2):
                staging.store(square(x, step).load())
                tl.copy(staging, square(y, step))

    assert_order(program, "tma_store_wait barrier store barrier copy tma_store_wait", y="64,128:f32")


def test_a_slot_is_released_only_once_a_tma_store_has_read_it():
    def program(x, y):
        ring, loaded = tl.Ring("x", 1, (64, 64), bf16), tl.Channel("loaded")
        with tl.role("producer", warps=4):
            for step in tl.loop(0, 2):
                with loaded.filling(step):
                    loaded.copy(step, square(x, step), ring[step])
        with tl.role("consumer", warps=4):
            for step in tl.loop(0, 2):
                loaded.wait(step)
                tl.copy(ring[step], square(y, step))
                loaded.release(step)

    assert_order(program, "copy copy tma_store_wait barrier release", y="64,128:bf16")


def test_a_channel_orders_its_own_copies():
    def program(x, y):
        slot, loaded = tl.smem("x", (64, 64), bf16), tl.Channel("loaded")
        with tl.role("both", warps=4):
            loaded.copy(0, x[SQUARE], slot)
            loaded.commit(0)
            loaded.wait(0)
            y[SQUARE].store(slot.load())

    module = after("insert-barriers", program)
    filecheck(module, "CHECK-NOT: tile.barrier")
    assert_meaning_survives(module, program)


def test_a_loop_that_only_reads_has_its_barrier_in_front():
    def program(x, y):
        scratch = tl.smem("scratch", (64, 64), f32)
        scratch.store(x[SQUARE].load())
        total = tl.Variable(tl.zeros((64, 64)))
        for _ in tl.loop(0, 3):
            total += scratch.T.load()
        y[SQUARE].store(total)

    module = after("insert-barriers", program)
    filecheck(module, "CHECK: tile.barrier\nCHECK: scf.for\nCHECK-NOT: tile.barrier")
    assert_meaning_survives(module, program)
