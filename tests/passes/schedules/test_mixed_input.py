"""The three ways in which a GPU multiplies 16-bit tokens by quantised weights: dots, `swapped` and wgmma."""

import numpy as np
import pytest

import tilegate as tg
from tests.frontend.operators.test_formats import check_layer, quantize, quantized
from tests.frontend.operators.test_moe import Layer
from tests.passes.graph.layers import silu
from tests.support.checks import RMS_LIMIT, assert_close, bf16, f16, normal
from tests.support.passes import run_pass
from tests.support.places import GPUS, Interpreter, _from_gpu, _to_gpu, as_tuple
from tilegate import reference
from tilegate.compiling import lower
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels.gemm import GroupedGemm
from tilegate.runtime.quantized import arrays_in, gather
from tilegate.simulator import simulate_ir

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
WAYS = {1: "tile.dot", 20: '"swapped"', 150: "hopper_mixed"}
PRODUCTS = {
    "merged": lambda x, a, b, residual: (x @ a.T, x @ b.T),
    "gated": lambda x, a, b, residual: silu(x @ a.T) * (x @ b.T),
    "residual": lambda x, a, b, residual: x @ a.T + residual,
}


def cases():
    """By default each way meets two formats and two fusions."""
    for place, format in enumerate(FORMATS):
        for way, rows in enumerate(WAYS):
            fusion = list(PRODUCTS)[(place + way) % 3]
            marks = [pytest.mark.slow] * (place >= 2)
            yield pytest.param("simulated sm_90a", format, rows, fusion, marks=marks)
            yield pytest.param("sm_90a", format, rows, fusion, marks=pytest.mark.gpu(target="sm_90a"))
            if place < 3:
                for target in ("sm_80", "gfx942"):
                    yield pytest.param(f"simulated {target}", format, rows, fusion, marks=pytest.mark.slow)


def pinned(function, arguments, target, rows):
    """So small a matrix would get no variant for 20 rows."""
    module = run_pass("specialize-gemms", lower(function, *arguments, target=target, stage="graph"))
    with module.context:
        for op in find(module, GroupedGemm) if rows == 20 else ():
            op.tiling = {"rows": 32}
    return module


@pytest.mark.parametrize(("where", "format", "rows", "fusion"), list(cases()))
def test_products_are_those_of_the_dequantised_weights(where, format, rows, fusion):
    rng, (dtype, options), target = np.random.default_rng(0), FORMATS[format], where.split()[-1]
    function, depth = PRODUCTS[fusion], 1216 if rows == 1 else 320
    weights = [quantize(normal(rng, (72, depth), dtype, depth**-0.5), format, **options) for _ in range(2)]
    arguments = [normal(rng, (rows, depth), dtype), *weights, normal(rng, (rows, 72), dtype)]
    if target == where:
        tensors = gather(dict(zip("xabr", arguments, strict=True)), map(_to_gpu, arrays_in(arguments)))
        results = map(_from_gpu, as_tuple(tg.compile(pinned(function, arguments, target, rows))(*tensors)))
    else:
        module = lower(pinned(function, arguments, target, rows), stage="tile")
        assert target != "sm_90a" or "sparse" in options or WAYS[rows] in str(module)
        module = lower(module, stage="rocdl" if "gfx" in target else "nvvm")
        results = as_tuple(simulate_ir(module, *arrays_in(arguments)))
    wide = [
        reference.dequantize(a) if isinstance(a, tg.Quantized) else a.astype(np.float64) for a in arguments
    ]
    for actual, expected in zip(results, as_tuple(function(*wide)), strict=True):
        assert_close(actual, expected, RMS_LIMIT[dtype])


@pytest.mark.parametrize("run", [Interpreter(), *GPUS])
def test_interleaved_experts_whose_widths_fill_no_tile(run):
    """As in gpt-oss. Its scales' rows are not even whole words."""
    rng, layer = np.random.default_rng(0), Layer(2, 2, 160, 96, bf16)
    given = {name: w for name, w in quantized(layer.inputs(0), "mxfp4").items() if name.startswith("w_")}
    given |= {"gate_up_bias": normal(rng, (2, 192), bf16), "down_bias": normal(rng, (2, 160), bf16)}
    for tokens in (12, 140):
        check_layer(run, layer.inputs(tokens) | given, interleaved=True, alpha=1.702, beta=1.0, limit=7.0)
