"""Tells a terminal what a long compile is doing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_SILENT_SECONDS = 2
_line: ContextVar[Any] = ContextVar("line", default=None)


@contextmanager
def showing(title: str, *, at_once: bool = False) -> Iterator[None]:
    from tqdm import tqdm  # a machine that only loads modules may lack it

    delay, layout = 0 if at_once else _SILENT_SECONDS, "{desc} [{elapsed}{postfix}]"
    with tqdm(
        desc=title, bar_format=layout, delay=delay, mininterval=0, miniters=1, leave=False, disable=None
    ) as line:
        token = _line.set(line)
        try:
            yield
        finally:
            _line.reset(token)


def note(step: str) -> None:
    """Names the step that begins now."""
    if (line := _line.get()) is not None:
        line.set_postfix_str(step, refresh=False)
        line.update()
