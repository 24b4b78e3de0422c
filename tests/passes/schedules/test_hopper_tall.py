from dataclasses import replace

import pytest

import tilegate as tg
from tests.passes.graph.layers import GPUS, Layer, silu
from tests.support.assemblers import check_ptx
from tests.support.passes import pin_variant
from tilegate.passes.kernels.dense_variants import Variant

PLAIN = Layer(lambda x, w: x @ w.T, "T 136, 136 136")
MERGED = Layer(lambda x, q, k, b: (x @ q.T + b, x @ k.T), "T 136, 200 136, 72 136, 200")
GATED = Layer(lambda x, gate, up: silu(x @ gate.T) * (x @ up.T), "T 136, 136 136, 136 136")
RESIDUAL = Layer(lambda x, w, residual: x @ w.T + residual, "T 136, 136 136, T 136")
WHOLE_RUNS = Layer(lambda x, q, k: (x @ q.T, x @ k.T), "T 136, 192 136, 64 136")
SLOW = pytest.mark.slow


def use_tall_tiles(monkeypatch, columns):
    variant = Variant(16384, "hopper_tall", {"columns": columns}, splits=1)
    pin_variant(monkeypatch, variant)


@pytest.mark.parametrize("where", ["simulated sm_90a", GPUS[1]])
@pytest.mark.parametrize(
    ("layer", "columns"),
    [
        (RESIDUAL, 128),
        pytest.param(MERGED, 192, marks=SLOW),
        pytest.param(GATED, 64, marks=SLOW),
        pytest.param(PLAIN, 256, marks=SLOW),
        pytest.param(RESIDUAL, 64, marks=SLOW),
        (WHOLE_RUNS, 128),
        pytest.param(replace(GATED, shapes="T 136, 192 136, 192 136"), 128, marks=SLOW),
    ],
    ids=["residual", "merged", "gated", "widest", "narrowest", "no zeros", "gated without zeros"],
)
def test_it_takes_every_fusion_at_any_height(monkeypatch, layer, columns, where):
    use_tall_tiles(monkeypatch, columns)
    for tokens in [20, 330] if where.startswith("simulated") else range(1, 16384, 1021):
        layer.check(where, tokens)


@SLOW
@pytest.mark.parametrize(
    ("layer", "columns"), [(GATED, 128), (PLAIN, 64), (PLAIN, 256), (RESIDUAL, 128), (RESIDUAL, 192)]
)
def test_the_heights_share_their_accumulators_registers(monkeypatch, tmp_path, layer, columns):
    use_tall_tiles(monkeypatch, columns)
    monkeypatch.setenv("TILEGATE_CACHE_DIR", str(tmp_path))
    large = replace(layer, shapes=layer.shapes.replace("136", "1536"))
    check_ptx(tg.compile(large.function, *large.specs, target="sm_90a").asm(), "sm_90a")


@pytest.mark.parametrize("columns", [256, 320, 448])
def test_strips_cover_every_band_also_where_the_last_is_narrow(monkeypatch, columns):
    use_tall_tiles(monkeypatch, 64)
    Layer(lambda x, w: x @ w.T, f"T 64, {columns} 64").check("interpreter", 4400)
