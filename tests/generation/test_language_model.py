"""`tg.LanguageModel` as its users call it."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

import tilegate as tg
from tests.generation.models import (
    CONTEXT,
    TIGHT,
    compiled,
    greedy,
    logits_of,
    model_of,
    prompts_of,
    tokenizer_of_bytes,
)
from tests.pytorch.models import VOCABULARY
from tilegate.generation import engine
from tilegate.generation.runner import Runner
from tilegate.generation.text import Prompt, Text
from tilegate.runtime.queues import Queue

PROMPT, OTHER = prompts_of(9, 14)


@pytest.fixture
def lm():
    return with_text()


@pytest.fixture
def model():
    return model_of("llama")


@cache
def with_text():
    return tg.LanguageModel(model_of("llama"), "cpu", tokenizer=tokenizer_of_bytes(), **TIGHT)


def test_each_kind_of_prompt_gets_its_kind_of_answer(lm, model):
    tokenizer, chat = lm.tokenizer, [{"role": "user", "content": "Hi {{ 1 }}"}]

    def expected(text):
        return tokenizer.decode(greedy(model, tokenizer(text).input_ids, 9), skip_special_tokens=True)

    answers = [expected("Once"), expected("<s>u:Hi {{ 1 }}<s>a:"), greedy(model, PROMPT, 9)]
    assert lm.generate(["Once", chat, PROMPT], 9) == answers
    assert [lm.generate(prompt, 9) for prompt in ("Once", chat, PROMPT)] == answers
    assert lm.generate(chat, 9, template_options={"opening": "b"}) == expected("<s>u:Hi {{ 1 }}<s>b:")
    assert "".join(lm.stream("Once", 9)) == answers[0] and list(lm.stream(PROMPT, 9)) == answers[2]


def test_ids_may_be_arrays_or_tensors(lm):
    expected = lm.generate(PROMPT, 5)
    assert lm.generate(np.array(PROMPT), 5) == lm.generate(tuple(PROMPT), 5) == expected
    assert lm.generate(torch.tensor([PROMPT, PROMPT]), 5) == [expected] * 2


def test_an_answer_ends_at_a_stop_id_the_limit_or_the_context(lm, model):
    whole = greedy(model, PROMPT, 10)
    stopped = lm.generate(PROMPT, 10, stop_ids=[whole[4]], details=True)
    assert (stopped.ids, stopped.reason) == (whole[: whole.index(whole[4]) + 1], "stop")
    assert lm.generate(PROMPT, 10, details=True).reason == "length" and lm.generate(PROMPT, 0) == []
    (long,) = prompts_of(CONTEXT - 3)
    ended = lm.generate(long, 10, details=True)
    assert (ended.ids, ended.reason) == (greedy(model, long, 3), "context")
    assert lm.generate([*long, 5, 5, 5]) == []


def test_text_ends_before_a_stop_string_which_a_stream_never_shows(lm):
    whole = lm.generate("Once", 20)
    before = whole[: whole.index(whole[6:9])]
    assert (
        lm.generate("Once", 20, stop=whole[6:9])
        == "".join(lm.stream("Once", 20, stop=[whole[6:9]]))
        == before
    )
    assert "".join(lm.stream("Once", 20, stop=whole[-1] + "never")) == whole


def test_a_character_is_shown_only_when_it_is_whole():
    tokenizer, greek = tokenizer_of_bytes(), "a\N{GREEK SMALL LETTER LAMDA}"
    text, seen = Text(tokenizer, Prompt([5], True, False), []), []
    for token in tokenizer(greek * 2).input_ids[:-1]:
        text.add(token)
        seen.append(text.settled())
    assert seen == ["a", "a", greek, greek + "a", greek + "a"]
    assert text.whole() == greek + "a\N{REPLACEMENT CHARACTER}"


def test_log_probabilities_are_the_models(lm, model):
    answer = lm.generate(PROMPT, 6, temperature=1.5, seed=0, details=True)
    logits = torch.from_numpy(logits_of(model, PROMPT + answer.ids)[len(PROMPT) - 1 : -1])
    np.testing.assert_allclose(answer.logprobs, logits.log_softmax(1)[range(6), answer.ids], atol=1e-4)


def test_the_repetition_penalty_is_transformers(lm, model):
    prompts = prompts_of(9, 20, 3, 5)
    expected = [greedy(model, prompt, 15, repetition_penalty=1.8) for prompt in prompts]
    assert lm.generate(prompts, 15, repetition_penalty=1.8) == expected != lm.generate(prompts, 15)


def test_draws_depend_on_the_seed_and_the_place_and_not_on_scheduling(lm):
    prompts = [PROMPT, OTHER, PROMPT, OTHER, PROMPT]
    drawn = lm.generate(prompts, 12, 1.0, seed=3)
    assert drawn == compiled("llama", cache_tokens=28, chunk_tokens=5).generate(prompts, 12, 1.0, seed=3)
    assert drawn[0] == lm.generate(PROMPT, 12, 1.0, seed=3) == list(lm.stream(PROMPT, 12, 1.0, seed=3))
    assert drawn[0] != drawn[2] and drawn != lm.generate(prompts, 12, 1.0, seed=4)
    assert lm.generate(PROMPT, 12, 1.0) != lm.generate(PROMPT, 12, 1.0)


def test_frequencies_match_the_distribution(model):
    draws, lm = 2000, compiled("llama", max_sequences=64, chunk_tokens=64)
    counts = np.bincount(np.ravel(lm.generate([[7]] * draws, 1, 0.8, top_k=6, seed=0)), minlength=VOCABULARY)
    logits = logits_of(model, [7])[0].astype(float) / 0.8
    weights = np.exp(logits) * (logits >= np.sort(logits)[-6])
    expected = draws * weights / weights.sum()
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_a_next_turn_does_not_prefill_its_history_again(family, monkeypatch):
    lm, taken, submit = compiled(family), [], Runner.submit
    turn = [*OTHER, *lm.generate(OTHER, 6), 3, 4]
    monkeypatch.setattr(Runner, "submit", lambda self, chunks: taken.extend(chunks) or submit(self, chunks))
    assert lm.generate(turn, 5) == greedy(model_of(family), turn, 5)
    assert taken[0].start == len(turn) - 3


def test_dropped_streams_free_their_slots_and_open_ones_keep_their_place(lm):
    expected, kept = lm.generate(PROMPT, 20), lm.stream(PROMPT, 20)
    first = next(kept)
    for _ in range(5):
        next(lm.stream(OTHER, 40))
    assert len([each for each in lm._engine().scheduler.running if not each.reason]) == 1
    assert lm.generate([PROMPT] * 4, 20) == [expected] * 4 and [first, *kept] == expected


def test_threads_share_a_model(lm):
    prompts = prompts_of(*range(1, 13))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda prompt: list(lm.stream(prompt, 10)), prompts)) == lm.generate(prompts, 10)


@pytest.mark.parametrize(("owner", "name"), [(engine, "_read"), (Runner, "submit")])
def test_the_model_and_its_other_streams_work_after_ctrl_c(owner, name, monkeypatch):
    lm, original, calls = compiled("qwen3_next"), getattr(owner, name), iter(range(100))
    expected, other = lm.generate([PROMPT, OTHER], 15), lm.stream(OTHER, 15)
    first = next(other)

    def interrupted(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        lm.generate(PROMPT, 15)
    assert [lm.generate(PROMPT, 15), [first, *other]] == expected


def test_the_users_model_is_left_as_it_was():
    model = model_of("gpt_oss")
    before = copy.deepcopy(model)
    compiled("gpt_oss").generate(PROMPT, 2)
    assert model.config.to_dict() == before.config.to_dict()
    assert model.config._attn_implementation == "eager"
    for old, new in zip(before.modules(), model.modules(), strict=True):
        assert vars(old).keys() == vars(new).keys() and not new._forward_hooks
    for old, new in zip(before.parameters(), model.parameters(), strict=True):
        assert old.stride() == new.stride() and torch.equal(old, new)


def test_another_dtype_leaves_ropes_frequencies_in_f32(model):
    lm = compiled("llama", dtype="bf16")
    narrow = {weight.name for weight in lm.module._program.plan.weights if weight.dtype == "bf16"}
    assert narrow == set(model.state_dict())
    expected = logits_of(model, OTHER)
    assert np.linalg.norm(lm.logits(OTHER) - expected) < 0.03 * np.linalg.norm(expected)


def test_logits_that_are_not_numbers_are_an_error_and_spoil_no_later_answer(model):
    broken = copy.deepcopy(model)
    broken.model.embed_tokens.weight.data[1] = torch.nan
    lm = tg.LanguageModel(broken, "cpu", **TIGHT)
    with pytest.raises(tg.InputError, match="after 3 tokens hold NaN"):
        lm.generate([5, 1, 6])
    assert lm.generate([PROMPT] * 3, 3) == [greedy(model, PROMPT, 3)] * 3


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("", {}, "prompt: got an empty one"),
        ([], {}, "prompt: got an empty one"),
        ([PROMPT, []], {}, r"prompts\[1\]: got an empty one"),
        ([3] * 65, {}, "got 65 tokens; expected from 1 to 64"),
        ([3, VOCABULARY], {}, "got 96 at position 1; expected a token id from 0 to 95"),
        ([3, 1.0], {}, "got 1.0 at position 1"),
        (None, {}, "got a NoneType"),
        ([{"content": "x"}], {}, 'expected a dict with a "role"'),
        ("a\ud800", {}, "lone surrogate"),
        (PROMPT, {"max_new_tokens": -1}, "max_new_tokens: got -1"),
        (PROMPT, {"temperature": float("nan")}, "temperature: got nan"),
        (PROMPT, {"top_p": 1.5}, "top_p: got 1.5"),
        (PROMPT, {"stop": ""}, "stop: got ''"),
    ],
)
def test_bad_arguments_are_named(lm, prompts, options, message):
    with pytest.raises(tg.InputError, match=message):
        lm.generate(prompts, **options)


def test_limits_are_stated_with_their_numbers(model, monkeypatch):
    with pytest.raises(tg.InputError, match="need a cache of 48, not 28"):
        compiled("llama", cache_tokens=28, chunk_tokens=5).generate(PROMPT, 40)
    with monkeypatch.context() as patches:
        patches.setattr(Queue, "free_bytes", lambda _: 2**12)
        with pytest.raises(
            tg.InputError, match=r"cache_tokens: the caches take .* and the device has .* free"
        ):
            tg.LanguageModel(model, "cpu", cache_tokens=100, **TIGHT)
    with pytest.raises(tg.InputError, match="has no tokenizer"):
        compiled("llama").generate("text")
    with pytest.raises(tg.InputError, match="expected a hub name, a folder, or a causal language model"):
        tg.LanguageModel(model.model)


def test_a_closed_model_says_so(model):
    with tg.LanguageModel(model, "cpu", **TIGHT) as lm:
        next(stream := lm.stream(PROMPT))
    for use in (lambda: lm.generate(PROMPT), lambda: list(stream)):
        with pytest.raises(tg.InputError, match="closed"):
            use()
    assert "tg.paged_attention" in lm.module.ir("graph")
