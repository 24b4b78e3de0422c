"""Matmuls of bf16 and of quantised matrices, with and without AVX-512's BF16 dot product."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import tilegate as tg
from tests.lowering.cpu.test_programs import check, check_tiles, run, types_of
from tests.lowering.programs import small_integers, whole
from tests.support.tile_programs import module_of
from tilegate.dialect import targets
from tilegate.dialect.ir.dtypes import bf16, f32
from tilegate.dialect.tile import language as tl
from tilegate.dialect.tile.language import Span
from tilegate.runtime import devices
from tilegate.runtime.spec import NUMPY_DTYPES

needs_bf16 = pytest.mark.skipif(not targets.CPU.has_bf16_dot, reason="this CPU has no AVX-512 BF16")
slow = pytest.mark.slow


def pretend(monkeypatch, vector_bytes, has_bf16_dot, is_fast=True):
    features = {"has_bf16_dot": has_bf16_dot, "has_fast_bf16_dot": has_bf16_dot and is_fast}
    cpu = replace(targets.CPU, vector_bytes=vector_bytes, **features)
    monkeypatch.setitem(targets.TARGETS, "cpu", cpu)


@pytest.fixture(
    params=[
        pytest.param((64, True), id="BF16", marks=needs_bf16),
        pytest.param((32, False), id="AVX2"),
        pytest.param((64, True, False), id="slow BF16", marks=[needs_bf16, slow]),
        pytest.param((64, False), id="AVX-512", marks=slow),
        pytest.param((16, False), id="SSE", marks=slow),
    ]
)
def each_cpu(request, monkeypatch):
    pretend(monkeypatch, *request.param)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="looks for x86's instructions")
@pytest.mark.parametrize("has_it", [True, False])
def test_only_a_module_that_asks_for_the_dot_product_has_it(monkeypatch, has_it):
    features = [name for level in devices.CPU_LEVELS.values() for name in level]
    monkeypatch.setattr(devices, "__cpu_features__", dict.fromkeys([*features, "AVX512VBMI"], True))
    devices.__cpu_features__["AVX512BF16"] = has_it
    pretend(monkeypatch, 64, has_it)
    module = tg.compile(lambda a, b: a @ b.T, *[tg.Spec((16, 64), "bf16")] * 2, target="cpu")
    assert ("vdpbf16ps" in module.asm()) == ("AVX512BF16" in module._program.plan.cpu_features) == has_it
    if has_it:
        devices.__cpu_features__["AVX512BF16"] = False
        with pytest.raises(tg.InputError, match="needs a CPU with AVX512BF16"):
            module(*[small_integers((16, 64), "bf16")] * 2)


@needs_bf16
@pytest.mark.parametrize("is_fast", [True, False])
def test_pairs_are_made_of_any_operand(monkeypatch, is_fast):
    pretend(monkeypatch, 64, True, is_fast)

    def compute(a, b):
        left, right = (tl.staged("operand", whole(buffer), bf16) for buffer in (a, b))
        yield tl.mma(left, right.T)
        yield tl.mma(left.T[:20, :], right)
        yield tl.mma(left.load() * 2.0, (right.load() + 1.0).T)
        yield tl.mma(left[:7, 1:7], right[:9, 3:9].T) + tl.mma(left[:7, :5], right[:9, :5].T)
        yield tl.mma(left[:, :16], right, blocks=2)
        for rows in (1, 3, 5):
            yield tl.mma(
                a[Span(0, 8, stop=tl.block_id() + rows), Span(0, 64)].load(),
                b[Span(0, 32), Span(0, 64)].load().T,
            )

    arrays = {"a": small_integers((32, 46), "bf16"), "b": small_integers((46, 32), "bf16").T.copy()}
    check_tiles(
        compute, arrays, ["32,32:f32", "20,46:f32", "32,32:f32", "7,9:f32", "32,46:f32", *["8,32:f32"] * 3]
    )


@pytest.mark.usefixtures("each_cpu")
def test_every_cpu_flushes_subnormal_numbers_and_rounds_sums_to_even():
    def program(a, b, y):
        whole(y).store(tl.mma(whole(a).load(), whole(b).load().T))

    cases = [
        ([2.0**-130, 0], [2.0**100, 0], 0),
        ([2.0**-100, 0], [2.0**-30, 0], 0),
        ([2.0**-126, 0], [1, 0], 2.0**-126),
        ([2.0**24, 1], [1, 1], 2.0**24),
        ([2.0**24, 3], [1, 1], 2.0**24 + 4),
        ([np.inf, 1], [-1, 1], -np.inf),
        ([np.inf, 1], [0, 1], np.nan),
    ]
    a, b, expected = (np.array(column, np.float32) for column in zip(*cases, strict=True))
    arrays = {"a": a.astype(NUMPY_DTYPES["bf16"]), "b": b.astype(NUMPY_DTYPES["bf16"])}
    (y,) = run(module_of(program, types_of(arrays), {"y": "7,7:f32"}), *arrays.values())
    np.testing.assert_array_equal(y.diagonal(), expected)


@pytest.mark.usefixtures("each_cpu")
@pytest.mark.parametrize(
    ("element", "stored", "groups", "has_zero_points"),
    [
        ("int4", "i8", 5, True),
        ("e2m1", "i8", 10, False),
        ("int8", "i8", 1, True),
        ("fp8", "f8E4M3FN", 5, False),
        pytest.param("fp8", "f8E5M2", 1, False, marks=slow),
        pytest.param("int4", "i8", 1, False, marks=slow),
        pytest.param("int8", "i8", 10, False, marks=slow),
    ],
)
def test_every_code_is_decoded_for_any_number_of_rows(element, stored, groups, has_zero_points):
    """A row of 160 ends with part of a register. Each row of x picks one column, so all is exact."""

    def program(x, w, scales, zero_points, y):
        live, first = tl.block_id() // 160 * 3 + 1, tl.block_id() % 160
        zeros = whole(zero_points).load() if has_zero_points else None
        numbers = tl.dequantize(element, whole(w).load(), whole(scales).load(), zeros, bf16)
        tokens = x[Span(first, 16, stop=first + live), Span(0, 160)].load()
        whole(y, tl.block_id()).store(tl.mma(tokens, numbers.T))

    rng = np.random.default_rng(0)
    codes = rng.permutation(16 * (80 if element in ("int4", "e2m1") else 160)).astype(np.uint8)
    w = codes.view(NUMPY_DTYPES[stored]).reshape(16, -1)
    w[~np.isfinite(w.astype(np.float32))] = 0
    arrays = {
        "x": np.eye(176, 160, dtype=NUMPY_DTYPES["bf16"]),
        "w": w,
        "scales": np.exp2(rng.integers(-9, 9, (16, groups)), dtype=np.float32),
        "zero_points": rng.integers(-8, 8, (16, groups)).astype(np.float32),
    }
    check(program, arrays, {"y": "800,16,16:f32"}, blocks=800)


@pytest.mark.usefixtures("each_cpu")
def test_a_nan_among_the_weights_reaches_its_column():
    w = np.full((16, 80), -448, NUMPY_DTYPES["f8E4M3FN"])
    w.view(np.uint8)[[3, 12], [5, 78]] = 0x7F, 0xFF

    def compute(x, w):
        numbers = tl.dequantize("fp8", whole(w).load(), tl.full((1, 1), 1.0), None, bf16)
        yield tl.mma(whole(x).load(), numbers.T)

    check_tiles(compute, {"x": small_integers((2, 80), "bf16"), "w": w}, ["2,16:f32"])


def test_a_dequantised_tile_can_be_sliced_anywhere_and_is_rounded_if_stored():
    def compute(x, w, scales):
        def numbers(dtype):
            return tl.dequantize("int4", whole(w).load(), whole(scales).load(), None, dtype)

        yield numbers(bf16).to(f32)
        yield tl.mma(whole(x).load(), numbers(f32)[:, 3:38].T)

    w = np.random.default_rng(0).integers(-128, 128, (16, 32), np.int8)
    arrays = {"x": small_integers((8, 35), "f32"), "w": w, "scales": small_integers((16, 2), "f32") * 201}
    check_tiles(compute, arrays, ["16,64:f32", "8,16:f32"])
