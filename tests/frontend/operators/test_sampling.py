import numpy as np
import pytest
import torch
import transformers

import tilegate as tg
from tilegate.dialect.kernels.sampling import CHUNK, LIST_COLUMNS
from tilegate.frontend.operators.sampling import sample


def arguments(logits, temperature=0.0, top_k=np.inf, top_p=1.0, penalty=1.0, seen=()):
    rows, vocabulary = logits.shape
    marks = np.zeros((rows, vocabulary), np.int8)
    marks[:, list(seen)] = 1
    return (
        logits.astype(np.float32),
        np.tile(np.float32([temperature, top_k, top_p, penalty]), (rows, 1)),
        np.random.default_rng(1).integers(-(2**31), 2**31, (rows, 2), np.int32),
        np.arange(rows, dtype=np.int32),
        np.zeros(rows, np.int32),
        marks,
    )


def distribution(logits, temperature, top_k=None, top_p=None, penalty=None, seen=()):
    steps = [
        penalty and transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        top_k and transformers.TopKLogitsWarper(top_k),
        top_p and transformers.TopPLogitsWarper(top_p),
    ]
    steps = transformers.LogitsProcessorList(filter(None, steps))
    return steps(torch.tensor([seen], dtype=torch.long), torch.tensor(logits)[None]).softmax(-1)[0].numpy()


VOCABULARY = 300
LOGITS = np.random.default_rng(0).standard_normal(VOCABULARY) * 2
LOGITS[::7] = -np.inf


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.6, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 2.0, "top_k": 40, "top_p": 0.5},
        {"temperature": 1.0, "top_p": 1e-6},
        {"temperature": 1.0, "top_k": 20, "penalty": 3.0, "seen": tuple(np.argsort(LOGITS)[-3:])},
    ],
    ids=str,
)
def test_frequencies_match_the_distribution(settings):
    draws, expected = 20_000, distribution(LOGITS, **settings)
    tokens = sample(*arguments(np.tile(LOGITS, (draws, 1)), **settings))[0]
    counts = np.bincount(tokens, minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert np.all(abs(counts - draws * expected) <= 4.5 * np.sqrt(draws * expected * (1 - expected)) + 2)


def test_greedy_takes_the_first_best_and_updates_only_its_own_slots():
    logits = np.random.default_rng(0).standard_normal((3, VOCABULARY))
    logits[0, [250, 17, 81]] = 9
    logits, settings, seeds, _, latest, seen = arguments(logits)
    tokens, logprobs, *_ = sample(logits, settings, seeds, np.int32([2, -1, 0]), latest, seen)
    assert tokens.tolist() == [17, *logits[1:].argmax(1)]
    np.testing.assert_allclose(logprobs, torch.tensor(logits).log_softmax(1).amax(1), atol=1e-5)
    assert latest.tolist() == [tokens[2], 0, 17]
    assert np.argwhere(seen).tolist() == [[0, tokens[2]], [2, 17]]


@pytest.mark.parametrize(
    "settings", [{"top_k": 5}, {"top_p": 0.7}, {"top_k": 6, "penalty": 3.0, "seen": (40,)}], ids=str
)
def test_a_vocabulary_of_several_chunks(settings):
    logits = np.random.default_rng(0).standard_normal(3 * CHUNK + 100)
    logits[CHUNK : 2 * CHUNK] = -np.inf
    best = [40, CHUNK - 1, 2 * CHUNK + 40, *(2 * CHUNK + 40 + LIST_COLUMNS * row for row in (1, 2)), 552, 9]
    logits[best] = [15, 15, 15, 14.9, 14.8, 14.7, 14.6]  # five share a column, and one is on no shortlist
    given = arguments(np.tile(logits, (100, 1)), 1.0, **settings)
    given[1][0, 0] = 0
    tokens, logprobs, *_ = sample(*given)
    expected = distribution(logits, 1.0, **settings)
    assert tokens[0] == expected.argmax()
    assert set(tokens) == set(np.flatnonzero(expected))
    np.testing.assert_allclose(logprobs, torch.tensor(logits).log_softmax(0)[tokens], atol=1e-5)


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_row_that_has_overflowed_gives_no_token(special):
    logits = np.tile(LOGITS, (2, 1))
    logits[0, 5] = special
    assert sample(*arguments(logits, temperature=1.0, top_k=3, top_p=0.9))[0][0] == -1


@pytest.mark.parametrize(
    ("target", "vocabulary"),
    [("sm_90a", 1100), ("gfx942", 1100), pytest.param(None, 151936, marks=pytest.mark.gpu)],
)
def test_gpus_draw_what_the_cpu_does(target, vocabulary):
    def given():
        logits = np.random.default_rng(0).standard_normal((2, vocabulary)) * 3
        return arguments(logits, temperature=0.9, top_k=30, top_p=0.8, penalty=1.3, seen=range(0, 1000, 3))

    module = tg.compile(sample, *given(), target=target)
    results = tg.simulate(module, *given()) if target else module(*given())
    for result, expected in zip(results, sample(*given()), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)
