"""Prompts to ids, and ids to text."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tilegate.generation.settings import token_ids
from tilegate.runtime.errors import InputError

_FILES = ("tokenizer*", "vocab*", "tekken.json", "*.model")
"""A folder with none of these has no tokenizer, though Transformers would make up an empty one."""


class Prompt(NamedTuple):
    ids: list[int]
    is_text: bool
    is_chat: bool


class Tokenizer:
    """Transformers' tokenizer, loaded when text first needs it."""

    def __init__(self, source: Any, *, is_saved: bool = False) -> None:
        """`source` is a tokenizer, a hub name, a folder or None."""
        if not (
            source is None or isinstance(source, str | os.PathLike) or hasattr(source, "backend_tokenizer")
        ):
            got = f"tokenizer: got a {type(source).__name__}"
            raise InputError(f"{got}; expected a fast tokenizer of Transformers, a hub name or a folder")
        self._source, self._is_saved = source, is_saved
        self._lock = threading.Lock()  # encoding sets the backend's padding and truncation

    @cached_property
    def loaded(self) -> Any:
        """None if the model has none."""
        if not isinstance(self._source, str | os.PathLike):
            return self._source
        is_local = Path(self._source).is_absolute() or Path(self._source).is_dir()
        if is_local and not any(any(Path(self._source).glob(pattern)) for pattern in _FILES):
            return None
        import transformers

        kind = transformers.PreTrainedTokenizerFast if self._is_saved else transformers.AutoTokenizer
        try:
            return kind.from_pretrained(self._source)  # AutoTokenizer would import torch
        except (OSError, ValueError) as problem:
            raise InputError(f"tokenizer: cannot load that of {self._source}: {problem}") from None

    def encode(self, name: str, prompt: Any, vocabulary: int, template_options: Mapping[str, Any]) -> Prompt:
        is_text, is_chat = isinstance(prompt, str), _is_chat(prompt)
        if (is_text or is_chat) and prompt:
            with self._lock:
                prompt = (
                    self._chat_ids(name, prompt, template_options) if is_chat else self._ids(name, prompt)
                )
        elif is_text:
            prompt = []
        if not (ids := token_ids(name, prompt, vocabulary)):
            raise InputError(f"{name}: got an empty one; expected at least one token")
        return Prompt(ids, is_text or is_chat, is_chat)

    def required(self, name: str) -> Any:
        if self.loaded is None:
            raise InputError(f"{name}: got text, but the model has no tokenizer; give ids, or tokenizer=")
        return self.loaded

    def _ids(self, name: str, text: str) -> list[int]:
        _require_unicode(name, text)
        return self.required(name)(text, verbose=False)["input_ids"]

    def _chat_ids(self, name: str, messages: Any, options: Mapping[str, Any]) -> list[int]:
        from jinja2 import TemplateError

        tokenizer = self.required(name)
        for place, message in enumerate(messages):
            if not isinstance(message, Mapping) or "role" not in message or len(message) < 2:
                got = f"{name}: got {message!r:.60} as message {place}"
                raise InputError(f'{got}; expected a dict with a "role" and a "content"')
        options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
        try:
            text = tokenizer.apply_chat_template(list(messages), **options | {"tokenize": False})
        except (TemplateError, TypeError, ValueError) as problem:
            raise InputError(f"{name}: the chat template does not take it: {problem}") from None
        _require_unicode(name, text)
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


class Text:
    """An answer's text as its tokens arrive. It ends before the first stop string."""

    def __init__(self, tokenizer: Any, prompt: Prompt, stop_strings: Iterable[str]) -> None:
        from tokenizers.decoders import DecodeStream

        # Whether a token begins with a space can depend on what precedes it, but a chat's turn starts anew.
        context = [] if prompt.is_chat else _last_characters(tokenizer, prompt.ids)
        self._stream = DecodeStream(context, skip_special_tokens=True)
        self._tokenizer, self._stops = tokenizer.backend_tokenizer, list(stop_strings)
        self._longest = max(map(len, self._stops), default=0)
        self.text, self._unshown = "", list[int]()

    def add(self, token: int) -> bool:
        """Whether it completes a stop string."""
        piece = self._stream.step(self._tokenizer, token)
        self._unshown = [] if piece else [*self._unshown, token]
        start = max(len(self.text) - self._longest, 0)
        text = self.text + (piece or "")
        ends = [place for stop in self._stops if (place := text.find(stop, start)) >= 0]
        self.text = text[: min(ends, default=len(text))]
        return bool(ends)

    def settled(self) -> str:
        """Without an ending that may yet become a stop string."""
        text = self.text
        places = range(max(len(text) - self._longest + 1, 0), len(text))
        starts = (at for at in places if any(stop.startswith(text[at:]) for stop in self._stops))
        return text[: next(starts, len(text))]

    def whole(self) -> str:
        """A character that the answer ends in the middle of is U+FFFD, as in Transformers."""
        return self.text + self._tokenizer.decode(self._unshown, skip_special_tokens=True)


def are_several(prompts: Any) -> bool:
    """An empty list is one empty prompt."""
    if hasattr(prompts, "ndim"):
        return bool(prompts.ndim > 1)
    first = prompts[0] if isinstance(prompts, list | tuple) and prompts else None
    return isinstance(first, str | list | tuple | range) or bool(getattr(first, "ndim", 0))


def stop_strings(given: Any) -> list[str]:
    strings = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(strings, list | tuple | set) or not all(s and isinstance(s, str) for s in strings):
        raise InputError(f"stop: got {given!r:.60}; expected a string or a list of them, none empty")
    return list(strings)


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(message, Mapping) for message in prompt[:1])


def _last_characters(tokenizer: Any, ids: list[int]) -> list[int]:
    """The prompt's last few tokens, unless they end within a character."""
    tail = ids[-8:]
    return [] if tokenizer.backend_tokenizer.decode(tail).endswith("\N{REPLACEMENT CHARACTER}") else tail


def _require_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as problem:
        raise InputError(f"{name}: got a lone surrogate at {problem.start}; expected valid text") from None
