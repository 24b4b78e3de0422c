"""flash-linear-attention's own entry points, once ours are registered. `make test-vllm` installs it."""

import pytest
import torch

from tests.support.checks import assert_close
from tilegate import reference
from tilegate.compat.fla import register_backend

backends = pytest.importorskip("fla.backends")
ops = pytest.importorskip("fla.ops")


@pytest.fixture
def tokens():
    register_backend()
    torch.manual_seed(0)
    q, k, v, g = torch.randn(4, 1, 80, 2, 32)
    return {"q": q, "k": k, "v": v, "g": -0.1 * g.abs(), "beta": torch.rand(1, 80, 2)}


@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_a_forward_pass_is_taken(tokens, name):
    if name != "chunk_kda":
        tokens["g"] = tokens["g"][..., 0]
    bounds = torch.tensor([0, 70, 80])
    results = getattr(ops, name)(
        **tokens, cu_seqlens=bounds, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    o, states = reference.linear_attention(*(x[0] for x in tokens.values()), True, bounds, l2norm=True)
    assert_close(results[0][0].numpy(), o, 2e-5)
    assert_close(results[1].numpy(), states, 2e-5)


def test_other_calls_are_left_with_a_reason(tokens, monkeypatch):
    backend = backends._function_registries[backends.unwrap(ops.chunk_kda)].get_active()
    assert backend.verify("chunk_kda", **tokens, chunk_size=64) == (True, None)
    for change, reason in [
        ({"v": tokens["v"].clone().requires_grad_()}, "no backward pass"),
        ({"v": tokens["v"].bfloat16()}, "of one type"),
        ({"return_intermediate_states": True}, "return_intermediate_states"),
    ]:
        is_taken, why = backend.verify("chunk_kda", **tokens | change)
        assert not is_taken and reason in why
    monkeypatch.setenv("FLA_TILEGATE", "0")
    assert not backend.is_enabled()
