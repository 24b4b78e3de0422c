import pytest

import tilegate as tg
from tests.frontend.operators.test_matmul import Product
from tests.frontend.operators.test_moe import Layer, check
from tests.passes.kernels.programs import graph_of
from tests.support.checks import bf16
from tests.support.passes import pin_variant, run_pass
from tests.support.places import GPUS, Interpreter
from tilegate.compiling import lower
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels.gemm import GroupedGemm, SplitKGemm, SplitKReduce
from tilegate.dialect.targets import TARGETS
from tilegate.passes.kernels.dense_variants import BOUNDS, Variant
from tilegate.passes.kernels.tiling_space import TilingSpace
from tilegate.passes.schedules.gemm.hopper import HopperGemm

DEEP = Product("Linear", "M 7208, 136 7208, 136", bf16)
WIDE = Product("Linear", "M 584, 1400 584, 1400", bf16)
ROWS = sorted({0, 1, *BOUNDS, *(bound + 1 for bound in BOUNDS)})


def tiled(shapes, target="sm_90a"):
    product = Product("Linear", shapes, bf16)
    return run_pass("choose-tilings", lower(product, *product.specs, target=target, stage="graph"))


def running(module, rows):
    return [op for op in find(module, GroupedGemm) if sizes.evaluate(sizes.parse(op.only_if), {"M": rows})]


@pytest.mark.parametrize("target", [name for name, target in TARGETS.items() if target.is_gpu])
def test_one_variant_runs_at_any_size_and_stays_within_its_bound(target):
    module = tiled("M 4096, 1024 4096", target)
    with module.context:
        for rows in ROWS:
            (writer,) = [op for op in running(module, rows) if not isinstance(op, SplitKGemm)]
            assert rows <= (writer.most_rows or rows)
            assert len(running(module, rows)) == 1 + isinstance(writer, SplitKReduce)


@pytest.mark.parametrize("shapes", ["M 4096, 4096 4096", "M 3072, 1024 3072", "64 4096, 4096 4096"])
def test_few_rows_still_fill_half_the_sms(shapes):
    module, target = tiled(shapes), TARGETS["sm_90a"]
    with module.context:
        for rows in (64, 256):
            op = running(module, rows)[0]
            assert TilingSpace(op, target).schedule.tiled(op.tiling).work_at(rows).tiles >= 64


@pytest.mark.parametrize("rows", [1, 64, 5000])
def test_a_fixed_number_of_rows_compiles_one_variant(rows):
    module = tiled(f"{rows} 4096, 4096 4096")
    with module.context:
        assert len([op for op in find(module, GroupedGemm) if not isinstance(op, SplitKGemm)]) == 1
    assert "only_if" not in str(module)


def test_partial_sums_take_no_room_for_rows_that_are_never_split():
    module = tiled(DEEP.shapes)
    with module.context:
        split = next(op for op in running(module, 16) if isinstance(op, SplitKGemm))
        assert sizes.evaluate(split.output_types["y"].shape[0], {"M": 10**6}) == split.most_rows


@pytest.mark.parametrize(
    "where", ["interpreter", *(pytest.param(t, marks=pytest.mark.gpu(target=t)) for t in ("sm_80", "sm_90a"))]
)
@pytest.mark.parametrize("product", [DEEP, WIDE], ids=str)
def test_every_variant_is_right(product, where):
    for rows in [0, 17, 65, 257] if where == "interpreter" else [*ROWS[:24], *ROWS[24::9]]:
        product.check(where, M=rows)


@pytest.mark.parametrize("run", [Interpreter(), *GPUS])
@pytest.mark.parametrize("format", [None, pytest.param("mxfp4", marks=pytest.mark.slow)])
def test_a_shared_expert_keeps_its_gate_and_its_scales(run, format):
    inputs, shared = Layer(1, 1, 7168, 32, bf16).inputs(20), Layer(1, 1, 7168, 96, bf16).inputs(0, seed=1)
    for name in ("gate_up", "down"):
        weights = shared[f"w_{name}"][0]
        inputs[f"shared_{name}"] = tg.quantize(weights, format) if format else weights
    assert (
        "shared_up_"
        in str(run_pass("specialize-gemms", graph_of("moe", inputs))).partition("split_k_reduce")[2]
    )
    check(run, inputs)


@pytest.mark.parametrize(
    "target", ["sm_90a", *(pytest.param(t, marks=pytest.mark.slow) for t in ("sm_80", "gfx942"))]
)
def test_every_thread_of_a_split(target):
    product = Product("Linear", "33 16392, 16 16392, 16", bf16)
    assert "split_k_gemm" in str(tiled(product.shapes, target))
    product.check(f"simulated {target}")


def test_rows_that_leave_a_wave_nearly_empty_get_other_tiles():
    module, target = tiled("M 4096, 6144 4096"), TARGETS["sm_90a"]
    with module.context:
        for rows in (700, 1500, 2100):
            (op,) = running(module, rows)
            tiles = TilingSpace(op, target).schedule.tiled(op.tiling).work_at(rows).tiles
            assert tiles / sizes.round_up(tiles, target.chip.cores) > 0.8


@pytest.mark.parametrize(
    "where", ["simulated sm_90a", pytest.param("sm_90a", marks=pytest.mark.gpu(target="sm_90a"))]
)
@pytest.mark.parametrize("splits", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_last_tile_of_rows_overlaps_the_one_before(monkeypatch, where, splits):
    """The cluster also has a fourth tile, which does not exist."""
    tiling = {"rows": 64, "columns": 48} | ({"cluster": 2} if splits == 1 else {})
    pin_variant(monkeypatch, Variant(256, "hopper", tiling, splits))
    Product("Linear", "130 136, 40 136, 40", bf16).check(where)


@pytest.mark.parametrize("columns", HopperGemm.DENSE_COLUMNS)
def test_a_tile_of_any_width_stores_all_its_columns(monkeypatch, columns):
    variant = Variant(64, "hopper", {"rows": 64, "columns": columns, "cluster": 1}, splits=1)
    pin_variant(monkeypatch, variant)
    Product("Linear", f"20 136, {2 * columns} 136", bf16).check("interpreter")


@pytest.mark.parametrize(
    "where", ["simulated sm_90a", pytest.param("sm_90a", marks=pytest.mark.gpu(target="sm_90a"))]
)
@pytest.mark.parametrize(("splits", "pins"), [(1, {"cluster": 1}), (1, {"cluster": 2}), (2, {})], ids=str)
def test_tokens_that_never_fill_a_tile_come_by_cp_async(monkeypatch, where, splits, pins):
    tiling = {"rows": 64, "columns": 32} | pins
    pin_variant(monkeypatch, Variant(64, "hopper", tiling, splits))
    product = Product("Linear", f"37 {264 * splits}, 72 {264 * splits}, 72", bf16)
    assert "cp.async.cg" in str(lower(product, *product.specs, target="sm_90a", stage="nvvm"))
    product.check(where)
