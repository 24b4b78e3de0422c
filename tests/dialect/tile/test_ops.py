"""Each tile op's verifier refuses what its docstring rules out, at the line that built the op."""

import pytest

import tilegate as tg
from tests.support.tile_programs import module_of
from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import bf16, e4m3, f16, f32, i8, i32
from tilegate.dialect.ir.ops import find
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.types import MemoryType, TileType
from tilegate.passes.manager import check


def kernel_of(program):
    return module_of(lambda x, y: program(x), {"x": "T,64:bf16"}, {"y": "8,8:f32"}, target="sm_100a")


def assert_refused(program, message):
    with pytest.raises(tg.CompileError, match=rf"test_ops.py:\d+: tile\.{message}"):
        kernel_of(program)


def built(kind, operands, result=None, /, **attributes):
    """An op that the language would not emit."""
    kind.build([operand.ir for operand in operands], [result.mlir] if result else [], **attributes)


def ones(rows=8, columns=8, dtype=f32):
    return tl.full((rows, columns), 1).to(dtype)


def smem(rows=8, columns=8, dtype=bf16):
    return tl.smem("matrix", (rows, columns), dtype)


def window(x, rows=8, columns=8):
    return x[tl.Span(0, rows), tl.Span(0, columns)]


def zero():
    return tl.as_value(0)


def cases(*rows):
    return pytest.mark.parametrize(("program", "message"), rows, ids=[message for _, message in rows])


SQUARE, VIEW = TileType((8, 8), f32), MemoryType((8, 8), bf16, "window")


@cases(
    (lambda x: built(tile.Iota, [], SQUARE, axis=0), "iota: counts axis 0 or 1 in i32"),
    (lambda x: built(tile.Iota, [], TileType((8, 1), i32)), "iota: needs the attribute 'axis'"),
    (lambda x: tl.reduce("mean", ones(), tl.ROWS), "reduce: kind is 'mean'; it must be sum, max or min"),
    (lambda x: tl.reduce("sum", ones(dtype=bf16), tl.ROWS), "reduce: works on tiles of f32 and i32"),
    (lambda x: built(tile.Reduce, [ones()], SQUARE, kind="sum", axis=0), r"reduce: must return \(1, 8\)"),
    (lambda x: tl.dot(ones().to(i32), ones(1, 8)), "dot: got i32; it multiplies floats of 16 or 32 bits"),
    (lambda x: tl.dot(ones(dtype=bf16), ones(dtype=bf16)), "dot: takes a vector of 1x8 bf16"),
    (lambda x: built(tile.Scan, [ones()], SQUARE, axis=2), "scan: axis is 2; it must be 0 for rows or 1"),
    (lambda x: built(tile.Scan, [ones(4, 8)], SQUARE, axis=0), "scan: must keep the shape"),
    (lambda x: tl.mma(ones(64, 64), ones(32, 8)), "mma: cannot multiply 64x64 by 32x8"),
    (lambda x: tl.mma(ones(), ones(), blocks=2), "mma: cannot multiply 8x8 by 8x8"),
    (lambda x: tl.mma(window(x), smem()), "mma: multiplies tiles or shared matrices"),
    (lambda x: tl.mma(smem(dtype=f16), smem()), "mma: operands are f16 and bf16"),
    (lambda x: tl.mma(ones(dtype=i32), ones(dtype=i32)), "mma: operands are i32 and i32"),
    (lambda x: tl.mma(ones(), ones(), ones(dtype=bf16)), "mma: accumulates into 8x8 of f32"),
    (lambda x: built(tile.MmaWait, [ones(4, 4)], SQUARE), "mma_wait: returns its operands"),
)
def test_arithmetic(program, message):
    assert_refused(program, message)


@cases(
    (lambda x: built(tile.Slice, [ones()], SQUARE, origin=[1, 0]), r"slice: .* does not lie within \(8, 8\)"),
    (lambda x: built(tile.Slice, [window(x)], VIEW, origin=[0, 0]), "slice: takes a tile or a matrix in"),
    (lambda x: built(tile.Transpose, [ones(4, 8)], SQUARE), "transpose: must exchange rows and columns"),
    (lambda x: tl.concatenate([ones(), ones(4, 8)], tl.ROWS), "concatenate: joins tiles of one type only"),
    (lambda x: built(tile.Concatenate, [ones(8, 4)] * 2, SQUARE, axis=-1), "concatenate: axis is -1"),
    (lambda x: built(tile.Interleave, [ones()] * 2, SQUARE, axis=0), r"interleave: must return \(16, 8\)"),
    (lambda x: tl.deinterleave(ones(), 3, tl.ROWS), r"deinterleave: takes a tile of \(6, 8\)"),
    (
        lambda x: built(tile.Deinterleave, [ones(16, 8)], SQUARE, axis=0, ways=2, first=2),
        "deinterleave: first is 2; it must be below 2",
    ),
    (lambda x: tl.broadcast(ones(), (24, 8)), "broadcast: cannot stretch .* power of two"),
    (lambda x: tl.repack(ones(8, 3, bf16), f32), "repack: must keep the bits of each row"),
    (lambda x: tl.scalar(ones(1, 2)), "scalar: takes a tile of 1x1"),
    (lambda x: built(tile.Convert, [ones(dtype=bf16)], SQUARE), "convert: must keep the shape and the type"),
)
def test_shapes(program, message):
    assert_refused(program, message)


