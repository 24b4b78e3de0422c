"""The mainloop as one piece of PTX, over plain and packed rings."""

import pytest

import tilegate as tg
from tests.passes.layout.programs import SQUARE, after, assert_meaning_survives, kernel_of, pipelined
from tilegate.compiling import lower
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.pipeline import PackedPipeline

HEIGHTS = range(16, 65, 16)


def packed(rows, runs, **hints):
    """Multiplies 64 rows of x by `rows` of them, in a loop for each of the `runs` of items."""

    def program(x, y):
        buffers = dict.fromkeys(("left", "right"), ((64, 64), x.dtype))
        operands = PackedPipeline("operands", 2, buffers, tl.block_count() * rows, HEIGHTS)
        with tl.role("producer", warps=1, warpgroups=4) as warp, tl.when(warp == 0):
            for item in tl.loop(0, sum(runs)):
                with operands.produce(item) as stage:
                    stage.copy(x[tl.Span(0, 64), tl.Span(item * 8, 64)], "left")
                    stage.copy(x[tl.Span(item, 64), tl.Span(0, 64)], "right", **hints)
        with tl.role("consumer", warps=4):
            acc = tl.Variable(tl.zeros((64, 64)))
            for number, run in enumerate(runs):
                start = tl.block_count() * sum(runs[:number])
                for item in tl.loop(start, start + run):
                    with operands.consume(item) as stage:
                        acc.set(tl.mma(stage["left"], stage["right"].T, acc))
            y[SQUARE].store(tl.where(tl.iota(64, tl.COLUMNS) < rows, acc, 0.0))

    return program


def loops_of(program):
    return str(lower(kernel_of(program, "sm_90a"), stage="nvvm")).count("nounroll")


@pytest.mark.parametrize(("rows", "runs"), [(16, [7]), (48, [1, 0, 4]), (64, [3])])
def test_a_packed_ring_has_a_loop_for_each_height(rows, runs):
    program = packed(rows, runs)
    assert loops_of(program) >= len(HEIGHTS)
    assert_meaning_survives(after("count-arrivals", program), program)


@pytest.mark.parametrize(("stages", "loops"), [(3, 1), (1, 0)])
def test_an_item_is_released_late_only_if_the_next_has_another_slot(stages, loops):
    program = pipelined(stages, steps=4)
    assert loops_of(program) == loops
    assert_meaning_survives(after("count-arrivals", program), program)


def test_only_tma_can_fill_the_rows_that_may_be_missing():
    with pytest.raises(tg.CompileError, match="one plain TMA copy must fill"):
        after("count-arrivals", packed(16, [2], without_tma=True))
