"""Lets temporaries that are never alive together share a slot of the workspace."""

from collections.abc import Sequence
from functools import cache, reduce

from tilegate.dialect import tile
from tilegate.dialect.ir import sizes
from tilegate.runtime.plan import CORES, Plan, Size

WORKSPACE_ALIGNMENT = 256
"""Enough for tensor maps, and it keeps temporaries out of each other's cache lines."""
_USUAL_SIZE, _USUAL_CORES = 1024, 128


def share_slots(plan: Plan, steps: Sequence[Sequence[int]]) -> list[list[int]]:
    """`steps` lists the buffers of each launch or call.

    A slot is as long as its longest array at each call. The largest arrays are placed first, as they
    rank for some usual value of the symbols; for any other the result is only less tight.
    """
    temporaries = dict(enumerate(plan.temporaries, plan.own))
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for time, buffers in enumerate(steps):
        for number in filter(temporaries.__contains__, buffers):
            first.setdefault(number, 0 if temporaries[number].name.endswith(tile.TENSOR_MAPS) else time)
            last[number] = time
    usual = {symbol.name: _USUAL_SIZE for symbol in plan.symbols} | {CORES: _USUAL_CORES}
    length = cache(lambda size: sizes.evaluate(sizes.parse(size), usual))

    slots: list[list[int]] = []
    taken: list[int] = []  # for each slot, with a bit for each step
    for number in sorted(temporaries, key=lambda number: -length(temporaries[number].bytes)):
        alive = (2 << last[number]) - (1 << first[number])
        place = next((place for place, busy in enumerate(taken) if not busy & alive), len(slots))
        if place == len(slots):
            slots, taken = [*slots, []], [*taken, 0]
        slots[place].append(number)
        taken[place] |= alive
    return sorted(map(sorted, slots))


def slot_bytes(plan: Plan) -> list[Size]:
    buffers = plan.buffers
    lengths = (dict.fromkeys(sizes.parse(buffers[number].bytes) for number in slot) for slot in plan.slots)
    return [str(reduce(sizes.maximum, distinct)) for distinct in lengths]
