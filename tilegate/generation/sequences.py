"""One prompt on its way to an answer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Literal

import numpy as np

from tilegate.generation.settings import Settings

Reason = Literal["stop", "length", "context", "overflow", "dropped"]


class Sequence:
    def __init__(
        self, prompt: list[int], settings: Settings, context: int, place: int = 0, *, is_chat: bool = False
    ) -> None:
        """`place` is the prompt's among those of its call."""
        self.tokens, self.prompt_length, self.settings = list(prompt), len(prompt), settings
        self.limit = min(len(prompt) + settings.max_new_tokens, context)
        self.is_chat = is_chat
        self.logprobs: list[float] = []
        self.logits: np.ndarray | None = None
        """If it is given room for them, those of each of the prompt's tokens."""
        self.completes_stop_string: Callable[[int], bool] = lambda _: False
        """Is shown each new token, but for a stop id."""
        self.reason: Reason | None = None
        self._random, self._seeds = np.random.default_rng([settings.seed, place]), list[np.ndarray]()
        self.forget()

    def forget(self) -> None:
        """It has nothing on the device."""
        self.slot, self.computed, self.in_flight = -1, 0, 0
        del self.logprobs[len(self.answer) :]
        self._end_at_limit()
        self.pages: dict[int, list[int]] = defaultdict(list)
        """For each window, its row of the block table. A page that the window has left is -1."""

    @property
    def answer(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def length(self) -> int:
        """With the token that a submitted step samples, and that the host has yet to read."""
        return len(self.tokens) + self.in_flight

    @property
    def due(self) -> int:
        """The tokens that the model must take before another is sampled."""
        return self.length - self.computed if self.length < self.limit else 0

    def has_ended(self) -> bool:
        return self.reason is not None

    def drop(self) -> None:
        """Any thread may, at any time."""
        self.reason = self.reason or "dropped"

    def seed_at(self, position: int) -> np.ndarray:
        while len(self._seeds) <= position - self.prompt_length:
            self._seeds.append(self._random.integers(-(2**31), 2**31, 2, np.int32))
        return self._seeds[position - self.prompt_length]

    def receive(self, token: int, logprob: float) -> None:
        self.in_flight -= 1
        if self.reason:
            return
        if token < 0:
            self.reason = "overflow"
            return
        self.logprobs.append(logprob)
        self.tokens.append(token)
        if token in self.settings.stop_ids or self.completes_stop_string(token):
            self.reason = "stop"
        else:
            self._end_at_limit()

    def _end_at_limit(self) -> None:
        if len(self.tokens) >= self.limit:
            self.reason = "length" if len(self.answer) == self.settings.max_new_tokens else "context"
