"""The memory of the paged caches."""

import heapq

from tilegate.generation.sequences import Sequence


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


class Pages:
    """Those of all layers with one window. The lowest are used first, so a CPU commits little memory."""

    def __init__(self, window: int, count: int, page_size: int) -> None:
        self.window, self.count, self.page_size = window, count, page_size
        self.free = list(range(count))

    def least_for(self, length: int) -> int:
        """How many a sequence needs at once, to get as far as `length`."""
        return min(pages_for(length, self.page_size), pages_for(self.window - 1, self.page_size) + 1)

    def room(self, sequence: Sequence) -> int:
        """The tokens that it could add."""
        return (len(sequence.pages[self.window]) + len(self.free)) * self.page_size - sequence.computed

    def extend(self, sequence: Sequence, length: int) -> None:
        held = sequence.pages[self.window]
        held += [heapq.heappop(self.free) for _ in range(pages_for(length, self.page_size) - len(held))]

    def slide(self, sequence: Sequence) -> None:
        """Frees the pages that its next token cannot see."""
        held, place = sequence.pages[self.window], self._first_seen_from(sequence.computed) - 1
        while place >= 0 and held[place] >= 0:
            heapq.heappush(self.free, held[place])
            held[place], place = -1, place - 1

    def can_rewind(self, sequence: Sequence, length: int) -> bool:
        return -1 not in sequence.pages[self.window][self._first_seen_from(length) :]

    def rewind(self, sequence: Sequence, length: int) -> None:
        held = sequence.pages[self.window]
        while len(held) > pages_for(length, self.page_size):
            if (page := held.pop()) >= 0:
                heapq.heappush(self.free, page)

    def _first_seen_from(self, position: int) -> int:
        return max(position - self.window + 1, 0) // self.page_size
