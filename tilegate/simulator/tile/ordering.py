"""What is certain to have happened before what, as vector clocks, and the channels that decide it.

Because the checks ask what is *certain*, one run covers every way in which roles could interleave.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from tilegate.simulator.tile.arithmetic import Fault


class Actor:
    """A role, or the copies into one slot of a channel.

    `clock[i]` is the latest moment of actor `i` that is certain to lie in this one's past.
    """

    def __init__(self, name: str, actors: list[Actor]) -> None:
        self.name, self.actors, self.index = name, actors, len(actors)
        self.clock = np.zeros(0, np.int32)
        actors.append(self)

    def start(self, after: Actor | None = None) -> None:
        self.clock = np.zeros(len(self.actors), np.int32) if after is None else after.clock.copy()
        self.clock[self.index] = 1

    @property
    def now(self) -> int:
        return int(self.clock[self.index])


@dataclass
class Phase:
    """One item's passage through a barrier. Each entry is an actor and its moment."""

    arrivals: dict[Actor, int] = field(default_factory=dict)
    copies: dict[Actor, int] = field(default_factory=dict)
    waits: dict[Actor, int] = field(default_factory=dict)
    clock: np.ndarray | int = 0


class Barriers:
    """One barrier a slot. As in hardware, a waiter can tell only a phase from its neighbours."""

    def __init__(self, label: str, verb: str, slots: int, parties: int) -> None:
        self.label, self.verb, self.slots, self.parties = label, verb, slots, parties
        self.phases: dict[int, Phase] = defaultdict(Phase)

    def is_complete(self, item: int) -> bool:
        return item < 0 or 0 < self.parties == len(self.phases[item].arrivals)

    def arrive(self, actor: Actor, item: int) -> None:
        phase = self.phases[item]
        if actor in phase.arrivals:
            raise Fault(f"{self.describe(item)} is {self.verb} twice by one role")
        self.require_previous(actor, item)
        phase.arrivals[actor] = actor.now
        phase.clock = np.maximum(phase.clock, actor.clock)
        actor.clock[actor.index] += 1
        if self.is_complete(item):
            for waiter, moment in self.phases[item - self.slots].waits.items():
                if phase.clock[waiter.index] < moment:
                    raise self._lapped(waiter, item - self.slots)

    def pass_through(self, actor: Actor, item: int) -> None:
        """Ends a wait for a complete item."""
        if self.is_complete(item + self.slots):
            raise self._lapped(actor, item)
        phase = self.phases[item]
        phase.waits[actor] = actor.now
        actor.clock = np.maximum(actor.clock, phase.clock)
        for copier, moment in phase.copies.items():
            actor.clock[copier.index] = max(actor.clock[copier.index], moment)

    def require_previous(self, actor: Actor, item: int) -> None:
        previous = item - self.slots
        phase = self.phases[previous]
        events = phase.arrivals | phase.copies
        if not self.is_complete(previous) or any(actor.clock[a.index] < at for a, at in events.items()):
            raise Fault(
                f"could be a whole ring ahead: {self.describe(previous)} may not be {self.verb} yet, "
                f"and would be taken for item {item}"
            )

    def describe(self, item: int) -> str:
        return f"item {item} of the channel {self.label!r}"

    def _lapped(self, waiter: Actor, item: int) -> Fault:
        return Fault(
            f"{waiter.name} could be lapped: nothing keeps item {item + self.slots} from being "
            f"{self.verb} before it sees that {self.describe(item)} is"
        )


class Channel:
    def __init__(self, label: str, slots: int, producers: int, consumers: int, actors: list[Actor]) -> None:
        self.slots = slots
        self.full = Barriers(label, "committed", slots, producers)
        self.empty = Barriers(label, "released", slots, consumers)
        self.copiers = [Actor(f"a copy into the channel {label!r}", actors) for _ in range(slots)]

    def use_slots(self, count: int) -> None:
        self.slots = self.full.slots = self.empty.slots = count

    def begin_copy(self, actor: Actor, item: int) -> tuple[Actor, int]:
        """Who writes a copy into `item`, and the moment that only a wait for the item reveals."""
        phase, copier = self.full.phases[item], self.copiers[item % self.slots]
        if actor in phase.arrivals:
            raise Fault(f"copies into {self.full.describe(item)} after committing it")
        self.full.require_previous(actor, item)
        phase.copies[copier] = item // self.slots + 1
        return copier, phase.copies[copier]

    def require_landed(self) -> None:
        for item, phase in self.full.phases.items():
            if phase.copies and not phase.waits:
                raise Fault(f"the block ends while a copy into {self.full.describe(item)} may be under way")
