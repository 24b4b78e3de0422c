"""The scheduler against a device that is only a record of which token lies where."""

import numpy as np
import pytest

from tilegate.generation.packing import pack, padded
from tilegate.generation.scheduler import Scheduler
from tilegate.generation.sequences import Sequence
from tilegate.generation.settings import Settings

CONTEXT, PAGE = 200, 4


def next_token(history):
    return hash(tuple(history)) % 50


def alone(prompt, count, window):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens[-window:]))
    return tokens[len(prompt) :]


class Device:
    """It reads nothing but the packed arrays, and its tokens depend on all that the window shows."""

    def __init__(self, window, pages):
        self.window, self.cache, self.latest, self.computed = window, np.full((pages, PAGE), -7), {}, 0

    def run(self, arrays):
        table, sampled = arrays[f"block_table_{self.window}"], []
        for token, position, owner in zip(arrays["ids"], arrays["positions"], arrays["owners"], strict=True):
            if owner >= 0:
                assert table[owner, position // PAGE] >= 0
                self.cache[table[owner, position // PAGE], position % PAGE] = self.latest.get(
                    -1 - token, token
                )
                self.computed += 1
        for row, slot in zip(arrays["kept"], arrays["kept_slots"], strict=True):
            stop = arrays["positions"][row] + 1
            seen = np.arange(max(stop - self.window, 0), stop)
            sampled.append(
                next_token(self.cache[table[arrays["owners"][row], seen // PAGE], seen % PAGE].tolist())
            )
            self.latest |= {slot: sampled[-1]} if slot >= 0 else {}
        return sampled


def run(scheduler, device, sequences, interrupt=lambda: False):
    """As the engine does, it reads each step's tokens after it has scheduled the next."""
    scheduler.waiting.extend(sequences)
    unread = []
    for _ in range(10_000):
        if interrupt():
            unread = []
            scheduler.restart()
        chunks, results = scheduler.schedule(), []
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= scheduler.chunk_tokens
        if chunks:
            arrays, kept = pack(chunks, [device.window])
            tokens = device.run(arrays)
            results = [
                (c.sequence, tokens[rows.start]) for c, rows in zip(chunks, kept, strict=True) if c.samples
            ]
        for sequence, token in unread:
            sequence.receive(token, 0.0)
        if not (unread := results) and all(sequence.reason for sequence in sequences):
            return [sequence.answer for sequence in sequences]
    raise AssertionError("no progress")


@pytest.mark.parametrize("seed", range(60))
def test_any_prompts_in_any_room_get_the_answers_that_they_would_alone(seed):
    rng = np.random.default_rng(seed)
    window, stop_ids = int(rng.choice([CONTEXT, 3, 9])), frozenset(range(rng.integers(4)))
    prompts = [rng.integers(50, size=rng.integers(1, 30)).tolist() for _ in range(rng.integers(1, 12))]
    counts = rng.integers(0, 25, len(prompts))
    pages = int(rng.integers(1, 8))
    while not (
        scheduler := Scheduler(
            int(rng.integers(1, 6)), {window: pages}, PAGE, int(rng.integers(1, 20)), False
        )
    ).fits(max(len(prompt) + count - 1 for prompt, count in zip(prompts, counts, strict=True))):
        pages += 1
    sequences = [
        Sequence(p, Settings(n, stop_ids=stop_ids), CONTEXT) for p, n in zip(prompts, counts, strict=True)
    ]
    interrupts = iter(rng.random(100) < 0.03 * (seed % 2))
    answers = run(scheduler, Device(window, pages), sequences, lambda: next(interrupts, False))
    for prompt, count, answer in zip(prompts, counts, answers, strict=True):
        whole = alone(prompt, count, window)
        assert answer == whole[: next((i + 1 for i, token in enumerate(whole) if token in stop_ids), count)]


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_next_turn_computes_only_what_is_new(is_recurrent):
    scheduler, device = Scheduler(2, {CONTEXT: 40}, PAGE, 16, is_recurrent), Device(CONTEXT, 40)
    first = list(range(30))
    (answer,) = run(scheduler, device, [Sequence(first, Settings(5), CONTEXT)])
    second, device.computed = [*first, *answer, 1, 2, 3], 0
    assert run(scheduler, device, [Sequence(second, Settings(1), CONTEXT)]) == [alone(second, 1, CONTEXT)]
    assert device.computed == 4


def test_a_window_frees_the_pages_that_it_has_left():
    scheduler = Scheduler(1, {6: 3}, PAGE, 16, False)
    assert run(scheduler, Device(6, 3), [Sequence([1] * 70, Settings(90), CONTEXT)]) == [
        alone([1] * 70, 90, 6)
    ]


def test_padded_sizes_are_few_and_waste_little():
    assert all(size <= padded(size) <= size * 1.125 for size in range(1, 9000))
    assert len(set(map(padded, range(1, 8193)))) < 100
