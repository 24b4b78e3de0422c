"""The ways in which a GPU multiplies 16-bit tokens by quantised weights: dots, `swapped` and wgmma."""

from functools import partial
from itertools import product

import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators.test_formats import check_layer, quantize, quantized
from tests.frontend.operators.test_moe import Layer
from tests.passes.graph.layers import silu
from tests.support.checks import RMS_LIMIT, assert_close, bf16, f16, normal
from tests.support.passes import pin_variant
from tests.support.places import GPUS, Interpreter, _from_gpu, _to_gpu, as_tuple
from tilegate import reference
from tilegate.compiling import lower
from tilegate.passes.kernels.dense_variants import Variant
from tilegate.runtime.quantized import arrays_in, gather
from tilegate.simulator import simulate_ir
from tilegate.simulator.tile import interpret

FORMATS = {
    "mxfp4": (bf16, {}),
    "int4": (bf16, {"group_size": 32, "zero_points": True}),
    "fp8_block": (bf16, {}),
    "nvfp4": (f16, {}),
    "int8": (f16, {"group_size": -1, "zero_points": True}),
    "mxint4": (f16, {}),
    "mxfp8": (bf16, {"sparse": True}),
    "fp8_row": (bf16, {}),
}
WAYS = {
    "dots": (1, None),
    "swapped": (20, Variant(32, "swapped", {"rows": 32}, 1)),
    "wgmma": (150, None),
    "half a tile in splits": (20, Variant(32, "swapped", {"rows": 16}, 2)),
    "narrow wgmma": (20, Variant(32, "hopper_mixed", {"rows": 32, "columns": 128}, 1)),
}
"""The rows, and a variant that so small a matrix would not get."""
PRODUCTS = {
    "merged": lambda x, a, b, residual: (x @ a.T, x @ b.T),
    "gated": lambda x, a, b, residual: silu(x @ a.T) * (x @ b.T),
    "residual": lambda x, a, b, residual: x @ a.T + residual,
}
ON_HOPPER = pytest.param("sm_90a", marks=pytest.mark.gpu(target="sm_90a"))


def run_at(where, module, arguments):
    if where == "interpreter":
        return as_tuple(interpret(module, *arrays_in(arguments)))
    if where == "sm_90a":
        tensors = gather({str(n): x for n, x in enumerate(arguments)}, map(_to_gpu, arrays_in(arguments)))
        return tuple(map(_from_gpu, as_tuple(tg.compile(module)(*tensors))))
    return as_tuple(
        simulate_ir(lower(module, stage="rocdl" if "gfx" in where else "nvvm"), *arrays_in(arguments))
    )


def cases():
    """Each way meets every fusion, with one format or another."""
    for (place, format), (number, way) in product(enumerate(FORMATS), enumerate(WAYS)):
        case, is_portable = (format, way, list(PRODUCTS)[(place + number) % 3]), "wgmma" not in way
        if is_portable or "sparse" not in FORMATS[format][1]:
            is_quick = (place, number) in [(0, 0), (0, 2), (1, 3)]
            yield pytest.param("simulated sm_90a", *case, marks=[pytest.mark.slow] * (not is_quick))
            yield pytest.param("sm_90a", *case, marks=pytest.mark.gpu(target="sm_90a"))
        for target in ("sm_80", "gfx942") if place < 3 and way != "narrow wgmma" else ():
            yield pytest.param(f"simulated {target}", *case, marks=pytest.mark.slow)


@pytest.mark.parametrize(("where", "format", "way", "fusion"), list(cases()))
def test_products_are_those_of_the_dequantised_weights(where, format, way, fusion, monkeypatch):
    rng, (dtype, options), target = np.random.default_rng(0), FORMATS[format], where.split()[-1]
    function, (rows, variant), depth = PRODUCTS[fusion], WAYS[way], 1216 if way == "dots" else 320
    pin_variant(monkeypatch, variant)
    weights = [quantize(normal(rng, (72, depth), dtype, depth**-0.5), format, **options) for _ in range(2)]
    arguments = [normal(rng, (rows, depth), dtype), *weights, normal(rng, (rows, 72), dtype)]
    module = lower(function, *arguments, target=target, stage="tile")
    assert ("tile.dot" in str(module)) == (way == "dots")
    assert ('schedule = "hopper_mixed"' in str(module)) == ("wgmma" in way and target == "sm_90a")
    wide = [
        reference.dequantize(a) if isinstance(a, tg.Quantized) else a.astype(np.float64) for a in arguments
    ]
    for actual, expected in zip(run_at(where, module, arguments), as_tuple(function(*wide)), strict=True):
        assert_close(actual, expected, RMS_LIMIT[dtype])


@pytest.mark.parametrize("run", [Interpreter(), *GPUS])
def test_interleaved_experts_whose_widths_fill_no_tile(run):
    """As in gpt-oss. Its scales' rows are not even whole words."""
    rng, layer = np.random.default_rng(0), Layer(2, 2, 160, 96, bf16)
    given = {name: w for name, w in quantized(layer.inputs(0), "mxfp4").items() if name.startswith("w_")}
    given |= {"gate_up_bias": normal(rng, (2, 192), bf16), "down_bias": normal(rng, (2, 160), bf16)}
    for tokens in (12, 100, 230):  # the last two have tiles of every height
        check_layer(run, layer.inputs(tokens) | given, interleaved=True, alpha=1.702, beta=1.0, limit=7.0)


