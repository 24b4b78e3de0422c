"""Quantising, and GEMMs on quantised operands."""

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilegate as tg
from tests.frontend.operators.test_gated_gemm import batches
from tests.frontend.operators.test_moe import Layer
from tests.support.checks import RMS_LIMIT, assert_close, assert_same_bits, bf16, f16, f32, normal
from tests.support.places import GPUS, PLACES, Interpreter, Simulator, tile_stage
from tilegate import reference
from tilegate.compiling import lower
from tilegate.runtime.quantized import arrays_in
from tilegate.simulator import simulate_ir
from tilegate.simulator.tile import interpret
from tilegate.tools.bench.calls import split_call

e4m3 = np.dtype(ml_dtypes.float8_e4m3fn)
LAYER = Layer(3, 2, 256, 128, bf16)
# What rounding normal numbers costs each format, with a tenth to spare.
ROUNDING = {
    "fp8": 0.03,
    "fp8_row": 0.03,
    "fp8_block": 0.03,
    "mxfp8": 0.03,
    "mxfp4": 0.13,
    "nvfp4": 0.105,
    "mxint4": 0.1,
}
SPARSE = ["fp8_row", "mxfp8", "mxfp4", "nvfp4"]
# An activation within rounding of a tie may go either way, and then differs by a whole step of its format.
# That must stay below half of what the two quantisations of a layer cost.
WITH_FP8_ACTIVATIONS = 2e-2
without_cpu = pytest.mark.parametrize("run", PLACES[1:])


def quantize(w, format, run=Interpreter(), **options):  # noqa: B008
    values, scales, *others = run("quantize", w=w, format=format, **options)
    skipped = 2 if options.get("zero_points") else format != "nvfp4"
    return tg.Quantized(format, values, scales, *[None] * skipped, *others)


def quantized(inputs, format, **options):
    return inputs | {name: quantize(inputs[name], format, **options) for name in ("w_gate_up", "w_down")}


def check_layer(run, inputs, most_error=None, **options):
    (y,) = run("moe", **inputs, **options)
    assert_close(y, reference.moe(**inputs, **options), most_error or RMS_LIMIT[y.dtype])
    return y


def block(*first, size=32):
    return np.pad(np.array([first], f32), [(0, 0), (0, size - len(first))])


@without_cpu
@pytest.mark.parametrize("format", ROUNDING)
def test_quantising_loses_only_what_the_format_must(run, format):
    rng = np.random.default_rng(0)
    w = normal(rng, (2, 136, 160), f32) * np.array([1e-3, 50], f32)[:, None, None]
    w[0, 5], w[1, 128:] = 0, 0
    q = quantize(w, format, run)
    assert q.shape == w.shape
    for decoded, matrix in zip(reference.dequantize(q), w, strict=True):
        assert_close(decoded, matrix, ROUNDING[format])


def test_worked_examples_of_rounding_and_block_scales(run):
    def stored(w, format):
        q = quantize(w, format, run)
        return q.scales.view(np.uint8)[0, 0], q.values[0]

    rounded = reference.dequantize(quantize(block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6), "mxfp4", run))
    assert_array_equal(rounded[0, :8], [0, 1, 1, 2, 2, 4, 4, 6])
    scale, values = stored(block(10, -3, 0.7, 5), "mxfp4")
    assert (scale, values[:2].tobytes()) == (128, b"\xb6\x41")
    scale, values = stored(block(10, -3, 0.7, 5), "mxfp8")
    assert (scale, values[:4].tolist()) == (122, [320, -96, 22, 160])
    assert stored(block(17, 19, 448), "mxfp8")[1][:3].tolist() == [16, 20, 448]
    assert [stored(block(amax), "mxfp8")[0] for amax in (500, 448, 0)] == [128, 127, 0]
    scale, values = stored(np.hstack([block(10, -3, 0.7, 5, size=16), block(448 * 6, size=16)]), "nvfp4")
    assert (scale, values[:2].tobytes()) == (0x3D, b"\xc7\x51")
    q = quantize(block(0, 5, 0, 7, 448), "fp8", run, sparse=True)
    assert (q.values[0, :2].tolist(), q.metadata[0, 0] & 15) == ([5, 7], 13)


