"""A model's indices that are out of range. Kernels clamp them, and note one for the host to raise."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import ALL_IN_RANGE, IndexCheck


def verify(check: IndexCheck, noted: Any) -> None:
    """`noted` is the check's buffer, after the work that writes it."""
    if (index := noted.item()) != ALL_IN_RANGE:
        raise InputError(f"{check.place}: got the index {index}; expected {check.expected}")


class DeferredChecks:
    """Those of calls on torch's stream, which nobody waits for. A later call raises what they find."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Any, IndexCheck, Any]] = deque()

    def add(self, checks: Sequence[IndexCheck], buffers: Sequence[Any]) -> None:
        cuda = sys.modules["torch"].cuda
        for check in () if not checks or cuda.is_current_stream_capturing() else checks:
            noted = buffers[check.buffer]
            copy = noted.to("cpu", non_blocking=True)
            self._pending.append((cuda.current_stream(noted.device).record_event(), check, copy))

    def verify_finished(self, waits: bool = False) -> None:
        while self._pending and not sys.modules["torch"].cuda.is_current_stream_capturing():
            try:
                event, check, noted = entry = self._pending.popleft()
            except IndexError:  # another thread took it
                return
            if waits:
                event.synchronize()
            elif not event.query():
                self._pending.appendleft(entry)
                return
            verify(check, noted)
