from typing import NamedTuple

import numpy as np
import pytest
import torch

import tilegate as tg
from tests.support.checks import (
    RMS_LIMIT,
    assert_close,
    assert_close_but_for_nan,
    assert_same_bits,
    bf16,
    f16,
    f32,
    normal,
)
from tests.support.places import Cpu, Interpreter, Simulator
from tilegate import reference


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    d: int
    dv: int
    dtype: np.dtype
    causal: bool = True
    window: int | None = None
    has_extras: bool = True
    """A mask and sinks."""

    def __str__(self):
        return "-".join(map(str, self))

    def inputs(self, sequences, queries, keys, seed=0):
        rng = np.random.default_rng(seed)
        mask = (rng.random((sequences, keys)) < 0.8).astype(np.int8)
        return {
            "q": normal(rng, (sequences, queries, self.heads, self.d), self.dtype),
            "k": normal(rng, (sequences, keys, self.kv_heads, self.d), self.dtype),
            "v": normal(rng, (sequences, keys, self.kv_heads, self.dv), self.dtype),
            "causal": self.causal,
            "window": self.window,
        } | ({"key_mask": mask, "sinks": normal(rng, self.heads, f32, 2)} if self.has_extras else {})


ODD = Layer(6, 2, 21, 37, f32, window=70)
SLIDING = Layer(6, 2, 72, 40, bf16, window=150)
WIDE = Layer(2, 1, 256, 256, bf16, has_extras=False)
ENCODER = Layer(2, 2, 192, 128, f16, causal=False, has_extras=False)
NARROW = Layer(4, 2, 64, 56, f16, window=300)
GEMMA = Layer(4, 1, 512, 512, bf16)
WIDE_AND_ODD = Layer(2, 1, 300, 275, f32)
every_kind = pytest.mark.parametrize("layer", [ODD, SLIDING, WIDE, ENCODER, NARROW], ids=str)
with_extras = pytest.mark.parametrize("layer", [ODD, SLIDING], ids=str)


def check(run, inputs):
    (out,) = run("attention", **inputs)
    assert out.dtype == inputs["q"].dtype
    assert_close(out, reference.attention(**inputs), RMS_LIMIT[out.dtype])
    return out


@pytest.mark.small
@pytest.mark.parametrize("layer", [SLIDING, WIDE, NARROW], ids=str)
def test_a_few_queries_after_many_keys(run, layer):
    check(run, layer.inputs(1, 3, 170))


@pytest.mark.parametrize("layer", [GEMMA, WIDE_AND_ODD], ids=str)
def test_heads_wider_than_a_warps_registers(run, layer):
    check(run, layer.inputs(1, 9, 40))


@pytest.mark.parametrize("lengths", [(1, 50, 170), (1, 3, 0)])
def test_hoppers_threads_with_and_without_keys(lengths):
    check(Simulator("sm_90a"), SLIDING.inputs(*lengths))


@every_kind
def test_any_lengths_run_on_one_program(run, layer):
    for lengths in [(1, 200, 270), (3, 1, 129), (2, 50, 20), (0, 5, 5), (2, 0, 5), (2, 5, 0)]:
        check(run, layer.inputs(*lengths))


@with_extras
def test_padding_on_either_side_changes_nothing(run, layer):
    inputs = layer.inputs(3, 30, 150)
    mask = inputs["key_mask"]
    mask[0, :135], mask[1, 30:], mask[2] = 0, 0, 0
    clean = check(run, inputs)
    inputs["k"][mask == 0], inputs["v"][mask == 0] = np.nan, 1e4
    assert_same_bits(run("attention", **inputs), [clean])


@with_extras
@pytest.mark.parametrize("lengths", [(1, 40, 40), (1, 2, 600)])
def test_a_nan_in_a_value_reaches_only_the_queries_that_see_it(run, layer, lengths):
    inputs = layer.inputs(*lengths)
    first_to_see = lengths[1] // 2
    inputs["key_mask"][0, -first_to_see], inputs["v"][0, -first_to_see, 0, 3] = 1, np.nan
    inputs["v"][inputs["key_mask"] == 0] = np.inf
    expected = reference.attention(**inputs)
    assert np.isnan(expected[0]).any(axis=(1, 2)).tolist() == [False] * first_to_see + [True] * first_to_see
    assert_close_but_for_nan(*run("attention", **inputs), expected)


def test_a_query_sees_only_into_its_own_chunk(run):
    for lengths in (1, 170, 320), (2, 2, 601), (1, 20, 5):
        check(run, SLIDING.inputs(*lengths) | {"chunked": True})