@cases(
    (lambda x: tile.Extent.build([x.ir], [i32.mlir], axis=1), "extent: the axis has a fixed size"),
    (
        lambda x: built(tile.Window, [x, zero()], VIEW, row_axis=0, has_columns=True),
        "window: needs 2 indices",
    ),
    (
        lambda x: built(tile.Window, [smem(), zero(), zero()], VIEW, row_axis=0, has_columns=True),
        "window: looks into a kernel's argument only",
    ),
    (
        lambda x: built(tile.Window, [x, zero(), zero()], VIEW, has_columns=True),
        "window: has no axis for its rows",
    ),
    (
        lambda x: built(tile.Window, [x, zero(), zero()], VIEW, row_axis=0, has_columns=False),
        "window: has several columns but no axis for them",
    ),
    (lambda x: x[ones(8, 1), tl.Span(0, 8)], "window: index 0 is .*; it must be i32, or 8x1 of i32"),
    (lambda x: smem(0, 8), "smem_alloc: needs two or three fixed, positive sizes"),
    (lambda x: built(tile.SmemAlloc, [], VIEW, label="a"), "smem_alloc: must return shared memory"),
    (lambda x: tl.Ring("ring", 2, (8, 8), bf16)[tl.as_value(0.5)], "slot: takes a ring and an i32"),
)
def test_memory(program, message):
    assert_refused(program, message)


@cases(
    (lambda x: x.read(0), "read: needs 2 i32 indices"),
    (lambda x: built(tile.Load, [x], SQUARE), "load: moves a tile to or from a window or shared memory"),
    (lambda x: built(tile.Store, [ones(), smem()]), "store: .*f32> does not match .*bf16"),
    (lambda x: tl.copy(smem(), smem()), "copy: copies between a window and shared memory"),
    (lambda x: tl.copy(window(x), smem(4, 8)), r"copy: cannot copy \(8, 8\) into \(4, 8\)"),
    (lambda x: tl.Channel("c").copy(0, smem(), window(x)), "copy: only a copy into shared memory can fill"),
    (lambda x: tl.prefetch(smem()), "prefetch: takes a window"),
)
def test_transfers(program, message):
    assert_refused(program, message)


def in_a_role(build, warps=4):
    def program(x):
        with tl.role("role", warps=warps):
            build(x)

    return program


@cases(
    (in_a_role(in_a_role(window)), "role: must stand directly in a kernel"),
    (in_a_role(window, warps=0), "role: needs at least one warpgroup of one warp"),
    (in_a_role(lambda x: tl.Channel("c")), "channel: must stand directly in a kernel"),
    (lambda x: tl.Channel("c", 0), "channel: needs at least one slot"),
    (lambda x: built(tile.Wait, [zero(), zero()]), "wait: takes a channel and an i32"),
    (lambda x: tl.Channel("c").release(tl.as_value(0.5)), "release: takes a channel and an i32"),
)
def test_concurrency(program, message):
    assert_refused(program, message)


def accumulator(rows=128):
    return tl.TmemAccumulator("acc", 1, (rows, 64))


def accumulate(dtype, *scales, k=128, n=64):
    operands = smem(128, k, dtype), smem(128, n, dtype)
    accumulator().accumulate(0, *operands, *(smem(*shape, i8) for shape in scales), is_first=zero() == 0)


@cases(
    (lambda x: accumulator(64), "tmem_alloc: has 128 rows"),
    (in_a_role(lambda x: accumulator()), "tmem_alloc: must stand directly in a kernel"),
    (lambda x: accumulate(bf16, k=64), "tmem_mma: cannot accumulate 128x64 by 128x64 here"),
    (lambda x: accumulate(bf16, n=32), "tmem_mma: cannot accumulate 128x128 by 128x32 here"),
    (lambda x: accumulate(f32), "tmem_mma: needs operands of one narrow type"),
    (lambda x: accumulate(i8), "tmem_mma: needs both operands' scales"),
    (lambda x: accumulate(e4m3, (128, 8), (64, 8)), "tmem_mma: these scales cover 32 numbers, not 16"),
    (lambda x: accumulator().load(0, 48, 32), "tmem_load: 128x32 from column 48 does not lie within"),
)
def test_tensor_memory(program, message):
    assert_refused(program, message)


def test_a_launch_gives_its_kernel_the_arrays_that_it_takes():
    module = kernel_of(window)
    with module.context, module.location:
        (launch,) = find(module, tile.Launch)
        launch.result.set_type(ArrayType((8, 4), f32).mlir)
    with pytest.raises(tg.CompileError, match=r"tile\.launch: @kernel takes .*8x8xf32.*is given .*8x4xf32"):
        check(module)