@pytest.mark.parametrize("tokens", [pytest.param(2, marks=pytest.mark.slow), 40])
@pytest.mark.parametrize("where", ["simulated sm_90a", ON_HOPPER])
@pytest.mark.parametrize(
    "format", ["mxfp4", *(pytest.param(f, marks=pytest.mark.slow) for f in [*FORMATS][1:])]
)
def test_experts_with_few_tokens(format, where, tokens):
    """GEMVs; or experts with half a tile, a whole one and more than one. Rows of weights differ in size."""
    (dtype, options), rng = FORMATS[format], np.random.default_rng(0)
    inputs = Layer(4, 1, 640, 96, dtype).inputs(tokens)
    inputs["ids"][:, 0] = np.searchsorted([1, 13], np.arange(tokens), "right")
    for name in "w_gate_up", "w_down":
        inputs[name] *= (
            2.0 ** rng.integers(0, 12 if dtype == bf16 else 2, (*inputs[name].shape[:2], 1))
        ).astype(dtype)
    inputs = quantized(inputs, format, **options | ({"sparse": False} if "sparse" in options else {}))
    module = lower(tg.moe, *inputs.values(), target="sm_90a", stage="tile")
    assert ("hopper_swapped_mixed" in str(module)) == (tokens == 40)
    (y,) = run_at(where, module, list(inputs.values()))
    assert_close(y, reference.moe(**inputs), RMS_LIMIT[dtype])


@pytest.mark.parametrize("where", ["simulated sm_90a", ON_HOPPER])
@pytest.mark.parametrize(
    ("format", "top_k"),
    [("mxfp4", 4), ("int4", 10), *(pytest.param("int4", k, marks=pytest.mark.slow) for k in (1, 7, 16))],
)
def test_warpgroups_share_a_tokens_experts_of_nibbles(format, top_k, where):
    """A simulated block has more tiles than can wait to be added up. Seven experts' warps make no fours."""
    inputs = quantized(Layer(16, top_k, 288, 128, bf16).inputs(1), format)
    inputs["ids"][0, 1:2] = -1
    bias = normal(np.random.default_rng(0), (16, 288), bf16)
    arguments = [bias, *inputs.values()]
    module = lower(lambda b, *rest: tg.moe(*rest, down_bias=b), *arguments, target="sm_90a", stage="tile")
    assert ("combiner" in str(module)) == (top_k != 7)
    assert_close(*run_at(where, module, arguments), reference.moe(**inputs, down_bias=bias), RMS_LIMIT[bf16])


@pytest.mark.parametrize(("format", "depth"), [("mxfp4", 32), ("int4", 64)])
def test_rows_of_one_block_are_shorter_than_a_stage(format, depth):
    rng = np.random.default_rng(0)
    x, w = normal(rng, (70, depth), bf16), quantize(normal(rng, (24, depth), bf16), format)
    (y,) = interpret(lower(lambda x, w: x @ w.T, x, w, target="sm_90a", stage="tile"), *arrays_in([x, w]))
    assert_close(y, x.astype(np.float64) @ reference.dequantize(w).T, RMS_LIMIT[bf16])


def test_pins_of_the_swapped_schedule_still_select_it():
    inputs = quantized(Layer(2, 2, 64, 64, bf16).inputs(70), "mxfp4")
    layer = partial(tg.moe, tiling={"warps": 8, "columns": 128, "depth": 64})
    text = str(lower(lambda *arrays: layer(*arrays), *inputs.values(), target="sm_90a", stage="kernels"))
    assert text.count('schedule = "swapped"') == 2


@pytest.mark.parametrize("way", ["dots", "swapped", "wgmma"])
@pytest.mark.parametrize("where", ["interpreter", ON_HOPPER])
def test_every_exponent_whose_weights_are_finite_is_a_scale(where, way, monkeypatch):
    """Blocks take turns at two scales, and small or large tokens make up for them."""
    rng, (rows, variant) = np.random.default_rng(0), WAYS[way]
    pin_variant(monkeypatch, variant)
    exponents = np.tile(np.stack([np.arange(128), np.arange(125, 253)], 1), 16).astype(np.uint8)
    w = tg.Quantized("mxfp4", rng.integers(-128, 128, (128, 512), np.int8), exponents.view(np.int8))
    x = (rng.standard_normal((rows, 1024)) * np.tile([2.0**62, 2.0**-63], 16).repeat(32)).astype(bf16)
    (y,) = run_at(where, lower(lambda x, w: x @ w.T, x, w, target="sm_90a", stage="tile"), [x, w])
    units = 2.0 ** (np.arange(128) - 65)
    assert_close(y / units, x.astype(np.float64) @ reference.dequantize(w).T / units, RMS_LIMIT[bf16])
