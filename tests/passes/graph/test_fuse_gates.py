import numpy as np
import pytest
import torch
from torch.nn.functional import softplus

import tilegate as tg
from tests.support.checks import assert_close
from tests.support.passes import run_pass
from tilegate import reference
from tilegate.compiling import lower

HEADS = 4
SPECS = tg.Spec(("T", HEADS, 16), "f32"), tg.Spec(("T", HEADS), "f32"), tg.Spec(("T", HEADS), "f32")


class Layer(torch.nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate
        self.logs, self.bias = (torch.nn.Parameter(torch.linspace(-2, 1, HEADS) * sign) for sign in (1, -1))

    def forward(self, x, a, b):
        gate = self.gate(a, self.logs, self.bias)
        return tg.linear_attention(x, x, x, gate, b.sigmoid(), delta=True, l2norm=True)[0]


def usual(a, logs, bias):
    return -logs.exp() * softplus(a + bias)


@pytest.mark.parametrize(
    ("gate", "is_fused"),
    [
        (usual, True),
        (lambda a, logs, bias: -a.abs().log1p(), False),
        (lambda a, logs, bias: softplus(bias + a) * -logs.exp(), True),
        (lambda a, logs, bias: -logs.exp() * softplus(a + bias, threshold=1), False),
        (lambda a, logs, bias: -logs.exp() * softplus(a + bias, beta=2), False),
        (lambda a, logs, bias: usual(a, logs[:1], bias), False),
        (lambda a, logs, bias: usual(a[:, :1], logs, bias), False),
    ],
)
def test_only_the_operators_own_gate_is_folded(gate, is_fused):
    text = str(run_pass("fuse-gates", lower(Layer(gate), *SPECS, target="cpu", stage="graph")))
    assert ('gate = "softplus"' in text, '"log1p"' not in text) == (is_fused, is_fused)
    assert 'beta_activation = "sigmoid"' in text


@torch.no_grad()
def test_folded_gates_give_the_same_result_with_no_launch():
    layer, rng = Layer(usual), np.random.default_rng(0)
    x, a, b = (rng.standard_normal((70, *spec.shape[1:]), np.float32) for spec in SPECS)
    module = tg.compile(layer, *SPECS, target="cpu")
    gate = usual(torch.from_numpy(a), layer.logs, layer.bias).numpy()
    expected = reference.linear_attention(x, x, x, gate, 1 / (1 + np.exp(-b)), delta=True, l2norm=True)[0]
    assert_close(module(x, a, b), expected, 2e-5)
    assert "kernel.fused" not in module.ir("kernels")