def test_the_floor_rule_may_saturate(run):
    w = np.vstack([block(500, 17, 19), block(10, -3, 0.7, 5), block(255.99), block()])
    q = quantize(w, "mxfp8", run, scale_rule="Floor")
    assert q.scales.view(np.uint8).ravel().tolist() == [127, 122, 126, 0]
    assert q.values[:, :3].tolist() == [[448, 16, 20], [320, -96, 22], [448, 0, 0], [0, 0, 0]]
    q = quantize(block(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7), "mxfp4", scale_rule="floor")
    assert reference.dequantize(q)[0, :8].tolist() == [0, 1, 1, 2, 2, 4, 4, 6]
    with pytest.raises(tg.InputError, match=r"^scale_rule: got 'floor'; expected 'ceil'$"):
        tg.quantize(w, "nvfp4", scale_rule="floor")


@pytest.mark.parametrize("format", ["fp8_block", "mxfp8"])
def test_zeros_get_a_finite_scale(format):
    q = quantize(np.zeros((2, 136, 160), f32), format)
    assert not q.values.astype(f32).any()
    assert not reference.dequantize(q).any()


@without_cpu
@pytest.mark.parametrize("format", SPARSE)
def test_pruning_keeps_the_larger_half(run, format):
    w = normal(np.random.default_rng(0), (2, 40, 128), bf16)
    places = reference.dequantize(quantize(w, format, run, sparse=True)).reshape(-1, 4, 1 + ("fp4" in format))
    sizes = np.abs(w.astype(f32)).reshape(places.shape).max(axis=2)
    is_kept = places.any(axis=2)
    assert is_kept.sum(axis=1).max() == 2
    assert (sizes * is_kept).sum() >= 0.98 * np.sort(sizes)[:, 2:].sum()
    assert_close(
        places[is_kept].reshape(1, -1), w.astype(f32).reshape(places.shape)[is_kept].reshape(1, -1), 0.14
    )


@pytest.mark.small
@pytest.mark.parametrize(
    ("format", "dtype", "options"),
    [("mxfp4", bf16, {}), ("fp8_block", f16, {"element": "e5m2"}), ("nvfp4", f32, {"sparse": True})],
    ids=str,
)
def test_a_layer_decodes_its_weights_at_any_token_count(run, format, dtype, options):
    weights = quantized(LAYER._replace(dtype=dtype).inputs(0), format, **options)
    for tokens in (0, 3, 70):
        inputs = LAYER._replace(dtype=dtype).inputs(tokens)
        check_layer(run, inputs | {name: weights[name] for name in ("w_gate_up", "w_down")})


@pytest.mark.parametrize(
    ("target", "format"), [("sm_90a", "mxfp4"), ("sm_80", "mxint4"), ("gfx942", "nvfp4")]
)
def test_lowered_kernels_decode_on_every_gpu(target, format):
    inputs = quantized(Layer(2, 2, 64, 64, bf16).inputs(5), format)
    module = lower(tg.moe, *inputs.values(), target=target, stage="rocdl" if "gfx" in target else "nvvm")
    (y,) = simulate_ir(module, *arrays_in(inputs.values()))
    assert_close(y, reference.moe(**inputs), RMS_LIMIT[bf16])


@pytest.mark.small
def test_fp8_activations_are_right_repeat_and_ignore_other_tokens(run):
    format = "fp8_block"
    for tokens in (7, 110):
        inputs = quantized(LAYER.inputs(tokens), format)
        inputs["x"][1] = 0
        y = check_layer(run, inputs, WITH_FP8_ACTIVATIONS, activation_format=format)
        inputs["x"][0] = np.nan
        assert_same_bits([run("moe", **inputs, activation_format=format)[0][1:]], [y[1:]])


@pytest.mark.parametrize("run", [Interpreter(), *GPUS])
@pytest.mark.parametrize(("tokens", "schedule"), [(80, "hopper_swapped_fp8"), (140, "hopper_fp8")])
def test_fp8_wgmma_takes_linear_rows_that_start_within_a_block_of_scales(run, tokens, schedule):
    """One expert has a few rows, and the other more than a tile's."""
    inputs = Layer(2, 1, 128, 160, bf16).inputs(tokens)
    inputs["ids"][:, 0] = np.arange(tokens) % 16 == 0
    inputs["w_gate_up"][:, 256:] *= 8
    inputs = quantized(inputs, "fp8_block") | {"activation_format": "fp8_block"}
    assert str(tile_stage(split_call("moe", inputs)[0])).count(f'schedule = "{schedule}"') == 2
    check_layer(run, inputs, WITH_FP8_ACTIVATIONS)


