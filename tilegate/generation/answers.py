"""What a caller gets back, whole or as a stream."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

from tilegate.generation.engine import Engine
from tilegate.generation.sequences import Sequence
from tilegate.generation.text import Text
from tilegate.runtime.errors import InputError


class Answer(NamedTuple):
    """What `generate` gives with `details=True`."""

    ids: list[int]
    text: str | None
    """None if the prompt was ids."""
    logprobs: list[float]
    """Each token's, under the model's own logits, before any temperature or penalty."""
    reason: str
    """Why it ended: "stop" for a stop id or string, "length" for `max_new_tokens`, or "context"."""
    prompt_ids: list[int]


class Request(NamedTuple):
    sequence: Sequence
    text: Text | None


class Stream(Iterator[Any]):
    """Of ids, or of text in whole characters. It takes its slot at the first `next`."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._request, self._pieces = request, _pieces(engine, request)

    def __next__(self) -> Any:
        return next(self._pieces)

    def close(self) -> None:
        self._request.sequence.drop()
        self._pieces.close()

    @property
    def answer(self) -> Answer:
        """So far. Until it has ended, the reason is empty."""
        return answer_of(self._request)


def _pieces(engine: Engine, request: Request) -> Generator[Any, None, None]:
    sequence, text = request
    shown = 0
    try:
        engine.add([sequence])
        while True:
            has_ended, known = sequence.has_ended(), len(sequence.tokens)
            if text is None:
                yield from sequence.tokens[sequence.prompt_length + shown : known]
                shown = known - sequence.prompt_length
            elif new := (text.whole() if has_ended else text.settled())[shown:]:
                yield new
                shown += len(new)
            if has_ended:
                return _require_numbers(sequence)
            engine.run_until(lambda: sequence.has_ended() or len(sequence.tokens) > known)  # noqa: B023
    finally:
        sequence.drop()


def answer_of(request: Request) -> Answer:
    sequence, text = request
    _require_numbers(sequence)
    prompt = sequence.tokens[: sequence.prompt_length]
    return Answer(
        sequence.answer,
        text.whole() if text else None,
        list(sequence.logprobs),
        sequence.reason or "",
        prompt,
    )


def _require_numbers(sequence: Sequence) -> None:
    if sequence.reason == "overflow":
        got = f"model: its logits after {len(sequence.tokens)} tokens hold NaN or infinity"
        raise InputError(f'{got}; check its weights, and prefer dtype="bf16" to "f16"')
