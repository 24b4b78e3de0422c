"""count-arrivals."""

import pytest

import tilegate as tg
from tests.passes.layout.programs import (
    SQUARE,
    after,
    assert_meaning_survives,
    inspect,
    is_positive,
    pipelined,
    square,
    through_tmem,
)
from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import bf16
from tilegate.dialect.tile import language as tl


def arrivals(module):
    return inspect(module, tile.Channel, "full_arrivals", "empty_arrivals")


def test_arrivals_follow_from_how_a_channel_is_filled():
    def program(x, y):
        tiled, gathered, stored = (tl.smem(name, (64, 64), bf16) for name in "abc")
        channels = [tl.Channel(name) for name in "abc"]
        with tl.role("producer", warps=4):
            channels[0].copy(0, x[SQUARE], tiled)
            channels[0].commit(0)
            channels[1].copy(0, x[63 - tl.iota(64, tl.ROWS), tl.Span(0, 64)], gathered)
            channels[1].commit(0)
            stored.store(x[SQUARE].load())
            channels[2].commit(0)
        with tl.role("consumer", warps=4):
            for channel in channels:
                channel.wait(0)
            y[SQUARE].store(tl.mma(tl.mma(tiled, gathered), stored))
            channels[0].release(0)

    module = after("count-arrivals", program)
    assert arrivals(module) == [(1, 4), (128, 0), (128, 0)]
    assert inspect(module, tile.Commit, "tx_bytes", "needs_proxy_fence") == [
        (8192, False),
        (0, False),
        (0, True),
    ]
    assert_meaning_survives(module, program)


def test_only_the_warp_that_issues_tma_waits_for_an_empty_slot():
    module = after("count-arrivals", pipelined())
    assert inspect(module, tile.Acquire, "first_warp_only") == [True]
    assert_meaning_survives(module, pipelined())


@pytest.mark.parametrize(("round_robin", "full_arrivals"), [(False, 256), (True, 128)])
def test_warpgroups_commit_together_or_round_robin_and_all_threads_release_stores(round_robin, full_arrivals):
    def program(x, y):
        ring, filled = tl.Ring("x", 2, (64, 64), bf16), tl.Channel("filled", 2, round_robin=round_robin)
        with tl.role("producer", warps=4, warpgroups=2) as warpgroup:
            for item in tl.loop(warpgroup, 4, 2) if round_robin else tl.loop(0, 4):
                with filled.filling(item), tl.when(round_robin or warpgroup == 0):
                    ring[item].store(square(x, item).load())
        with tl.role("consumer", warps=4):
            for item in tl.loop(0, 4):
                filled.wait(item)
                square(y, item).store(ring[item].load())
                filled.release(item)

    module = after("count-arrivals", program, y="64,256:f32")
    assert arrivals(module) == [(full_arrivals, 128)]
    assert inspect(module, tile.Acquire, "first_warp_only") == [False]
    assert_meaning_survives(module, program, y="64,256:f32")


def test_a_warpgroup_that_fills_its_own_items_releases_them_alone():
    def program(x, y):
        ring, loaded = tl.Ring("x", 2, (64, 64), bf16), tl.Channel("loaded", 2, round_robin=True)
        with tl.role("worker", warps=4, warpgroups=2) as warpgroup:
            for item in tl.loop(warpgroup, 4, 2):
                with loaded.filling(item):
                    loaded.copy(item, square(x, item), ring[item])
                loaded.wait(item)
                square(y, item).store(ring[item].load())
                loaded.release(item)

    module = after("count-arrivals", program, y="64,256:f32")
    assert arrivals(module) == [(1, 4)]
    assert_meaning_survives(module, program, y="64,256:f32")


def test_a_multicast_slot_is_released_by_every_block_of_the_cluster():
    def program(x, y):
        slot, loaded = tl.smem("x", (64, 64), bf16), tl.Channel("loaded")
        with tl.role("producer", warps=4), loaded.filling(0):
            loaded.copy(0, x[SQUARE], slot, multicast=True)
        with tl.role("consumer", warps=4):
            loaded.wait(0)
            square(y, tl.block_id()).store(slot.load())
            loaded.release(0)

    options = {"y": "64,128:f32", "blocks": 2, "cluster": 2}
    module = after("count-arrivals", program, **options)
    assert arrivals(module) == [(1, 8)]
    assert inspect(module, tile.Commit, "tx_bytes") == [8192]
    assert_meaning_survives(module, program, **options)


def test_the_tensor_cores_arrive_for_a_role_that_multiplies_into_tensor_memory():
    module = after("count-arrivals", through_tmem(), "sm_100a")
    assert arrivals(module) == [(1, 0), (1, 0)]
    assert inspect(module, tile.Commit, "follows_mma") == [True, False]


def uncommitted_copy(x, y):
    channel, slot = tl.Channel("loaded"), tl.smem("x", (64, 64), bf16)
    with tl.role("producer", warps=4):
        channel.copy(0, x[SQUARE], slot)


def conditional_copy(x, y):
    channel, slot = tl.Channel("loaded"), tl.smem("x", (64, 64), bf16)
    with tl.role("producer", warps=4), channel.filling(0), tl.when(is_positive(x)):
        channel.copy(0, x[SQUARE], slot)


def tma_and_then_stores(x, y):
    channel, ring = tl.Channel("loaded", 2), tl.Ring("x", 2, (64, 64), bf16)
    with tl.role("producer", warps=4):
        with channel.filling(0):
            channel.copy(0, x[SQUARE], ring[0])
        with channel.filling(1):
            ring[1].store(x[SQUARE].load())


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (uncommitted_copy, "no commit follows this copy"),
        (conditional_copy, "no commit follows this copy at the same level of loops and conditions"),
        (tma_and_then_stores, "this role fills the channel 'loaded' in different ways"),
    ],
)
def test_arrivals_that_cannot_be_counted_are_refused_at_their_line(program, message):
    with pytest.raises(tg.CompileError, match=rf"test_channels.py:\d+: {message}"):
        after("count-arrivals", program)
