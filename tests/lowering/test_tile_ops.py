"""Each tile op means the same on every back end."""

import ml_dtypes
import numpy as np
import pytest

from tests.lowering.programs import whole
from tests.support.tile_programs import random
from tilegate.dialect.ir.dtypes import bf16, e4m3, e5m2, f32, i8, i16, i32
from tilegate.dialect.tile import language as tl

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def test_fp8_conversions_round_to_even_and_saturate(execute):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    exact = [codes.view(kind).astype(np.float32) for kind in (E4M3, E5M2)]
    finite = [np.unique(values[np.isfinite(values)]) for values in exact]
    ties = np.concatenate([(values[1:] + values[:-1]) / 2 for values in finite])
    special = np.float32([np.nan, np.inf, -np.inf, 500, -1e9, -0.0, 1e-30])
    numbers = np.resize(np.concatenate([special, ties, np.nextafter(ties, 0), *finite]), (48, 32))

    def program(codes, numbers, wide_4, wide_5, narrow_4, narrow_5):
        for dtype, wide, narrow in ((e4m3, wide_4, narrow_4), (e5m2, wide_5, narrow_5)):
            whole(wide).store(whole(codes).load().bitcast(dtype))
            whole(narrow).store(whole(numbers).load())

    outputs = {
        "wide_4": "8,32:f32",
        "wide_5": "8,32:bf16",
        "narrow_4": f"48,32:{e4m3}",
        "narrow_5": f"48,32:{e5m2}",
    }
    results = execute(program, {"codes": codes.view(np.int8), "numbers": numbers}, outputs)
    rounded = [numbers.clip(-most, most).astype(kind) for kind, most in ((E4M3, 448), (E5M2, 57344))]
    for result, expected in zip(results, exact + rounded, strict=True):
        np.testing.assert_array_equal(result.astype(np.float32), expected.astype(np.float32))


def test_nibbles_unpack_under_their_block_scales_into_an_mma(execute):
    packed = np.random.default_rng(0).integers(-128, 128, (64, 32), dtype=np.int8)
    exponents, x = (
        np.random.default_rng(1).integers(124, 130, (64, 2)).astype(np.int16),
        random((16, 64), "bf16"),
    )

    def program(packed, exponents, x, y):
        pairs = tl.unsigned(whole(packed).load())
        nibbles = tl.interleave([pairs & 15, pairs >> 4], tl.COLUMNS).to(f32, unsigned=True).to(bf16)
        scales = (whole(exponents).load() << 7).bitcast(bf16)
        operand = tl.staged("x", whole(x), execute.target.operand_dtype(bf16))
        whole(y).store(tl.mma(nibbles * tl.broadcast(scales, (64, 64)), operand.T))

    (y,) = execute(program, {"packed": packed, "exponents": exponents, "x": x}, {"y": "64,16:f32"})
    nibbles = np.stack([packed.view(np.uint8) & 15, packed.view(np.uint8) >> 4], -1).reshape(64, 64)
    expected = nibbles * 2.0 ** (exponents.repeat(32, 1) - 127) @ x.astype(np.float64).T
    np.testing.assert_allclose(y, expected, atol=1e-3)


def test_a_result_is_deinterleaved_packed_and_summed_along_either_axis(execute):
    a, b = (np.random.default_rng(seed).integers(-2, 3, (32, 32)).astype(np.float16) for seed in (0, 1))

    def program(a, b, packed, rows, running, largest):
        left, right = (tl.staged("operand", whole(x), execute.target.operand_dtype(x.dtype)) for x in (a, b))
        product = tl.mma(left, right).to(i32)
        low, high = tl.deinterleave(product.to(i8).to(i16, unsigned=True), 2, tl.COLUMNS)
        whole(packed).store(low | high << 8)
        whole(rows).store(tl.interleave(tl.deinterleave(product, 4, tl.ROWS)[::-1], tl.ROWS))
        whole(running).store(tl.scan(product, tl.ROWS))
        sizes = tl.reduce("max", abs(product.to(f32)), tl.ROWS)
        whole(largest).store(sizes - tl.scalar(tl.reduce("min", sizes, tl.COLUMNS)))

    outputs = {"packed": "32,16:i16", "rows": "32,32:i32", "running": "32,32:i32", "largest": "1,32:f32"}
    packed, rows, running, largest = execute(program, {"a": a, "b": b}, outputs)
    product = a.astype(int) @ b.astype(int)
    np.testing.assert_array_equal(packed.view(np.int8), product)
    np.testing.assert_array_equal(rows, product.reshape(8, 4, 32)[:, ::-1].reshape(32, 32))
    np.testing.assert_array_equal(running, product.cumsum(0))
    np.testing.assert_array_equal(largest[0], abs(product).max(0) - abs(product).max(0).min())


