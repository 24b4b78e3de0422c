from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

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
from tests.support.places import Cpu, thread_stage
from tilegate import reference
from tilegate.simulator import simulate_ir
from tilegate.tools.bench.calls import split_call


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    d: int
    dv: int
    page: int
    dtype: np.dtype
    window: int | None = None
    has_extras: bool = False
    """Sinks and a softcap."""
    is_latent: bool = False

    def __str__(self):
        return "-".join(map(str, self))

    def inputs(self, sequences, padding=0, seed=0):
        """`sequences` lists each one's old and new tokens. All that must not be read is NaN or -1."""
        rng, tokens = np.random.default_rng(seed), sum(new for _, new in sequences) + padding
        entries = [-(-(old + new) // self.page) for old, new in sequences]
        pages = iter(rng.permutation(sum(entries) + 1))
        table = np.full((len(sequences), max(entries, default=0) + 1), -1, np.int32)
        is_held = np.zeros((sum(entries) + 1, self.page), bool)
        for row, count, (old, _) in zip(table, entries, sequences, strict=True):
            first = max(old + 1 - self.window, 0) if self.window else 0
            row[first // self.page : count] = [next(pages) for _ in range(first // self.page, count)]
            is_held[row[np.arange(first, old) // self.page], np.arange(first, old) % self.page] = True
        inputs = {"q": normal(rng, (tokens, self.heads, self.d), self.dtype), "v": None, "v_cache": None}
        for name, width in [("k", self.d), ("v", self.dv)][: 1 if self.is_latent else 2]:
            inputs[name] = normal(rng, (tokens, self.kv_heads, width), self.dtype)
            inputs[f"{name}_cache"] = normal(rng, (*is_held.shape, self.kv_heads, width), self.dtype)
            inputs[f"{name}_cache"][~is_held] = inputs[name][tokens - padding :] = np.nan
        inputs["q"][tokens - padding :] = np.nan
        return (
            inputs
            | {
                "block_table": table,
                "window": self.window,
                "value_width": self.dv if self.is_latent else None,
            }
            | {"cu_seqlens": np.cumsum([0, *(new for _, new in sequences)], dtype=np.int32)}
            | {"seq_lens": np.array([old + new for old, new in sequences], np.int32)}
            | ({"sinks": normal(rng, self.heads, f32, 2), "softcap": 2.0} if self.has_extras else {})
        )


ODD = Layer(6, 2, 21, 8, 5, f32, window=70, has_extras=True)
QWEN = Layer(4, 1, 128, 128, 64, bf16)
SLIDING = Layer(6, 2, 64, 64, 16, f16, window=100, has_extras=True)
LATENT = Layer(20, 1, 576, 512, 64, bf16, is_latent=True)
slow = pytest.mark.slow
AXES = {"q": "T", "k": "T", "v": "T", "k_cache": "P", "v_cache": "P", "block_table": "N M"}
AXES |= {"cu_seqlens": "N+1", "seq_lens": "N"}
every_kind = pytest.mark.parametrize("layer", [ODD, QWEN, SLIDING, pytest.param(LATENT, marks=slow)], ids=str)


def check(run, inputs):
    expected, *caches = reference.paged_attention(**inputs)
    out, *written = run("paged_attention", **inputs)
    assert out.dtype == inputs["q"].dtype
    assert_close(out, expected, RMS_LIMIT[out.dtype])
    for actual, cache in zip(written, caches, strict=True):
        np.testing.assert_array_equal(actual.astype(np.float64), cache)
    return out


@pytest.mark.small
@pytest.mark.parametrize("layer", [QWEN, SLIDING], ids=str)
@pytest.mark.parametrize("new", [1, 19], ids=["decode", "prefill"])
def test_new_tokens_after_cached_ones(run, layer, new):
    check(run, layer.inputs([(100, new), (3, 1), (0, 0)], padding=1))


@every_kind
def test_chunks_and_single_tokens_in_one_call(run, layer):
    check(run, layer.inputs([(0, 70), (200, 1), (0, 0), (61, 30), (0, 1)], padding=9))


@every_kind
def test_single_tokens_on_and_beside_the_edges_of_pages(run, layer):
    check(run, layer.inputs([(0, 1), (63, 1), (0, 0), (64, 1), (700, 1), (65, 1)], padding=1))
    check(run, layer.inputs([(300, 1)]))


@slow
def test_a_token_sees_only_into_its_own_chunk_of_the_keys(run):
    for sequences in [(170, 50), (200, 1)], [(99, 1), (100, 1), (0, 0), (0, 0), (198, 3), (290, 1), (0, 0)]:
        check(run, SLIDING.inputs(sequences) | {"chunked": True})


@pytest.mark.parametrize("layer", [ODD, QWEN], ids=str)
def test_a_chunk_among_more_sequences_than_tokens(run, layer):
    check(run, layer.inputs([(0, 0)] * 80 + [(60, 75), (5, 0), (150, 2)], padding=2))


@slow
@pytest.mark.parametrize("most_new", [2, 50], ids=["decode", "prefill of three sections"])
def test_many_uneven_sequences(run, most_new):
    sequences = np.random.default_rng(0).integers(0, (90, most_new), (45, 2)).tolist()
    check(run, Layer(128, 4, 16, 16, 16, bf16).inputs(sequences, padding=2))


@pytest.mark.parametrize("sequences", [[(130, 1)], [(70, 1), (3, 1), (0, 0)], [(70, 19), (3, 1)]], ids=str)
def test_hoppers_threads_with_many_splits_few_splits_and_none(sequences):
    def simulated(operator, **arguments):
        program, arrays = split_call(operator, arguments)
        return simulate_ir(thread_stage(program, "sm_90a"), *arrays, cores=5)

    check(simulated, SLIDING.inputs(sequences))


@pytest.mark.parametrize(
    ("layer", "rotated"),
    [
        (ODD, 10),
        (Layer(3, 1, 48, 32, 16, bf16, is_latent=True), 16),
        pytest.param(QWEN, 128, marks=slow),
        pytest.param(LATENT, 64, marks=slow),
    ],
    ids=str,
)
def test_a_norm_and_rope_apply_to_the_queries_and_the_keys_that_are_cached(run, layer, rotated):
    for sequences in [(70, 20), (3, 1)], [(70, 1), (0, 0), (3, 2)]:
        inputs = layer.inputs(sequences)
        angles = np.tile(normal(np.random.default_rng(0), (len(inputs["q"]), rotated // 2), f32, 3), 2)
        inputs |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        if not layer.is_latent:
            inputs["q_norm"], inputs["k_norm"] = normal(
                np.random.default_rng(1), (2, layer.d), layer.dtype, 0.7
            )
        expected = reference.paged_attention(**inputs)
        for actual, wanted in zip(run("paged_attention", **inputs), expected, strict=True):
            assert_close_but_for_nan(actual, wanted)


def test_the_reference_rotates_as_transformers_does():
    inputs = Layer(4, 2, 8, 8, 4, np.dtype(float)).inputs([(5, 3)])
    cos, sin = np.random.default_rng(0).standard_normal((2, 3, 8))
    q, k = apply_rotary_pos_emb(*map(torch.from_numpy, (inputs["q"], inputs["k"], cos, sin)))
    expected = reference.paged_attention(**inputs | {"q": q, "k": k})
    np.testing.assert_allclose(reference.paged_attention(**inputs, cos=cos, sin=sin)[0], expected[0])


@pytest.mark.parametrize("layer", [ODD, QWEN], ids=str)
def test_a_nan_reaches_no_earlier_token_and_no_other_sequence(run, layer):
    for padding_sequences in 0, 40:
        inputs = layer.inputs([(9, 30), (70, 2)] + [(0, 0)] * padding_sequences)
        inputs["v"][20, 0, 3] = np.nan
        expected = reference.paged_attention(**inputs)[0]
        assert np.isnan(expected).any(axis=(1, 2)).tolist() == [False] * 20 + [True] * 10 + [False] * 2
        assert_close_but_for_nan(run("paged_attention", **inputs)[0], expected)


@pytest.mark.parametrize(("sequences", "padding"), [([], 0), ([], 3), ([(0, 0)] * 2, 0), ([(0, 0)] * 2, 2)])
def test_nothing_but_padding(run, sequences, padding):
    check(run, ODD.inputs(sequences, padding))


@pytest.mark.parametrize("new", [1, 9])
def test_int64_tables_and_interleaved_caches_give_the_same_bits_in_place(new):
    inputs, again = (SLIDING.inputs([(130, new), (3, 1)]) for _ in range(2))
    pool = np.stack([again["k_cache"], again["v_cache"]], axis=1)
    again |= {name: again[name].astype(np.int64) for name in ("block_table", "cu_seqlens", "seq_lens")}
    out, *_ = tg.paged_attention(**again | {"k_cache": pool[:, 0], "v_cache": pool[:, 1]})
    assert_same_bits(
        [check(Cpu(), inputs), inputs["k_cache"], inputs["v_cache"]], [out, pool[:, 0], pool[:, 1]]
    )


@pytest.mark.parametrize("new", [1, 9])
def test_fixed_sizes_compile_one_way_alone(new):
    inputs = ODD._replace(window=None, has_extras=False).inputs([(13, new), (3, 1)])
    arrays = [inputs[name] for name in AXES]
    module = tg.compile(lambda *arrays: tg.paged_attention(*arrays), *arrays)
    assert ("paged_decode" in module.ir("kernels")) == (new == 1) != ("paged_prefill" in module.ir("kernels"))
    check(lambda *_, **__: module(*arrays), inputs)


@slow
@pytest.mark.parametrize("new", [1, 9])
def test_a_model_updates_its_arguments_in_place(new):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens):
            return tg.paged_attention(q * 2, k, v, k_cache, v_cache, block_table, cu_seqlens, seq_lens)[0] * 3

    inputs = Layer(4, 2, 8, 8, 4, f32).inputs([(13, new), (3, 1)])
    arrays = [inputs[name] for name in AXES]
    specs = [
        tg.Spec((*(own := AXES[name].split()), *inputs[name].shape[len(own) :]), inputs[name].dtype)
        for name in AXES
    ]
    expected, k_cache, _ = reference.paged_attention(inputs["q"] * 2, *arrays[1:])
    assert_close(tg.compile(Model(), *specs)(*map(torch.from_numpy, arrays)).numpy(), expected * 3, 1e-5)
    np.testing.assert_array_equal(inputs["k_cache"], k_cache)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v_cache": None}, "v_cache: got nothing"),
        ({"value_width": 8}, "v: got an array; expected None, as value_width"),
        ({"softcap": 0}, "softcap: got 0.0; expected more than 0"),
        ({"cu_seqlens": np.array([0, 1, 2])}, r"cu_seqlens: .*N\+1 = 2"),
        ({"cu_seqlens": np.array([0, 3], np.int32)}, "cu_seqlens: "),
        ({"block_table": np.array([[-1, 0]], np.int32)}, "got -1 among the pages that sequence 0 needs"),
        (
            {"seq_lens": np.array([11], np.int32)},
            "length of 11; expected from its 2 new tokens to the table's 10",
        ),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(tg.InputError, match=message):
        tg.paged_attention(**ODD.inputs([(3, 2)]) | changes)
