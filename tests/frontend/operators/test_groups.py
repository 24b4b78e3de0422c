"""Formats with groups of any size, and zero points."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilegate as tg
from tests.frontend.operators.test_formats import block, check_layer, quantize, quantized
from tests.frontend.operators.test_moe import Layer
from tests.support.checks import RMS_LIMIT, assert_close, bf16, f16, f32, normal
from tilegate import reference
from tilegate.compiling import lower
from tilegate.runtime.quantized import arrays_in
from tilegate.simulator import simulate_ir

CASES = [
    ("int4", bf16, {"group_size": 32, "zero_points": True}),
    ("int8", f16, {"group_size": -1, "zero_points": True}),
    pytest.param("int4", f16, {"group_size": -1}, marks=pytest.mark.slow),
    pytest.param("fp8_group", f32, {"group_size": 16, "element": "e5m2"}, marks=pytest.mark.slow),
]


def test_a_worked_example_with_a_zero_point(run):
    q = quantize(block(-1, 6.5, 0.2, 0.3, size=16), "int4", run, zero_points=True)
    assert (q.scales.item(), q.zero_points.item(), q.values[0, :2].tobytes()) == (0.5, -6, b"\x78\xba")
    assert_array_equal(q.dequantize(), block(-1, 6.5, 0, 0.5, size=16))


@pytest.mark.parametrize(("format", "size"), [("int4", 16), ("int4", 256), ("int8", -1)])
def test_each_number_is_within_half_a_step(format, size):
    w = normal(np.random.default_rng(0), (2, 37, 200 if size == -1 else 512), f32) + 2
    w[0, 3] = 0
    for has_zero_points in (False, True):
        q = quantize(w, format, group_size=size, zero_points=has_zero_points)
        steps = q.scales.repeat(w.shape[2] // q.scales.shape[2], axis=2)
        assert (abs(reference.dequantize(q) - w) <= 0.5001 * steps).all()
        assert steps.max() < np.ptp(w) / (7 if format == "int4" else 127)


@pytest.mark.small
@pytest.mark.parametrize(("format", "dtype", "options"), CASES, ids=str)
def test_a_layer_decodes_its_groups(run, format, dtype, options):
    layer = Layer(3, 2, 160, 96, dtype)
    weights = quantized(layer.inputs(0), format, **options)
    for tokens in (1, 70):
        check_layer(run, layer.inputs(tokens) | {name: weights[name] for name in ("w_gate_up", "w_down")})


@pytest.mark.parametrize(
    ("target", "rows"),
    [
        ("sm_90a", 1),
        *(
            pytest.param(name, 40, marks=pytest.mark.slow)
            for name in ("sm_80", "sm_90a", "sm_100a", "gfx942")
        ),
    ],
)
@pytest.mark.parametrize(("format", "dtype", "options"), CASES[:2], ids=str)
def test_lowered_products_of_one_input_each_have_their_zero_points(target, rows, format, dtype, options):
    rng = np.random.default_rng(0)
    x = normal(rng, (rows, 288), dtype)
    weights = [
        quantize(normal(rng, (width, 288), dtype) + dtype.type(0.5), format, **options) for width in (64, 32)
    ]
    stage = "rocdl" if "gfx" in target else "nvvm"
    module = lower(lambda x, q, k: (x @ q.T, x @ k.T), x, *weights, target=target, stage=stage)
    for y, w in zip(simulate_ir(module, x, *arrays_in(weights)), weights, strict=True):
        assert_close(y, x.astype(f32) @ reference.dequantize(w).T, RMS_LIMIT[dtype])


def test_groups_and_zero_points_that_do_not_fit_are_refused():
    w, values = np.zeros((4, 96), f32), np.zeros((4, 48), np.int8)
    refusals = {
        "group_size: got 64; .* divides 96": lambda: tg.quantize(w, "int4", group_size=64),
        "group_size: got 48; ": lambda: tg.quantize(w, "int4", group_size=48),
        "group_size: expected None": lambda: tg.quantize(w, "mxfp4", group_size=32),
        "zero_points: got True": lambda: tg.quantize(w, "fp8_group", zero_points=True),
        r"scales: .* \[4, 6\] or \[4, 3\] or \[4, 1\]": lambda: tg.Quantized("int4", values, w[:, :2]),
        r"zero_points: .* \[4, 3\]": lambda: tg.Quantized("int4", values, w[:, :3], zero_points=values),
    }
    for message, refused in refusals.items():
        with pytest.raises(tg.InputError, match=f"^{message}"):
            refused()
