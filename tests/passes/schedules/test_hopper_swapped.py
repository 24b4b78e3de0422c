import pytest

from tests.passes.graph.layers import GPUS, Layer, silu
from tests.support.passes import filecheck

LAYERS = {
    "merged": Layer(lambda x, q, k, v: (x @ q.T, x @ k.T, x @ v.T), "20 1096, 40 1096, 1 1096, 24 1096"),
    "gated": Layer(lambda x, gate, up: silu(x @ gate.T) * (x @ up.T), "20 1096, 40 1096, 40 1096"),
    "residual": Layer(lambda x, w, residual: x @ w.T + residual, "20 1096, 40 1096, 20 40"),
}


@pytest.mark.parametrize("where", ["simulated sm_90a", GPUS[1]])
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_it_takes_every_fusion(layer, where):
    assert 'schedule = "hopper_swapped"' in str(layer.after("select-schedules"))
    layer.check(where, 20)


def test_it_prefetches_before_it_waits_and_writes_no_tensor_map():
    filecheck(
        LAYERS["residual"].after("lower-to-threads"),
        """
        CHECK-NOT: tensormap
        CHECK: cp.async.bulk.prefetch.L2
        CHECK: griddepcontrol.wait
        CHECK-NOT: griddepcontrol
        CHECK: cp.async.cg.shared.global
        CHECK: griddepcontrol.launch_dependents
        CHECK: end of role 1
        """,
    )
