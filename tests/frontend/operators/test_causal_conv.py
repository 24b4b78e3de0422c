import numpy as np
import pytest
import torch

import tilegate as tg
from tests.support.checks import RMS_LIMIT, assert_close, assert_same_bits, bf16, f16, f32, normal
from tilegate import reference


def inputs_of(lengths, slots, channels=24, taps=4, dtype=f32, activation="silu", before=0, after=0):
    rng, offsets = np.random.default_rng(0), np.cumsum([before, *lengths], dtype=np.int32)
    x = normal(rng, (offsets[-1] + after, channels), dtype)
    x[:before] = x[offsets[-1] :] = np.nan
    return {
        "x": x,
        "weight": normal(rng, (channels, taps), dtype),
        "bias": normal(rng, channels, dtype) if activation else None,
        "cu_seqlens": offsets,
        "pool": normal(rng, (7, taps - 1, channels), dtype),
        "slots": np.array(slots, np.int32),
        "activation": activation,
    }


@pytest.mark.parametrize(
    "layer",
    [pytest.param((264, 4, bf16), marks=pytest.mark.small), (21, 3, f32, None), (8, 2, f16), (40, 20, f32)],
    ids=str,
)
def test_chunks_shorter_and_longer_than_the_tail(run, layer):
    for inputs in (
        inputs_of([1, 40, 0, 2, 3, 5], [3, 0, 1, 6, 2, -1], *layer, before=2, after=19),
        inputs_of([1, 1, 0], [4, 2, -1], *layer, after=1),
        inputs_of([], [], *layer, after=2),
    ):
        expected, pool = reference.causal_conv(**inputs)
        y, updated = run("causal_conv", **inputs)
        assert_close(y, expected, RMS_LIMIT[y.dtype])
        np.testing.assert_array_equal(updated.astype(np.float64), pool)


def test_a_sequence_in_pieces_is_torchs_convolution():
    inputs = inputs_of([30], [2])
    x, weight, bias = (torch.from_numpy(inputs[name]) for name in ("x", "weight", "bias"))
    whole = torch.nn.functional.conv1d(x.T, weight[:, None], bias, padding=3, groups=24)[:, :30].T
    inputs["pool"][2] = 0
    pieces = [
        tg.causal_conv(**inputs | {"x": piece, "cu_seqlens": np.array([0, len(piece)], np.int32)})[0]
        for piece in np.split(inputs["x"], [1, 3, 4, 24, 26])
    ]
    assert_close(np.concatenate(pieces), torch.nn.functional.silu(whole).numpy(), 1e-6)


def test_a_slice_of_a_wider_array_and_int64_give_the_same_bits():
    inputs, again = inputs_of([5, 20], [1, 0]), inputs_of([5, 20], [1, 0])
    again["x"] = np.tile(again["x"], 3)[:, 24:48]
    again |= {name: again[name].astype(np.int64) for name in ("cu_seqlens", "slots")}
    assert_same_bits(tg.causal_conv(**again), tg.causal_conv(**inputs))


def test_a_model_reads_a_slice_and_updates_its_pool_in_place():
    inputs = inputs_of([5, 20], [1, 0])
    weight, bias = (torch.from_numpy(inputs[name]) for name in ("weight", "bias"))

    class Model(torch.nn.Module):
        def forward(self, wide, cu_seqlens, pool, slots):
            return tg.causal_conv(
                wide[None, :, 25:49].mT[0].T, weight, bias, cu_seqlens, pool, slots, "silu"
            )[0]

    specs = (("T", 72), f32), (("N+1",), np.int32), (("S", 3, 24), f32), (("N",), np.int32)
    module = tg.compile(Model(), *(tg.Spec(*spec) for spec in specs))
    expected, pool = reference.causal_conv(**inputs)
    assert "kernel.fused" not in module.ir("kernels")
    y = module(
        np.pad(inputs["x"], [(0, 0), (25, 23)], constant_values=np.nan),
        inputs["cu_seqlens"],
        inputs["pool"],
        inputs["slots"],
    )
    assert_close(y, expected, 1e-5)
    np.testing.assert_array_equal(inputs["pool"], pool)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "relu"}, "activation: got 'relu'; expected 'silu' or None"),
        ({"pool": np.zeros((7, 4, 24), f32)}, "pool: .*W-1 = 3, from weight"),
        ({"weight": np.zeros((24, 1), f32)}, "weight: .*W of at least 2"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(tg.InputError, match=message):
        tg.causal_conv(**inputs_of([5], [1]) | changes)
