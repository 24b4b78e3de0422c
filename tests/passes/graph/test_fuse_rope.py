import re

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

import tilegate as tg
from tests.frontend.operators.test_paged_attention import AXES, Layer
from tests.support.checks import assert_close, f32, normal
from tilegate import reference
from tilegate.compiling import lower

LAYER, ROTATED = Layer(4, 1, 16, 16, 4, f32), 8


def rope(x, cos, sin, turn=lambda low, high: (-high, low), rest=lambda rest: rest):
    turned = np.concatenate(turn(x[..., : ROTATED // 2], x[..., ROTATED // 2 : ROTATED]), -1)
    return np.concatenate(
        [x[..., :ROTATED] * cos[:, None] + turned * sin[:, None], rest(x[..., ROTATED:])], -1
    )


def norm(x, weights, eps=0.25, squares=lambda x: (x * x).mean(-1, keepdims=True)):
    root = squares(x) + eps
    return weights * (x * (root**-0.5))


def on_both(function):
    return lambda q, k, *rest: (function(q, *rest), function(k, *rest))


def by_halves(x, cos, sin):
    a, b, cos, sin = x[..., :8], x[..., 8:], cos[:, None], sin[:, None]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


FUSED = {
    "by halves": on_both(lambda x, cos, sin, w: by_halves(x, cos, sin)),
    "transposed tables": lambda q, k, cos, sin, w: on_both(rope)(
        q, k, *((t.transpose(1, 0) * 0.5).transpose(1, 0) for t in (cos, sin))
    ),
    "norm and rope": on_both(lambda x, cos, sin, w: rope(norm(x, w), cos, sin)),
}
KEPT = {
    "the other way round": on_both(lambda x, cos, sin, w: rope(x, cos, sin, lambda low, high: (high, -low))),
    "halves in place": on_both(lambda x, cos, sin, w: rope(x, cos, sin, lambda low, high: (-low, high))),
    "the rest changed": on_both(lambda x, cos, sin, w: rope(x, cos, sin, rest=lambda rest: rest * 2.0)),
    "a sum for the mean": on_both(
        lambda x, cos, sin, w: rope(norm(x, w, squares=lambda x: (x * x).sum(-1, keepdims=True)), cos, sin)
    ),
    "a norm over heads": on_both(
        lambda x, cos, sin, w: rope(
            norm(x, w, squares=lambda x: (x * x).sum(1, keepdims=True) / 16.0), cos, sin
        )
    ),
    "unlike angles": lambda q, k, cos, sin, w: (rope(q, cos, sin), rope(k, sin, cos)),
    "unlike norms": lambda q, k, cos, sin, w: (rope(norm(q, w), cos, sin), rope(norm(k, w, 0.5), cos, sin)),
    "q alone": lambda q, k, cos, sin, w: (rope(q, cos, sin), k),
}


def arguments(rotated):
    inputs, rng = LAYER.inputs([(13, 9), (3, 1)]), np.random.default_rng(1)
    arrays = [*normal(rng, (2, 10, rotated), f32), *(inputs[name] for name in AXES)]
    axes = map(str.split, ["T", "T", *AXES.values()])
    return arrays, [
        tg.Spec((*own, *x.shape[len(own) :]), x.dtype) for own, x in zip(axes, arrays, strict=True)
    ]


def layer_of(before, attend):
    return lambda w, cos, sin, q, k, *rest: attend(*before(q, k, cos, sin, w), *rest)


@pytest.mark.parametrize(
    "name", [pytest.param("by halves", marks=pytest.mark.slow), "transposed tables", "norm and rope"]
)
def test_attention_takes_over_the_rotation(name):
    (arrays, specs), weights = arguments(ROTATED), normal(np.random.default_rng(2), 16, f32)
    module = tg.compile(layer_of(FUSED[name], tg.paged_attention), weights, *specs)
    assert re.search('kernel.paged_decode.*"cos"', kernels := module.ir("kernels"))
    assert ('"q_norm"' in kernels) == ("norm" in name)
    expected = layer_of(FUSED[name], reference.paged_attention)(weights, *arrays)
    assert_close(module(weights, *arrays)[0], expected[0], 1e-5)


@pytest.mark.parametrize("name", KEPT)
def test_what_only_looks_like_rope_is_left_alone(name):
    specs = tg.Spec((16,), f32), *arguments(ROTATED)[1]
    kernels = str(lower(layer_of(KEPT[name], tg.paged_attention), *specs, target="cpu", stage="kernels"))
    assert not re.search('kernel.paged_decode.*"cos"', kernels)


def test_transformers_own_norm_and_rotation_are_recognised():
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norms, self.attend = torch.nn.ModuleList(Qwen3RMSNorm(16) for _ in "qk"), tg.paged_attention
            for each in self.norms:
                torch.nn.init.normal_(each.weight)

        def forward(self, cos, sin, q, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens):
            q, k = (each(x[None]).transpose(1, 2) for each, x in zip(self.norms, (q, k), strict=True))
            q, k = (x[0].transpose(0, 1) for x in apply_rotary_pos_emb(q, k, cos[None], sin[None]))
            return self.attend(q, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens)[0]

    model, (arrays, specs) = Attention(), arguments(16)
    module = tg.compile(model, *specs)
    assert "kernel.fused" not in module.ir("kernels")
    model.attend = reference.paged_attention
    expected = model(*map(torch.from_numpy, arrays))
    assert_close(module(*arrays), expected, 1e-5)