@pytest.mark.parametrize("run", [Interpreter(cores=6), *GPUS])
def test_fp8_wgmma_splits_the_tiles_of_a_short_last_wave(run):
    """Seven tiles, the last of which has rows for both of its halves."""
    inputs = Layer(2, 1, 128, 128, bf16).inputs(740)
    inputs["ids"][:, 0] = np.arange(740) >= 400
    inputs = quantized(inputs, "fp8_block")
    check_layer(run, inputs, WITH_FP8_ACTIVATIONS, activation_format="fp8_block")


@without_cpu
def test_activations_with_a_scale_for_each_row(run):
    check_layer(
        run, quantized(LAYER.inputs(70), "fp8_row"), WITH_FP8_ACTIVATIONS, activation_format="fp8_row"
    )


@without_cpu
@pytest.mark.parametrize("format", ["fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"])
def test_a_quantised_result_has_its_scales_and_feeds_the_next_gemm(run, format):
    for rows, group_sizes in [(150, [130, 0, 9]), (9, [2, 0, 7])]:
        inputs = batches((320, 64), bf16, rows, group_sizes)
        h = tg.Quantized(format, *run("gated_gemm", **inputs, output_format=format))
        assert_close(
            reference.dequantize(h),
            reference.gated_gemm(**inputs, output_format=format),
            ROUNDING[format] / 2,
        )
        second = batches((32, 160), bf16, rows, group_sizes) | {"x": h, "activation": None}
        second["w"] = quantize(second["w"], format)
        assert_close(*run("gated_gemm", **second), reference.gated_gemm(**second), RMS_LIMIT[bf16])


@without_cpu
@pytest.mark.parametrize(
    ("format", "scales"), [("fp8", [0.02]), ("fp8_row", [0.01, 1, 0.1]), ("nvfp4", [0.003])]
)
def test_a_given_output_scale_replaces_the_one_that_would_be_found(run, format, scales):
    options = {"output_format": format, "output_scale": np.array(scales, f32)}
    for rows, group_sizes in [(150, [130, 0, 9]), (9, [2, 0, 7])]:
        inputs = batches((320, 64), bf16, rows, group_sizes)
        h = tg.Quantized(format, *run("gated_gemm", **inputs, **options))
        given = h.tensor_scale if format == "nvfp4" else np.unique(h.scales)
        assert given.tolist() == pytest.approx(sorted({scales[0], scales[-1]}))
        assert_close(reference.dequantize(h), reference.gated_gemm(**inputs, **options), ROUNDING[format] / 2)


def test_the_worked_example_in_kernel_units(run):
    """Its dq is the scale of w and its qC the reciprocal of the result's. -83.999438 rounds to -80."""
    w = tg.Quantized("fp8", np.array([[[40], [-36]]], e4m3), np.array([0.25], f32))
    given = {"x": np.ones((1, 1), f32), "w": w, "group_sizes": np.ones(1, np.int32)}
    output = {"output_format": "fp8", "output_scale": np.array([0.5], f32)}
    values, scales = run("gated_gemm", **given, alpha=1.702, beta=1.0, limit=7.0, **output)
    assert (values.item(), scales.item()) == (-80, 0.5)


@pytest.mark.parametrize(
    ("format", "shape", "message"),
    [("fp8", None, "got None"), ("mxfp8", (1,), "only the output formats"), ("nvfp4", (2,), "one float")],
)
def test_an_output_scale_must_suit_the_format(format, shape, message):
    scale = shape and np.ones(shape, f32)
    with pytest.raises(tg.InputError, match=f"^output_scale: .*{message}"):
        tg.gated_gemm(**batches((64, 8), f32, 2, [1, 1]), output_format=format, output_scale=scale)


