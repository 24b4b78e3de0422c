import numpy as np
import pytest
import torch

import tilegate as tg
from tests.passes.kernels.programs import labels
from tilegate.compiling import lower


class Router(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def forward(self, logits):
        if self.form == "softmax of the chosen":
            chosen, ids = logits.topk(3)
            return ids.int(), chosen.softmax(1)
        chosen, ids = logits.softmax(-1, dtype=torch.float32).topk(3)
        shares = chosen / chosen.sum(-1, keepdim=True) if self.form == "renormalised" else chosen
        return ids.int(), shares.half()


@pytest.mark.parametrize("form", ["shares of all", "renormalised", "softmax of the chosen"])
def test_a_router_is_one_launch_and_gives_what_torch_does(form):
    router, spec = Router(form), tg.Spec(("T", 24), "f32")
    module = lower(router, spec, target="cpu", stage="kernels")
    assert [label for label in labels(module) if label != "fused_cast"] == ["route"]

    logits = torch.randn(5, 24, generator=torch.Generator().manual_seed(0))
    logits[4, 7] = torch.nan
    (ids, weights), (wanted_ids, wanted) = tg.compile(module)(logits.numpy()), router(logits)
    np.testing.assert_array_equal(ids[:4], wanted_ids[:4])
    np.testing.assert_allclose(weights, wanted, rtol=1e-5 if wanted.dtype == torch.float32 else 1e-3)
