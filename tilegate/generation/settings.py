"""The arguments of `generate`, checked."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilegate.runtime.errors import InputError

_LEAST_TEMPERATURE, _MOST = 1e-6, 1e6
"""Colder is greedy. Within these, the sampler's f32 arithmetic neither overflows nor loses all digits."""


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int
    temperature: float = 0.0
    top_k: float = math.inf
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0
    stop_ids: frozenset[int] = frozenset()

    @staticmethod
    def checked(
        max_new_tokens: Any,
        temperature: Any,
        top_k: Any,
        top_p: Any,
        repetition_penalty: Any,
        seed: Any,
        stop_ids: Iterable[int],
    ) -> Settings:
        temperature = _number("temperature", temperature, 0, _MOST)
        return Settings(
            count("max_new_tokens", max_new_tokens, 0),
            temperature if temperature >= _LEAST_TEMPERATURE else 0.0,
            math.inf
            if top_k is None
            else min(count("top_k", top_k, 0), 2**31) or math.inf,  # 0 is Transformers' "all"
            1.0 if top_p is None else _number("top_p", top_p, 0, 1),
            _number("repetition_penalty", repetition_penalty, 1 / _MOST, _MOST),
            int(np.random.default_rng().integers(2**63)) if seed is None else count("seed", seed, 0),
            frozenset(stop_ids),
        )


def count(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        limit = "up" if most == math.inf else f"to {most}"
        raise InputError(f"{name}: got {value!r}; expected an integer from {least} {limit}")
    return int(value)


def token_ids(name: str, ids: Any, vocabulary: int) -> list[int]:
    """Of a list, an array or a tensor."""
    listed = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
        raise InputError(f"{name}: got a {type(ids).__name__}; expected a list of token ids")
    listed = list(listed)
    if set(map(type, listed)) == {int} and min(listed) >= 0 and max(listed) < vocabulary:  # at C's speed
        return listed
    checked = []
    for place, token in enumerate(listed):
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < vocabulary:
            got = f"{name}: got {token!r:.40} at position {place}"
            raise InputError(f"{got}; expected a token id from 0 to {vocabulary - 1}")
        checked.append(int(token))
    return checked


def _number(name: str, value: Any, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not least <= float(value) <= most:
        raise InputError(f"{name}: got {value!r}; expected a number from {least:g} to {most:g}")
    return float(value)
