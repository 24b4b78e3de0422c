"""The proxy fences that count-arrivals puts on releases."""

import pytest

from tests.passes.layout.programs import SQUARE, after, assert_meaning_survives, inspect, is_positive, square
from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import bf16, f32
from tilegate.dialect.tile import language as tl


def consuming(read, is_used_first, window_of=square):
    def program(x, y):
        slot, loaded = tl.smem("x", (64, 64), bf16), tl.Channel("loaded")
        with tl.role("producer", warps=4):
            for item in tl.loop(0, 3):
                with loaded.filling(item):
                    loaded.copy(item, window_of(x, item), slot)
        with tl.role("consumer", warps=4):
            for item in tl.loop(0, 3):
                loaded.wait(item)
                value = read(x, slot)
                if not is_used_first:
                    loaded.release(item)
                y[SQUARE].store(value)
                if is_used_first:
                    loaded.release(item)

    return program


def doubled(x, slot):
    return slot.load().to(f32) * 2.0


def through_a_condition(x, slot):
    value = tl.Variable(slot.load().to(f32))
    with tl.when(is_positive(x)):
        value += slot.T.load().to(f32)
    return value


def through_a_loop(x, slot):
    value = tl.Variable(slot.load().to(f32))
    for _ in tl.loop(0, 2):
        value *= 2.0
    return value


def by_mma_sync(x, slot):
    return tl.mma(slot, slot.load())


def is_fenced(program):
    module = after("count-arrivals", program)
    assert_meaning_survives(module, program)
    (needs_proxy_fence,) = inspect(module, tile.Release, "needs_proxy_fence")
    return needs_proxy_fence


@pytest.mark.parametrize("is_used_first", [False, True])
@pytest.mark.parametrize("read", [doubled, through_a_condition, by_mma_sync])
def test_a_release_waits_for_loads_that_tma_could_overtake(read, is_used_first):
    assert is_fenced(consuming(read, is_used_first)) == (not is_used_first)


def test_a_load_that_a_loop_carries_away_is_always_waited_for():
    assert is_fenced(consuming(through_a_loop, is_used_first=True))


def test_wgmma_has_read_its_operands_once_it_is_done():
    assert not is_fenced(consuming(lambda x, slot: tl.mma(slot, slot.T), is_used_first=False))


def test_cp_async_overtakes_no_load():
    def gathered(x, item):
        return x[tl.iota(64, tl.ROWS), tl.Span(item * 64, 64)]

    assert not is_fenced(consuming(doubled, is_used_first=False, window_of=gathered))


def test_a_release_does_not_wait_for_loads_from_the_next_slot():
    def program(x, y):
        ring, loaded = tl.Ring("x", 2, (64, 64), bf16), tl.Channel("loaded", 2)
        with tl.role("producer", warps=4):
            for item in tl.loop(0, 3):
                with loaded.filling(item):
                    loaded.copy(item, square(x, item), ring[item])
        with tl.role("consumer", warps=4):
            loaded.wait(0)
            for item in tl.loop(1, 3):
                loaded.wait(item)
                value = doubled(x, ring[item])
                loaded.release(item - 1)
                y[SQUARE].store(value)

    assert not is_fenced(program)
