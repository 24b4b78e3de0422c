from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilegate as tg
from tests.passes.graph.layers import GPUS, Layer, silu
from tests.support.assemblers import check_ptx
from tests.support.checks import assert_close
from tests.support.passes import filecheck, pin_variant
from tilegate import reference
from tilegate.compiling import lower
from tilegate.passes.kernels.dense_variants import Variant
from tilegate.simulator import simulate_ir

LAYERS = {
    "merged": Layer(lambda x, q, k, v: (x @ q.T, x @ k.T, x @ v.T), "20 1096, 40 1096, 1 1096, 24 1096"),
    "gated": Layer(lambda x, gate, up: silu(x @ gate.T) * (x @ up.T), "20 1096, 40 1096, 40 1096"),
    "residual": Layer(lambda x, w, residual: x @ w.T + residual, "20 1096, 40 1096, 20 40"),
}


@pytest.fixture(autouse=True)
def whatever_the_cost_model_prefers(monkeypatch):
    variant = Variant(32, "hopper_swapped", {"rows": 32, "columns": 16}, splits=1)
    pin_variant(monkeypatch, variant)


@pytest.mark.parametrize("where", ["simulated sm_90a", GPUS[1]])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_it_takes_every_fusion(layer, where):
    assert 'schedule = "hopper_swapped"' in str(layer.after("select-schedules"))
    layer.check(where, 20)


def test_ptxas_overlaps_the_wgmmas_of_merged_products():
    layer = replace(LAYERS["merged"], shapes="8 2048, 4096 2048, 512 2048, 512 2048")
    check_ptx(tg.compile(layer.function, *layer.specs, target="sm_90a").asm(), "sm_90a")


def test_it_prefetches_before_it_waits_and_writes_no_tensor_map():
    filecheck(
        LAYERS["residual"].after("lower-to-threads"),
        """
        CHECK-NOT: tensormap
        CHECK: prefetch.global.L2
        CHECK: griddepcontrol.wait
        CHECK-NOT: griddepcontrol
        CHECK: cp.async.cg.shared.global
        CHECK: griddepcontrol.launch_dependents
        CHECK: end of role 1
        """,
    )


def test_experts_come_by_tma_and_leave_l2_first():
    def layer(x, w_gate_up, w_down, ids, weights):
        return tg.moe(x, w_gate_up, w_down, ids, weights)

    rng = np.random.default_rng(0)
    arrays = [
        (rng.standard_normal(shape) / 8).astype(bfloat16)
        for shape in [(20, 136), (4, 144, 136), (4, 136, 72)]
    ]
    arrays += [rng.integers(-1, 3, (20, 2), np.int32), rng.random((20, 2), np.float32)]
    module = lower(layer, *arrays, target="sm_90a", stage="nvvm")
    assert str(module).count('schedule = "hopper_swapped"') == 2
    assert "complete_tx::bytes.L2::cache_hint" in str(module)
    assert_close(simulate_ir(module, *arrays)[0], reference.moe(*arrays), 5e-3)
