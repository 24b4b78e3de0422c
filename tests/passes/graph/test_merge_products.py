import pytest
import torch

import tilegate as tg
from tests.passes.graph.layers import PLACES, THREADS, Layer, silu
from tests.support.passes import filecheck

QKV = Layer(lambda x, q, k, v: (x @ q.T, x @ k.T, x @ v.T), "T 72, 136 72, 24 72, 64 72")
GATED = Layer(lambda x, gate, up: silu(x @ gate.T) * (x @ up.T), "T 72, 88 72, 88 72")


def test_products_of_one_input_take_their_weights_where_they_lie():
    filecheck(
        QKV.after("merge-products"),
        """
        CHECK-NOT: tg.concatenate
        CHECK: :3 = "kernel.grouped_gemm"{{.*}}names = ["x", "w", "w_1", "w_2"]
        CHECK-NOT: kernel.grouped_gemm
        """,
    )


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_two_products_that_meet_are_never_stored(target):
    assert GATED.launches(100, target) == ["gated_linear"]


def test_a_product_waits_for_weights_that_another_makes():
    layer = Layer(lambda x, w: x @ (x @ w.T).T, "64 64, 64 64")
    assert layer.launches(0, "cpu") == ["linear", "linear"]


@pytest.mark.parametrize("where", [*PLACES, "simulated sm_90a"])
def test_a_product_of_one_column_joins_the_others(where):
    layer = Layer(QKV.function, "T 64, 1 64, 64 64, 32 64")
    assert layer.launches(100) == ["merged_linear"]
    layer.check(where, 100)


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("layer", [QKV, GATED], ids=["qkv", "gated"])
def test_every_variant_is_right(layer, where):
    for tokens in (0, 1, 33, 130):
        layer.check(where, tokens)


@pytest.mark.parametrize("where", THREADS)
def test_every_thread_finds_its_product(where):
    for tokens in (2, 33):
        QKV.check(where, tokens)


class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.gate, self.up = (torch.nn.Linear(72, width) for width in (136, 24, 64, 64))

    def forward(self, x, h):
        return self.q(x), self.k(x), self.gate(h).relu() * self.up(h)


@pytest.mark.slow
def test_each_product_keeps_its_own_bias():
    torch.manual_seed(0)
    model, spec = Biased().bfloat16().requires_grad_(False), tg.Spec(("T", 72), "bf16")
    module = tg.compile(model, spec, spec, target="sm_90a")
    for tokens in (1, 17):
        x, h = torch.randn(2, tokens, 72).bfloat16()
        for actual, wanted in zip(tg.simulate(module, x, h), model(x, h), strict=True):
            torch.testing.assert_close(actual, wanted, atol=2e-2, rtol=2e-2)
