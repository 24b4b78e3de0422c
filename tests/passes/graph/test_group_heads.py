import pytest
import torch

import tilegate as tg
from tests.pytorch.importer.test_ops import Function, randn
from tests.support.checks import assert_close
from tests.support.passes import run_pass
from tilegate import reference
from tilegate.compiling import lower

SPEC = tg.Spec(("T", 128), "f32")


def interleaved(heads):
    return heads.repeat_interleave(2, 1)


def tiled(heads):
    return heads.repeat(1, 2, 1)


def heads_of(x, repeat_q, repeat_k):
    q, k, v = (part.unflatten(1, (-1, 16)) for part in x.split([32, 32, 64], 1))
    return repeat_q(q), repeat_k(k), v


def layer(*repeats):
    return Function(lambda x: tg.linear_attention(*heads_of(x, *repeats))[0])


@pytest.mark.parametrize("repeats", [(tiled, tiled), (interleaved, tiled)])
def test_heads_in_another_order_stay_repeated(repeats):
    before = lower(layer(*repeats), SPEC, target="cpu", stage="graph")
    assert str(before).splitlines()[1:] == str(run_pass("group-heads", before)).splitlines()[1:]


@torch.no_grad()
def test_interleaved_heads_are_read_where_they_lie():
    x, module = randn(70, 128), tg.compile(layer(interleaved, interleaved), SPEC, target="cpu")
    expected = reference.linear_attention(*(part.numpy() for part in heads_of(x, interleaved, interleaved)))[
        0
    ]
    assert_close(module(x).numpy(), expected, 2e-5)
    assert [", 0, 1]" in module.ir(stage) for stage in ("graph", "kernels")] == [True, False]