def test_fp8_operands_multiply_from_shared_memory_and_from_registers(execute):
    a, b = (np.random.default_rng(seed).integers(-4, 5, (64, 128)).astype(E4M3) for seed in (0, 1))

    def program(a, b, y):
        left, right = (tl.staged("operand", whole(x), execute.target.operand_dtype(e4m3)) for x in (a, b))
        whole(y).store(tl.mma(whole(a).load(), right.T, tl.mma(left, right.T)))

    (y,) = execute(program, {"a": a, "b": b}, {"y": "64,64:f32"})
    np.testing.assert_array_equal(y, 2 * a.astype(np.float64) @ b.astype(np.float64).T)


def test_an_output_with_an_inputs_name_is_that_input(execute):
    pool, before = random((6, 16)), random((6, 16))

    def program(rows, old, pool):
        chosen = pool[whole(rows).load(), tl.Span(0, 16)]
        tl.prefetch(chosen)
        values = chosen.load()
        whole(old).store(values)
        chosen.store(values + 1.0)

    inputs = {"pool": pool, "rows": np.int32([[4], [-1], [1], [6]])}
    old, returned = execute(program, inputs, {"old": "4,16:f32", "pool": "6,16:f32"})
    np.testing.assert_array_equal(old, before[[4, 0, 1, 0]] * [[1], [0], [1], [0]])
    before[[4, 1]] += 1
    np.testing.assert_array_equal(pool, before)
    np.testing.assert_array_equal(returned, before)


@pytest.mark.parametrize("stop", [None, 70])
def test_a_cluster_multicasts_a_common_operand(on_hopper, stop):
    x, w, slots = random((256, 320), "bf16"), random((128, 320), "bf16", seed=1), 2

    def program(x, w, y):
        rows = tl.Span(tl.block_id() * 64, 64)
        own, common = tl.Ring("x", slots, (64, 64), bf16), tl.Ring("w", slots, (128, 64), bf16)
        loaded = tl.Channel("loaded", slots)
        with tl.role("load", warps=4):
            for step in tl.loop(0, 5):
                with loaded.filling(step):
                    depth = tl.Span(step * 64, 64)
                    loaded.copy(step, x[rows, depth], own[step])
                    loaded.copy(step, w[tl.Span(0, 128, stop), depth], common[step], multicast=True)
        with tl.role("multiply", warps=4):
            total = tl.Variable(tl.zeros((64, 128)))
            for step in tl.loop(0, 5):
                loaded.wait(step)
                total.set(tl.mma(own[step], common[step].T, total))
                loaded.release(step)
            y[rows, tl.Span(0, 128)].store(total)

    (y,) = on_hopper(program, {"x": x, "w": w}, {"y": "256,128:f32"}, blocks=4, cluster=2)
    expected = x.astype(np.float64) @ w.astype(np.float64).T * (np.arange(128) < (stop or 128))
    np.testing.assert_allclose(y, expected, atol=1e-3)


def test_warpgroups_produce_round_robin_and_keep_their_own_smem(on_hopper):
    x, items = random((7 * 64, 64), "bf16"), 7

    def program(x, y):
        ring, squared = tl.Ring("squared", 2, (64, 64), f32), tl.Channel("squared", 2, round_robin=True)
        with tl.role("square", warps=4, warpgroups=2) as first:
            own = tl.smem("own", (64, 64), bf16)
            for item in tl.loop(first, items, 2):
                own.store(x[tl.Span(item * 64, 64), tl.Span(0, 64)].load())
                with squared.filling(item):
                    ring[item].store(tl.mma(own, own.T))
        with tl.role("scale", warps=4, warpgroups=2) as warpgroup:
            for item in tl.loop(0, items):
                squared.wait(item)
                scaled = ring[item].load() * (warpgroup + 1).to(f32)
                y[warpgroup, tl.Span(item * 64, 64), tl.Span(0, 64)].store(scaled)
                squared.release(item)

    (y,) = on_hopper(program, {"x": x}, {"y": "2,448,64:f32"}, blocks=1)
    squares = x.astype(np.float64).reshape(items, 64, 64)
    expected = (squares @ squares.mT).reshape(-1, 64)
    np.testing.assert_allclose(y, [expected, 2 * expected], atol=1e-3)


@pytest.mark.parametrize("columns", [24, 512])
def test_bytes_are_masked_as_words_and_meet_a_vector_as_halves(execute, columns):
    if not execute.target.is_gpu:
        pytest.skip("only the schedules of GPUs repack and take dots")
    stored = np.random.default_rng(0).integers(-128, 128, (12, 2 * columns), dtype=np.int8)
    x = random((1, columns), "bf16")

    def program(stored, x, y):
        words = tl.repack(whole(stored).load(), i32) & 0x807F_807F ^ 0x3F80_3F81
        whole(y).store(tl.dot(tl.repack(words, bf16), whole(x).load()))

    (y,) = execute(program, {"stored": stored, "x": x}, {"y": "12,1:f32"})
    numbers = (stored.view(np.uint32) & 0x807F_807F ^ 0x3F80_3F81).view(ml_dtypes.bfloat16)
    np.testing.assert_allclose(y, numbers.astype(np.float64) @ x.astype(np.float64).T, atol=1e-4)
