"""Recordings of the calls that come again with the same sizes and addresses.

In a loop most do, because allocators hand out the memory that was just given back.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

LEAST_LAUNCHES = 4
"""Fewer are as quickly launched anew."""
_MOST_CALLS = 16

Recorded = TypeVar("Recorded")


class Replays:
    def __init__(self) -> None:
        self._latest: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, call: Hashable, record: Callable[[], Recorded]) -> Recorded | None:
        """None the first time, since a recording pays only for a call that repeats."""
        with self._lock:
            if call not in self._latest:
                self._latest[call] = None
                if len(self._latest) > _MOST_CALLS:
                    self._latest.popitem(last=False)
                return None
            self._latest.move_to_end(call)
            if self._latest[call] is None:
                self._latest[call] = record()
            return self._latest[call]
