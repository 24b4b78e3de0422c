"""How many pages a device has room for."""

import math
from bisect import bisect_right
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilegate.generation.interface import Facts, Pool, windows_of
from tilegate.generation.pages import pages_for
from tilegate.runtime.errors import InputError, bytes_in_words
from tilegate.runtime.spec import NUMPY_DTYPES


class Capacity(NamedTuple):
    sequences: int
    chunk_tokens: int
    cache_tokens: int | None
    """None leaves it to the device."""


def page_counts(pools: Collection[Pool], facts: Facts, capacity: Capacity, room: int) -> dict[int, int]:
    """For each window. Unless `capacity` says otherwise, as many as are of use and fit into `room` bytes."""

    def counts(pages: int) -> dict[int, int]:
        return {window: min(pages, _most_in_use(window, facts, capacity)) for window in windows_of(pools)}

    if capacity.cache_tokens is not None:
        return counts(pages_for(capacity.cache_tokens, facts.page_size))
    most = _most_in_use(facts.context, facts, capacity)
    return counts(
        max(bisect_right(range(1, most + 1), room, key=lambda pages: cache_bytes(pools, counts(pages))), 1)
    )


def require_room(name: str, what: str, size: int, free: int, advice: str) -> None:
    if size > free:
        got = f"{name}: {what} take {bytes_in_words(size)}, and the device has {bytes_in_words(free)} free"
        raise InputError(f"{got}; {advice}")


def cache_bytes(pools: Collection[Pool], pages: Mapping[int, int]) -> int:
    return sum(pages[pool.window] * row_bytes(pool) for pool in pools if pool.window)


def row_bytes(pool: Pool) -> int:
    return math.prod(pool.row) * NUMPY_DTYPES[pool.dtype].itemsize


def _most_in_use(window: int, facts: Facts, capacity: Capacity) -> int:
    """A window may straddle a page at each end, and reaches back from the start of a chunk."""
    sliding = capacity.sequences * (pages_for(window, facts.page_size) + 2)
    whole = capacity.sequences * pages_for(facts.context, facts.page_size)
    return min(sliding + pages_for(capacity.chunk_tokens, facts.page_size), whole)