@pytest.mark.parametrize("format", ["fp8_block", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_what_padding_holds_changes_no_bit_of_the_rows_or_their_scales(run, format):
    """Rows past the last group, and their scales, share a tile with the few real ones."""
    for rows, group_sizes in [(128, [3, 0, 2]), (16, [1, 2, 2])]:
        inputs = batches((256, 128) if format == "fp8_block" else (32, 64), bf16, rows, group_sizes)
        x = quantize(inputs["x"][:, None], format)
        values, scales = x.values[:, 0].copy(), x.scales[:, 0].copy()
        inputs |= {"w": quantize(inputs["w"], format), "x": tg.Quantized(format, values, scales)}
        results = []
        for byte in (0, 0x7F, 0x7E):
            values[5:].view(np.uint8)[:] = scales[5:].view(np.uint8)[:] = byte
            results.append(run("gated_gemm", **inputs, output_format=format))
            assert_same_bits(results[-1], results[0])
        assert reference.dequantize(tg.Quantized(format, *results[0]))[:5].any(axis=1).all()


@pytest.mark.slow
def test_scales_of_whole_rows_are_found_only_for_rows_that_were_written():
    inputs = quantized(Layer(2, 2, 64, 64, bf16).inputs(16), "fp8_row") | {"expert_offset": 1}
    inputs["activation_format"] = "fp8_row"
    assert_close(*Simulator("sm_80")("moe", **inputs), reference.moe(**inputs), WITH_FP8_ACTIVATIONS)


def test_each_half_has_its_own_tensor_scale_and_the_limit_is_in_model_units(run):
    fours, ones = np.tile(block(6, size=8).astype(np.int8), (1, 2, 1)), np.ones((1, 2, 1), e4m3)
    given = {"x": block(1, size=16), "group_sizes": np.ones(1, np.int32)}
    for halves, limit, expected in [([0.25, 0.5], 9.0, 1.462117), ([0.75, 0.25], 2.0, 1.761594)]:
        w = tg.Quantized("nvfp4", fours, ones, np.array([halves], f32))
        assert run("gated_gemm", **given, w=w, limit=limit)[0].item() == pytest.approx(expected, rel=1e-5)


@without_cpu
@pytest.mark.parametrize("format", ROUNDING)
def test_no_format_drops_a_limit(run, format):
    w = quantize(np.stack([block(3), block(1)], axis=1), format)
    (h,) = run("gated_gemm", x=block(1), w=w, group_sizes=np.ones(1, np.int32), limit=2.0)
    assert h.item() == pytest.approx(1.761594 * reference.dequantize(w)[0, 1, 0], rel=1e-5)


def test_a_deepseek_matrix_with_partial_blocks_serves_as_a_linear_layer():
    weight, scale_inv = torch.randn(136, 200).to(torch.float8_e4m3fn), torch.rand(2, 2)
    x, w = normal(np.random.default_rng(0), (5, 200), f32), tg.Quantized("fp8_block", weight, scale_inv)
    module = lower(lambda x, w: x @ w.T, x, w, target="sm_90a", stage="tile")
    (y,) = interpret(module, x, weight.float().numpy().astype(e4m3), scale_inv.numpy())
    expanded = weight.float() * scale_inv.repeat_interleave(128, 0).repeat_interleave(128, 1)[:136, :200]
    assert_allclose(y, x @ expanded.numpy().T, atol=1e-4)


def test_one_scale_may_have_no_axes():
    w = tg.Quantized("fp8", np.ones((2, 4, 8), e4m3), np.array(0.5, f32))
    assert_array_equal(w.dequantize(), np.full((2, 4, 8), 0.5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ("int7", np.zeros((4, 16), np.uint8), np.zeros((4, 1), np.uint8)),
            "format: got 'int7'; expected one of",
        ),
        (
            ("mxfp4", np.zeros((4, 16), f32), np.zeros((4, 1), np.uint8)),
            r"values: got f32\[4, 16\]; expected bytes",
        ),
        (("mxfp4", np.zeros((4, 16), np.uint8), np.zeros((4, 2), np.uint8)), r"scales: .* of shape \[4, 1\]"),
        (
            ("mxfp4", np.zeros((4, 20), np.uint8), np.zeros((4, 1), np.uint8)),
            "values: got rows of 40; .* of 32",
        ),
        (("fp8_block", np.zeros((2, 256, 128), e4m3), np.zeros((2, 1, 2), f32)), r"scales: .* \[2, 2, 1\]"),
        (("fp8", np.zeros((4, 8), e4m3), None), "scales: got nothing"),
    ],
)
def test_arrays_that_do_not_fit_their_format_are_refused(arguments, message):
    with pytest.raises(tg.InputError, match=f"^{message}"):
        tg.Quantized(*arguments)


def test_hopper_multiplies_fp8_as_it_is_only_when_asked():
    inputs = quantized(LAYER.inputs(1), "fp8_block")
    for options, schedule in [({"activation_format": "fp8_block"}, "hopper_fp8"), ({}, "hopper_mixed")]:
        program, _ = split_call("moe", inputs | options)
        text = str(lower(program, *program.specs, target="sm_90a", stage="kernels"))
        chosen = [line for line in text.splitlines() if "grouped_gemm" in line and "_few" not in line]
        assert [f'schedule = "{schedule}"' in line for line in chosen] == [True, True]
