"""The lightning indexer's scores, exact top-k, and both in one graph with attention."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import tilegate as tg
from tests.support.checks import assert_close, bf16, f32, normal
from tests.support.places import Interpreter
from tilegate import reference
from tilegate.compiling import lower
from tilegate.passes.kernels.decompose import indexer as decomposition
from tilegate.simulator import simulate_ir

K = 2048


def integers(*values):
    return np.array(values, np.int32)


def check_top_k(run, scores, lengths=None, starts=None):
    rows, columns = scores.shape
    inputs = {
        "scores": scores,
        "k": K,
        "lengths": np.full(rows, columns, np.int32) if lengths is None else lengths,
    }
    inputs["starts"] = np.zeros(rows, np.int32) if starts is None else starts
    (positions,) = run("top_k_indices", **inputs)
    assert positions.dtype == np.int32
    np.testing.assert_array_equal(positions, reference.top_k_indices(**inputs))
    return positions


@pytest.mark.small
def test_crowded_scores(run):
    rng, scores = np.random.default_rng(0), np.zeros((2, 8320), f32)
    positive = rng.choice(8320, 100, replace=False)
    scores[0, positive] = rng.random(100) + 0.1
    scores[1] = 1 + rng.integers(0, 5000, 8320) * 2.0**-23
    positions = check_top_k(run, scores)
    assert set(positive) <= set(positions[0])
    assert len(set(positions[0]) - {-1}) == K


def test_zeros_infinities_subnormals_and_nan(run):
    rng = np.random.default_rng(0)
    kinds = [[0.0, -0.0], [-np.inf, np.nan, -np.nan], [0, 0, 0, 1e-45, -1e-45], [np.inf, 3e38, -3e38, np.nan]]
    check_top_k(run, np.array([rng.choice(kind, 8320) for kind in kinds], f32))


@pytest.mark.small
def test_short_empty_and_wild_ranges(run):
    scores = normal(np.random.default_rng(0), (7, 8320), f32)
    lengths, starts = integers(K, K + 1, 1, 0, 2**31 - 1, 50, -9), integers(0, 0, 0, 0, -4, 2**31 - 1, -20)
    check_top_k(run, scores, lengths, starts)


@pytest.mark.parametrize(("rows", "columns"), [(0, 5), (2, 0), (3, 77), (2, 4096), (2, 41001)])
def test_any_rows_with_many_ties(run, rows, columns):
    rng = np.random.default_rng(columns)
    starts = rng.integers(0, columns // 8 + 1, rows, np.int32)
    check_top_k(run, normal(rng, (rows, columns), f32).round(1), starts=starts)


@pytest.mark.small
def test_a_long_row_is_shared_among_blocks(run):
    """The best lie in a few slices, and their ties in all."""
    scores = np.random.default_rng(0).integers(0, 9, (1, 33000)).astype(f32)
    scores[0, 8000:8300] = scores[0, -400:] = 20
    check_top_k(run, scores, starts=integers(5))


def test_long_rows_with_ranges_of_any_length(run):
    scores = normal(np.random.default_rng(0), (7, 140000), f32).round(2)
    scores[1].sort()
    lengths, starts = integers(140000, 140000, 0, 100, 16384, 8196, 8195), integers(0, 7, 0, 0, 0, 3, 3)
    check_top_k(run, scores, lengths, starts)


def indexer_inputs(tokens, keys, dtype=bf16, heads=20, width=40):
    """Small integers and powers of two, so that the scores are exact and have many ties."""
    rng = np.random.default_rng(0)
    return {
        "q": rng.integers(-3, 4, (tokens, heads, width)).astype(dtype),
        "keys": rng.integers(-3, 4, (keys, width)).astype(dtype),
        "weights": rng.integers(-2, 4, (tokens, heads)).astype(f32),
        "lengths": rng.integers(0, keys + 9, tokens, np.int32),
        "starts": rng.integers(-9, keys // 4, tokens, np.int32),
        "key_scales": np.exp2(rng.integers(-2, 2, keys)).astype(f32),
    }


@pytest.mark.small
@pytest.mark.parametrize("shape", [(bf16, 20, 40), (float8_e4m3fn, 64, 128)], ids=["bf16", "fp8"])
def test_scores_within_each_range_and_minus_infinity_outside(run, shape):
    inputs = indexer_inputs(7, 2300, *shape)
    inputs["lengths"][4:] = 100
    inputs["starts"][4:] = 70
    np.testing.assert_array_equal(*run("lightning_scores", **inputs), reference.lightning_scores(**inputs))


@pytest.mark.small
def test_the_indexer_chooses_the_best_scores(run):
    inputs = indexer_inputs(7, 2300) | {"k": 50}
    np.testing.assert_array_equal(*run("lightning_indexer", **inputs), reference.lightning_indexer(**inputs))


@pytest.mark.slow
def test_keys_are_scored_where_they_lie(run):
    inputs = indexer_inputs(7, 150) | {"k": 50}
    inputs |= {"keys": inputs["keys"][:90], "key_rows": np.random.default_rng(0).integers(-1, 91, 150)}
    np.testing.assert_array_equal(*run("lightning_indexer", **inputs), reference.lightning_indexer(**inputs))


@pytest.mark.parametrize(
    ("dtype", "block"),
    [pytest.param(bf16, 72, marks=pytest.mark.small), pytest.param(f32, 5, marks=pytest.mark.slow)],
)
def test_each_head_ranks_the_blocks_of_its_own_sequence(run, dtype, block):
    rng, inputs = np.random.default_rng(0), indexer_inputs(25, 90, dtype, heads=3)
    inputs = {"q": inputs["q"], "keys": inputs["keys"], "key_rows": rng.integers(-9, 99, (3, 150), np.int32)}
    inputs |= {"owners": np.repeat(integers(2, 0, 1, -1, 3), [1, 19, 3, 1, 1]), "block": block}
    inputs["lengths"] = rng.integers(-9, 170, 25, np.int32)
    inputs["keys"][7], inputs["key_rows"][inputs["key_rows"] == 7] = np.nan, -1
    np.testing.assert_array_equal(*run("block_maxima", **inputs), reference.block_maxima(**inputs))


def test_more_scores_than_are_stored_at_once(run):
    if isinstance(run, Interpreter):
        pytest.skip("it would fill half a gigabyte of scratch; the simulator's test lowers the limit")
    few = indexer_inputs(300, 600) | {"k": 50}
    few["lengths"] = few["lengths"].clip(0, 600)
    unused = 2**19
    many = {
        "keys": np.pad(few["keys"], [(0, unused), (0, 0)]),
        "key_scales": np.pad(few["key_scales"], (0, unused)),
    }
    np.testing.assert_array_equal(*run("lightning_indexer", **few | many), reference.lightning_indexer(**few))


def test_hoppers_threads_with_and_without_room_for_all_scores(monkeypatch):
    monkeypatch.setattr(decomposition, "MOST_SCORES", 8 * 300)
    inputs = indexer_inputs(11, 300)
    specs = [tg.Spec((300 if "key" in name else "T", *a.shape[1:]), a.dtype) for name, a in inputs.items()]

    def indexer(q, keys, weights, lengths, starts, key_scales):
        return tg.lightning_indexer(q, keys, weights, 50, lengths, starts=starts, key_scales=key_scales)

    module = lower(indexer, *specs, target="sm_90a", stage="nvvm")
    for tokens in (5, 11):
        some = {name: array if "key" in name else array[:tokens] for name, array in inputs.items()}
        np.testing.assert_array_equal(
            *simulate_ir(module, *some.values()), reference.lightning_indexer(**some, k=50)
        )


def paged_inputs(owners, dtype=float8_e4m3fn, page_size=64):
    """Three sequences. The table's entries past each one's end are not pages."""
    rng, longest = np.random.default_rng(0), integers(320, 64, 129)
    inputs = indexer_inputs(len(owners), 16 * 64, dtype, heads=32, width=128)
    del inputs["starts"]
    table = rng.permutation(16 * 64 // page_size)[: 960 // page_size].reshape(3, -1).astype(np.int32)
    table[np.arange(table.shape[1]) * page_size >= longest[:, None]] = -1
    return inputs | {
        "keys": inputs["keys"].reshape(-1, page_size, 128),
        "key_scales": inputs["key_scales"].reshape(-1, page_size),
        "block_table": table,
        "owners": integers(*owners),
        "lengths": (longest[owners] - np.arange(len(owners)) * 9).clip(0).astype(np.int32),
    }


@pytest.mark.small
@pytest.mark.parametrize("owners", [[2, 0, 1], [0, 0, 0, 0, 0, 1, 2, 0, 1]], ids=["decode", "mixed"])
def test_paged_keys(run, owners):
    inputs = paged_inputs(owners) | {"k": 50}
    np.testing.assert_array_equal(*run("paged_indexer", **inputs), reference.paged_indexer(**inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("target", "page_size"), [("sm_90a", 64), ("sm_80", 16)])
def test_threads_on_paged_keys_with_and_without_room_for_all_scores(monkeypatch, target, page_size):
    monkeypatch.setattr(decomposition, "MOST_SCORES", 8 * 320)
    inputs, per_token = (
        paged_inputs([0, 0, 1, 1, 1, 1, 2, 0, 0], page_size=page_size),
        ("q", "weights", "owners", "lengths"),
    )
    specs = [
        tg.Spec(("T", *a.shape[1:]) if name in per_token else a.shape, a.dtype) for name, a in inputs.items()
    ]

    def indexer(*arrays):
        return tg.paged_indexer(**dict(zip(inputs, arrays, strict=True)), k=50)

    module = lower(indexer, *specs, target=target, stage="nvvm")
    for tokens in (3, 7, 9):
        some = {name: array[:tokens] if name in per_token else array for name, array in inputs.items()}
        np.testing.assert_array_equal(
            *simulate_ir(module, *some.values()), reference.paged_indexer(**some, k=50)
        )


def test_indexer_selection_and_attention_are_one_graph():
    def attend(library, q, kv, small_q, keys, weights, lengths):
        indices = library.lightning_indexer(small_q, keys, weights, 16, lengths)
        return library.sparse_mla(q, kv, indices, 0.5, 16)[0]

    rng, small = np.random.default_rng(0), indexer_inputs(40, 40)
    arrays = [normal(rng, (40, heads, 24), f32) for heads in (3, 1)]
    arrays += [small["q"], small["keys"], small["weights"], np.arange(1, 41, dtype=np.int32)]
    module = tg.compile(lambda *given: attend(tg, *given), *arrays, target="cpu")
    assert_close(module(*arrays), attend(reference, *arrays), 1e-5)
