"""Indices that would give a plausible wrong result are refused."""

import numpy as np
import pytest

import tilegate as tg

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)


def test_a_traced_functions_index_out_of_range_names_its_line():
    module = tg.compile(lambda table, ids: table[ids] * 2, TABLE, tg.Spec(("T",), "i64"), target="cpu")
    np.testing.assert_array_equal(module(TABLE, ids := np.array([3, -4, 0])), TABLE[ids] * 2)
    for wrong in (4, -5):
        with pytest.raises(tg.InputError, match=rf"test_lookups.py:\d+: got the index {wrong}; .* length 4"):
            module(TABLE, np.array([0, wrong]))


def test_a_call_that_repeats_its_shapes_still_checks_its_slots():
    torch = pytest.importorskip("torch")
    cache, rows = torch.zeros(3, 1, 1, 16), torch.ones(2, 16)
    tg.write_mla_cache(cache, rows, torch.tensor([0, 1]))
    with pytest.raises(tg.InputError, match="slots: got 1 more than once"):
        tg.write_mla_cache(cache, rows, torch.tensor([1, 1]))


def test_the_place_of_a_maximum_needs_no_check():
    module = tg.compile(lambda table, x: table[x.argmax(1)], TABLE, tg.Spec(("T", 4), "f32"), target="cpu")
    assert not module._program.plan.checks


@pytest.mark.parametrize(
    "operator", ["linear_attention", "linear_attention_step", "causal_conv", "write_mla_cache"]
)
def test_a_slot_may_not_be_written_twice_but_padding_may_repeat(operator):
    x, bounds = np.ones((4, 1, 16), np.float32), np.arange(5)
    pool, call = {
        "linear_attention": (
            (3, 1, 16, 16),
            lambda p, s: tg.linear_attention(x, x, x, cu_seqlens=bounds, pool=p, slots=s),
        ),
        "linear_attention_step": ((3, 1, 16, 16), lambda p, s: tg.linear_attention_step(x, x, x, p, s)),
        "causal_conv": ((3, 1, 16), lambda p, s: tg.causal_conv(x[:, 0], x[:2, 0].T, None, bounds, p, s)),
        "write_mla_cache": ((3, 1, 1, 16), lambda p, s: tg.write_mla_cache(p, x[:, 0], s)),
    }[operator]
    pool = np.zeros(pool, np.float32)
    with pytest.raises(tg.InputError, match="slots: got 2 more than once"):
        call(pool, np.array([2, -1, 2, 0]))
    assert not pool.any()
    call(pool, np.array([2, -1, -1, 0]))
    assert pool[2].all() and not pool[1].any()