@pytest.mark.parametrize("layer", [ODD, NARROW], ids=str)
def test_a_softcap_bounds_the_logits(run, layer):
    inputs = layer.inputs(1, 30, 150)
    inputs["q"][0, ::2] *= layer.dtype.type(16)
    check(run, inputs | {"softcap": 5.0})


@with_extras
def test_peaked_scores_and_scores_far_below_zero(run, layer):
    inputs = layer.inputs(2, 40, 300)
    inputs["q"][0] *= layer.dtype.type(32)  # the widest logits pass 89, where exp overflows f32
    inputs["q"][1, ..., 0], inputs["k"][1, ..., 0] = -32, 32
    inputs["sinks"][:3] = -np.inf
    check(run, inputs)


@pytest.mark.parametrize("hidden", [None, 399, 600])
def test_tiles_that_hide_no_key_skip_the_mask_and_no_others_do(run, hidden):
    inputs = NARROW.inputs(1, 100, 640)
    inputs["key_mask"][:] = np.arange(640) != hidden
    inputs["k"][0, :241] = inputs["k"][0, inputs["key_mask"][0] == 0] = np.nan  # no query sees these
    inputs["v"][0, 241::7] *= 100
    (out,) = run("attention", **inputs)
    assert_close(out, reference.attention(**inputs | {"k": np.nan_to_num(inputs["k"])}), RMS_LIMIT[out.dtype])


@pytest.mark.parametrize("layer", [NARROW, SLIDING], ids=str)
def test_scores_too_large_for_fractions_choose_one_key(run, layer):
    inputs = layer.inputs(2, 20, 140)
    inputs["q"][:], inputs["sinks"][:] = 0, -np.inf
    inputs["q"][0, ..., 0], inputs["q"][1, ..., 0] = 59_000, -59_000
    inputs["k"][..., 0] = 20_000 + 256 * np.random.default_rng(0).permutation(140)[:, None]
    inputs["q"][..., 1:40], inputs["k"][..., 1:40] = inputs["q"][..., :1], inputs["k"][..., :1]
    check(run, inputs)


def test_many_sequences_go_by_sections():
    check(Interpreter(cores=2), Layer(4, 1, 16, 16, bf16).inputs(5, 70, 70))


def test_the_reference_agrees_with_torch():
    inputs = Layer(4, 2, 8, 5, np.dtype(float), has_extras=False).inputs(2, 9, 9)
    q, k, v = (torch.from_numpy(inputs[name]).transpose(1, 2) for name in "qkv")
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, scale=0.7, enable_gqa=True
    )
    np.testing.assert_allclose(reference.attention(**inputs, scale=0.7), expected.transpose(1, 2), atol=1e-12)


def test_heads_first_views_and_masks_of_bools_give_the_same_bits():
    inputs = ODD.inputs(2, 9, 30)
    expected, is_kept = check(Cpu(), inputs), inputs["key_mask"] != 0
    views = {name: inputs[name].swapaxes(1, 2).copy().swapaxes(1, 2) for name in "qkv"}
    for mask in is_kept, torch.from_numpy(is_kept):
        assert_same_bits([tg.attention(**inputs | views | {"key_mask": mask})], [expected])


def test_a_scale_and_a_mask_of_int64():
    inputs = ODD.inputs(2, 9, 30)
    check(Interpreter(), inputs | {"scale": -0.3, "key_mask": inputs["key_mask"].astype(np.int64) << 40})


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (ODD._replace(kv_heads=4), "k: .* heads that divides the 6 of q"),
        (ODD._replace(dv=513), "v: .* at most 512 wide"),
        (ODD._replace(causal=False), "window: got 70; expected None unless causal"),
        (ODD._replace(window=0), "window: got 0; expected an integer from 1"),
    ],
)
def test_bad_arguments_are_named(layer, message):
    with pytest.raises(tg.InputError, match=message):
        tg.attention(**layer.inputs(1, 2, 2))


@pytest.mark.parametrize(
    "layer",
    [Layer(16, 2, 256, 256, bf16), Layer(32, 32, 64, 64, f16, window=128), Layer(4, 2, 256, 256, f32)],
    ids=str,
)
def test_more_tiles_than_a_gpu_has_cores(gpu, layer):
    inputs = layer.inputs(2, 700, 900)
    assert_same_bits([check(gpu, inputs)], gpu("attention", **inputs))
