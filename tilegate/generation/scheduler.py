"""Continuous batching with chunked prefill: which tokens of which sequences the next step takes.

The oldest sequence always makes progress. If it lacks pages, the youngest gives up its own and is
recomputed later. A finished one is parked, with its slot and pages, until a follow-up takes them over or
another sequence needs the room.
"""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from tilegate.generation.pages import Pages
from tilegate.generation.sequences import Sequence

MOST_LOGITS = 256
"""Rows that a step keeps for a sequence that wants all its logits."""


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    stop: int
    samples: bool
    """Whether it ends with the last token known."""
    is_first: bool
    """Whether the sequence has only now got its slot."""


class Scheduler:
    def __init__(
        self, slots: int, pages: Mapping[int, int], page_size: int, chunk_tokens: int, is_recurrent: bool
    ) -> None:
        """`pages` has their number for each window. A recurrent state cannot be rewound."""
        self.slots, self.chunk_tokens, self.is_recurrent = slots, chunk_tokens, is_recurrent
        self.groups = [Pages(window, count, page_size) for window, count in pages.items()]
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.parked: list[Sequence] = []

    def fits(self, length: int) -> bool:
        return all(group.least_for(length) <= group.count for group in self.groups)

    def schedule(self) -> list[Chunk]:
        """The next step, which counts as submitted from now on."""
        self._retire()
        chunks: list[Chunk] = []
        budget, logits_budget = self.chunk_tokens, MOST_LOGITS
        admitted, place = len(self.running), 0
        while budget and (place < len(self.running) or (place >= admitted and self._admit())):
            sequence = self.running[place]
            due = sequence.due
            wanted = min(due, budget, budget if sequence.logits is None else logits_budget)
            if count := self._make_room(sequence, wanted):
                chunks.append(self._take(sequence, count, is_first=place >= admitted))
                budget -= count
                logits_budget -= 0 if sequence.logits is None else count
            if count < due:  # those after it would only take the room that it needs
                break
            place += 1
        return chunks

    def restart(self) -> None:
        """Forgets what is on the device, after a step has been interrupted at an unknown point."""
        unfinished = {sequence: None for sequence in [*self.running, *self.waiting] if not sequence.reason}
        for sequence in unfinished:
            sequence.forget()
        self.groups = [Pages(group.window, group.count, group.page_size) for group in self.groups]
        self.waiting, self.running, self.parked = deque(unfinished), [], []

    def _retire(self) -> None:
        for sequence in list(self.running):
            for group in self.groups:
                group.slide(sequence)
            if sequence.reason:
                self.running.remove(sequence)
                self.parked.append(sequence)

    def _admit(self) -> bool:
        while self.waiting and self.waiting[0].reason:
            self.waiting.popleft()
        if not self.waiting or self.waiting[0].in_flight or len(self.running) == self.slots:
            return False
        sequence = self.waiting[0]
        if not all(self._obtainable(group) >= group.least_for(sequence.length) for group in self.groups):
            return False
        if not self._take_over(sequence):
            if len(self.running) + len(self.parked) == self.slots:
                self._release(self.parked.pop(0))
            taken = {other.slot for other in [*self.running, *self.parked]}
            sequence.slot = min(set(range(self.slots)) - taken)
        self.running.append(sequence)
        self.waiting.popleft()
        return True

    def _obtainable(self, group: Pages) -> int:
        return len(group.free) + sum(page >= 0 for old in self.parked for page in old.pages[group.window])

    def _take_over(self, sequence: Sequence) -> bool:
        """Gives it the slot and pages of the parked sequence that it follows up, if there is one."""
        shared = {old: self._reusable(old, sequence) for old in self.parked}
        if not any(shared.values()):
            return False
        old = max(shared, key=shared.__getitem__)
        self.parked.remove(old)
        sequence.slot, sequence.pages, sequence.computed = old.slot, old.pages, shared[old]
        for group in self.groups:
            group.rewind(sequence, sequence.computed)
        return True

    def _reusable(self, old: Sequence, new: Sequence) -> int:
        """The same prompt again is computed again, so that it gets the same roundings and the same answer."""
        if new.logits is not None or new.prompt_length <= old.prompt_length or old.reason == "overflow":
            return 0
        most = min(old.computed, len(old.tokens), len(new.tokens) - 1)
        shared = next((place for place in range(most) if old.tokens[place] != new.tokens[place]), most)
        # A chat template may rewrite the end of the last turn, say to drop its reasoning.
        follows_up = shared > old.prompt_length // 2 if new.is_chat else shared >= old.prompt_length
        if not follows_up or (self.is_recurrent and shared < old.computed):
            return 0
        return shared if all(group.can_rewind(old, shared) for group in self.groups) else 0

    def _make_room(self, sequence: Sequence, wanted: int) -> int:
        """How many of the tokens fit. If none does, it may itself be the one to wait."""

        def room() -> int:
            return min([wanted, *(group.room(sequence) for group in self.groups)])

        while room() < wanted and self.parked:
            self._release(self.parked.pop(0))
        while wanted and not room():
            self.waiting.appendleft(youngest := self.running[-1])
            self._release(self.running.pop())
            if youngest is sequence:
                return 0
        return room()

    def _take(self, sequence: Sequence, count: int, is_first: bool) -> Chunk:
        start, stop = sequence.computed, sequence.computed + count
        for group in self.groups:
            group.extend(sequence, stop)
        samples = stop == sequence.length
        sequence.computed, sequence.in_flight = stop, sequence.in_flight + samples
        return Chunk(sequence, start, stop, samples, is_first)

    def _release(self, sequence: Sequence) -> None:
        for group in self.groups:
            group.rewind(sequence, 0)
        sequence.slot, sequence.computed = -1, 0
