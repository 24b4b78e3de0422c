"""Small tile programs, compiled for the CPU and compared with the interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from tests.lowering.programs import whole
from tests.support.tile_programs import module_of, random
from tilegate.compiler.driver import Pipeline
from tilegate.dialect import targets
from tilegate.dialect.ir.dtypes import bf16, f16, f32, i32, i64
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.language import COLUMNS, ROWS, Span
from tilegate.runtime.spec import NUMPY_DTYPES
from tilegate.simulator.tile import interpret


@pytest.fixture(params=[16, 32, 64], ids=lambda size: f"{size}-byte vectors")
def each_vector_width(request, monkeypatch):
    """LLVM splits or pads vectors that this machine lacks, so all widths run anywhere."""
    monkeypatch.setitem(targets.TARGETS, "cpu", replace(targets.CPU, vector_bytes=request.param))


def run(module, *arrays):
    results = Pipeline(module, "cpu").build()(*arrays)
    return list(results) if isinstance(results, tuple) else [results]


def types_of(arrays):
    names = {np.dtype(kind): name for name, kind in NUMPY_DTYPES.items()}
    return {key: f"{','.join(map(str, a.shape))}:{names[a.dtype]}" for key, a in arrays.items()}


def check(program, arrays, outputs, tolerance=0.0, blocks=1):
    module = module_of(program, types_of(arrays), outputs, blocks)
    expected = interpret(module, *arrays.values())
    for name, actual, wanted in zip(outputs, run(module, *arrays.values()), expected, strict=True):
        actual, wanted = actual.astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, err_msg=name)


def check_tiles(compute, arrays, shapes, tolerance=0.0):
    """`compute` takes the buffers, and yields a tile for each of `shapes`."""
    outputs = {f"result {number}": shape for number, shape in enumerate(shapes)}

    def program(**buffers):
        for name, value in zip(outputs, compute(*(buffers[key] for key in arrays)), strict=True):
            whole(buffers[name]).store(value)

    check(program, arrays, outputs, tolerance)


@pytest.mark.parametrize("dtype", ["f32", "bf16", "f16"])
def test_windows_stop_at_every_edge(dtype):
    def program(x, rows, y, z):
        shift = tl.block_id() * 3 - 7
        inside = x[1, Span(shift, 9, stop=shift + 7), Span(shift, 29)].load()
        y[tl.block_id(), Span(0, 9), Span(-2, 29)].store(inside)
        picks = tl.as_index(rows[Span(0, 9)].load().T)
        gathered = x[tl.block_id(), picks, Span(shift, 32)].load().to(f32)
        z[tl.block_id(), 7 - tl.iota(9, ROWS), Span(0, 32)].store(gathered + x.read(0, shift, 2).to(f32))

    rows = np.array([3, -1, 10, 11, 2**40, 0, 0, -(2**33), 5], np.int64)
    arrays = {"x": random((2, 11, 21), dtype), "rows": rows}
    check(program, arrays, {"y": f"7,8,23:{dtype}", "z": f"7,7,24:{dtype}"}, blocks=7)


def test_rows_past_a_stop_and_slices_off_the_vector_grid():
    def program(x, y):
        whole(y).store(tl.full((8, 40), 7.0))
        y[Span(1, 8, stop=5), Span(0, 40)].store(x[Span(0, 8), Span(0, 64)].load()[:, 3:43])

    check(program, {"x": random((8, 32))}, {"y": "8,40:f32"})


@pytest.mark.usefixtures("each_vector_width")
def test_views_reductions_and_scans():
    def compute(x, n):
        x, n = whole(x).load(), whole(n).load()
        yield x.T
        yield x[:, :16].T * x[:, 16:32] + tl.iota(16, ROWS).to(f32) - x[3:4, 5:21]
        yield tl.concatenate([x[1:4, 2:7].T, x[:5, :3]], COLUMNS)
        yield tl.reduce("sum", x[:, :45], COLUMNS) + tl.reduce("max", x.T[:19, :], ROWS).T
        yield tl.reduce("min", n, ROWS) + tl.reduce("sum", tl.reduce("max", n, COLUMNS), ROWS)
        yield tl.scan(n, COLUMNS) - tl.scan(n, ROWS)
        mask, wide = n > 0, n.to(i64) * 2**33
        yield tl.where(mask, wide, wide + tl.reduce("sum", mask.to(i32), COLUMNS).to(i64))
        yield wide[:, :5].T

    arrays = {"x": random((16, 48)), "n": (random((5, 19)) * 100).astype(np.int32)}
    shapes = ["48,16:f32", "16,16:f32", "5,6:f32", "16,1:f32", "1,19:i32", "5,19:i32", "5,19:i64", "5,5:i64"]
    check_tiles(compute, arrays, shapes, 1e-5)


def test_narrow_floats_round_as_numpy_does():
    def compute(x):
        x = whole(x).load()
        for dtype in (bf16, f16):
            yield x.to(dtype)
            yield (x.to(dtype) * x.to(dtype)).to(f32)
        yield tl.reduce("max", x, COLUMNS)

    bits = np.random.default_rng(0).integers(0x30000000, 0x48000000, (64, 64)).astype(np.uint32)
    bits[1] = bits[1] & 0xFFFF0000 | 0x8000  # ties
    bits[2] |= 0x80000000
    bits[0, :6] = [0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7FFFFF, 0xFF800000, 0]
    shapes = ["64,64:bf16", "64,64:f32", "64,64:f16", "64,64:f32", "64,1:f32"]
    with np.errstate(invalid="ignore"):
        check_tiles(compute, {"x": bits.view(np.float32)}, shapes)


@pytest.mark.parametrize(
    ("function", "exact", "inputs"),
    [
        (
            tl.exp2,
            np.exp2,
            np.r_[np.linspace(-126, 127.99, 3000), random(1000) * 1e-3, -1e30, -200, 128, 1e30],
        ),
        (tl.log2, np.log2, np.r_[np.geomspace(2e-38, 3e38, 3000), 1 + random(1000) * 0.1, -1]),
        (tl.rsqrt, lambda x: 1 / np.sqrt(x), np.r_[np.geomspace(2e-38, 3e38, 4000), -1]),
    ],
    ids=["exp2", "log2", "rsqrt"],
)
def test_functions_are_within_three_units_in_the_last_place(function, exact, inputs):
    x = np.r_[inputs, 0, 1, np.inf, -np.inf, np.nan].astype(np.float32)[None]

    def program(x, y):
        whole(y).store(function(whole(x).load()))

    (y,) = run(module_of(program, types_of({"x": x}), types_of({"y": x})), x)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    is_special = ~np.isfinite(expected) | (expected == 0)
    np.testing.assert_array_equal(y[is_special], expected[is_special])
    np.testing.assert_array_max_ulp(y[~is_special], expected[~is_special], 3)


@pytest.mark.usefixtures("each_vector_width")
def test_matmuls_of_every_form():
    def compute(a, b):
        left, right = (tl.staged("operand", whole(buffer), f32) for buffer in (a, b))
        first = tl.mma(left, right.T)
        yield tl.mma(left.T[:20, :], right, first[:20, :1] * right[:20, :].load())
        yield first
        yield tl.mma(first[:7, :5].T, left[:9, :7].T)
        yield tl.mma(left[:, :16], right, left.load() * 2.0, blocks=2)

    arrays = {"a": random((32, 48), "bf16"), "b": random((32, 48), "bf16", seed=1)}
    check_tiles(compute, arrays, ["20,48:f32", "32,32:f32", "5,9:f32", "32,48:f32"], 1e-4)


@pytest.mark.usefixtures("each_vector_width")
def test_matmuls_with_any_number_of_live_rows():
    def program(x, w, y):
        live = tl.block_id()
        rows = tl.where(tl.iota(14, ROWS) < live, 13 - tl.iota(14, ROWS), -1)
        total = tl.Variable(tl.full((14, 48), 1.0))
        for start in tl.loop(0, 96, 32):
            weights = tl.staged("w", w[Span(0, 48), Span(start, 32)], f32)
            total.set(tl.mma(tl.staged("x", x[rows, Span(start, 32)], f32), weights.T, total))
        fresh = tl.mma(x[Span(0, 14, stop=live), Span(0, 40)].load(), w[Span(0, 40), Span(0, 48)].load())
        whole(y, live).store(total + fresh)

    check(program, {"x": random((14, 80)), "w": random((45, 80), seed=1)}, {"y": "15,14,48:f32"}, 1e-4, 15)


def test_matmuls_that_are_deeper_than_one_k_block():
    def program(x, w, y):
        tokens = x[Span(0, 7, stop=tl.block_id()), Span(0, 2080)].load()
        weights = w[Span(0, 32), Span(0, 2080)].load()
        whole(y, tl.block_id()).store(tl.mma(tokens, weights.T) + tl.mma(tokens * 2.0 + 1.0, weights.T))

    check(program, {"x": random((7, 2075)), "w": random((29, 2075), seed=1)}, {"y": "8,7,32:f32"}, 1e-3, 8)


def test_no_tile_is_overwritten_while_it_is_still_needed():
    def compute(x):
        start = whole(x).load() * 0.5
        a, b, c = (tl.Variable(start + offset) for offset in (1.0, 2.0, 3.0))
        count = tl.Variable(0.0)
        for _ in tl.loop(0, 3):
            old_a, old_c, late = a.get(), c.get(), c * 0.25
            a.set(b.get())
            b.set(old_a.T)
            c.set(tl.mma(old_c, start, old_c) * 0.1 + late + old_c.T)
            c.set(tl.mma(start, c, c) * 0.1 - c[:1, :] + count)
            count.set(count + 1.0)
        yield from (a, b, c)

    check_tiles(compute, {"x": random((16, 16))}, ["16,16:f32"] * 3, 1e-4)


def test_memory_that_is_written_twice_keeps_its_order():
    def program(x, y, z):
        ring, scratch = tl.Ring("ring", 2, (8, 8), bf16), tl.smem("scratch", (8, 16), f32)
        tl.copy(whole(x), scratch)
        before = scratch.load()
        for item in tl.loop(0, 3):
            ring[item].store(scratch[:, 8:].load() + 1.0)
            with tl.when(item > 0):
                scratch[:, 8:].T.store(ring[item - 1].load())
        tl.copy(scratch, whole(y))
        written = whole(y).load()
        whole(y).store(before)
        whole(z).store(written)

    check(program, {"x": random((8, 16))}, {"y": "8,16:f32", "z": "8,16:f32"})


def test_a_long_chain_compiles():
    def compute(x):
        total = whole(x).load()
        for _ in range(600):
            total = total + 0.5
        yield total

    check_tiles(compute, {"x": random((2, 8))}, ["2,8:f32"])
