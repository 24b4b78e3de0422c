"""Checks what operators expect of their inputs' contents, where those lie in host memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegate.runtime import arrays
from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import Promise


def check(promise: Promise, names: Sequence[str], inputs: Sequence[Any], size: int) -> None:
    name, array = names[promise.input], inputs[promise.input]
    if promise.kind == "one_per_sequence":
        if len(array) != size:
            raise InputError(f"{name}: got {arrays.type_of(array)}; expected {size} states, one a sequence")
        return
    if promise.kind == "unshared" or not isinstance(array, np.ndarray):
        return  # reading it would stall the GPU, and the kernels clamp what they read
    if promise.kind == "pages":
        lengths, offsets = (inputs[index] for index in promise.beside)
        return _check_pages(name, array, lengths, np.diff(offsets), size, *promise.numbers)
    if promise.kind == "distinct":
        slots, counts = np.unique(array[(array >= 0) & (array < size)], return_counts=True)
        if (counts > 1).any():
            raise InputError(
                f"{name}: got {slots[counts.argmax()]} more than once; expected each to be written once"
            )
        return
    values = array.tolist()
    if values and min(values) < 0:
        raise InputError(f"{name}: got {min(values)} at index {array.argmin()}; expected nothing negative")
    if promise.kind == "group_sizes":
        if sum(values) > size:
            raise InputError(
                f"{name}: got a sum of {sum(values)}; expected at most {size}, the number of rows"
            )
    elif not values:
        raise InputError(f"{name}: got an empty array; expected one entry more than there are sequences")
    elif values != sorted(values):
        index = int(np.flatnonzero(np.diff(array) < 0)[0]) + 1
        got = f"{values[index]} after {values[index - 1]}, at index {index}"
        raise InputError(f"{name}: got {got}; expected offsets that never decrease")
    elif values[-1] > size:
        raise InputError(f"{name}: got an end of {values[-1]}; expected at most {size}, the number of tokens")


def _check_pages(
    name: str,
    table: np.ndarray,
    lengths: np.ndarray,
    new: np.ndarray,
    pages: int,
    page_size: int,
    window: int,
) -> None:
    for number in np.flatnonzero(new):
        length, room = int(lengths[number]), table.shape[1] * page_size
        if not new[number] <= length <= room:
            got = f"{name}: sequence {number} has a length of {length}"
            raise InputError(f"{got}; expected from its {new[number]} new tokens to the table's {room}")
        first = max(length - int(new[number]) + 1 - window, 0) if window else 0
        needed = table[number, first // page_size : -(-length // page_size)]
        if len(wrong := needed[(needed < 0) | (needed >= pages)]):
            got = f"{name}: got {wrong[0]} among the pages that sequence {number} needs"
            raise InputError(f"{got}; expected from 0 to {pages - 1}")
