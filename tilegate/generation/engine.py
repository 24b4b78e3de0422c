"""The loop that schedules, submits and reads steps. It has no thread: whoever waits for a token runs it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from tilegate.generation.runner import Runner, Submitted
from tilegate.generation.scheduler import Scheduler
from tilegate.generation.sequences import Sequence
from tilegate.runtime.errors import InputError

_POLL_SECONDS = 0.005
"""How often a thread looks whether the one that runs the loop has produced its token."""


class Engine:
    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.scheduler, self._runner = scheduler, runner
        self._arrivals: deque[Sequence] = deque()
        self._unread: Submitted | None = None
        self._lock, self._is_closed, self._is_midway = threading.RLock(), False, False

    def add(self, sequences: Iterable[Sequence]) -> None:
        self.require_open()
        self._arrivals.extend(sequences)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        while not is_done():
            if self._lock.acquire(timeout=_POLL_SECONDS):
                try:
                    if not is_done():
                        self._iterate()
                finally:
                    self._lock.release()

    def require_open(self) -> None:
        if self._is_closed:
            raise InputError("the model is closed")

    def close(self) -> None:
        self._is_closed = True  # before the lock, which a thread that is generating then gives up
        with self._lock:
            self._runner.close()

    def _iterate(self) -> None:
        """The device starts on the next step before the host reads the last one's tokens."""
        self.require_open()
        if self._is_midway:  # the last iteration was interrupted, perhaps by Ctrl-C
            self._unread = None
            self.scheduler.restart()
        self._is_midway = True
        while self._arrivals:
            self.scheduler.waiting.append(self._arrivals[0])
            self._arrivals.popleft()
        chunks = self.scheduler.schedule()
        last, self._unread = self._unread, self._runner.submit(chunks) if chunks else None
        if last:
            _read(last)
        self._is_midway = False


def _read(step: Submitted) -> None:
    tokens, logprobs = step.tokens.result().tolist(), step.logprobs.result().tolist()
    for (sequence, start, stop, samples, _), rows in zip(step.chunks, step.kept, strict=True):
        if sequence.logits is not None and step.logits:
            sequence.logits[start:stop] = step.logits.result()[rows]
        if samples:
            sequence.receive(tokens[rows.stop - 1], logprobs[rows.stop - 1])
