"""The loops that evaluate tiles: assignments, reductions and scans."""

from collections.abc import Callable, Sequence
from math import gcd

from tilegate.dialect.tile.layout import COLUMNS, ROWS
from tilegate.lowering.cpu.registers import Index, Register, chunks, constant, fold, joined, loop
from tilegate.lowering.cpu.tiles import Memory, Tile, other

Picks = Callable[[int], Sequence[int]]
"""For so many groups, the lanes to take from the parts laid end to end."""

_LEAST_TRANSPOSED = 4
_COMBINERS = {
    "sum": ("addi", "addf"),
    "max or NaN": ("maxsi", "maximumf"),
    "min or NaN": ("minsi", "minimumf"),
}


def is_matrix(tile: Tile) -> bool:
    return min(tile.shape) > 1


def _best_axis(tile: Tile) -> int:
    if not is_matrix(tile):
        return ROWS if tile.shape[ROWS] > 1 else COLUMNS
    return COLUMNS if tile.contiguous_axis is None else tile.contiguous_axis


def assign(destination: Memory, source: Tile, lanes: int, rows: Index | None = None) -> None:
    """Evaluates `source` into `destination`. Any rows past the first `rows` may be left out."""
    axis, side = _best_axis(destination), gcd(lanes, *source.shape)
    if source.contiguous_axis == other(axis) and side >= _LEAST_TRANSPOSED:
        return _assign_across(destination, source, side)
    lines = source.shape[other(axis)]
    for line in loop(0, lines if rows is None or axis == ROWS else rows):
        read, write = source.reader(axis, line, {}), destination.writer(axis, line)
        for position, count in chunks(source.shape[axis], lanes):
            write(position, read(position, count))


def _assign_across(destination: Memory, source: Tile, side: int) -> None:
    """Reads squares along the source's contiguous axis, and writes them along the destination's."""
    axis = _best_axis(source)
    for line in loop(0, source.shape[other(axis)], side):
        readers = [source.reader(axis, line + i, {}) for i in range(side)]
        for position in loop(0, source.shape[axis], side):
            for i, vector in enumerate(transpose([read(position, side) for read in readers])):
                destination.writer(other(axis), position + i)(line, vector)


def transpose(square: Sequence[Register]) -> list[Register]:
    """Each round trades a bit of the lane's number for a bit of the register's."""
    side, vectors = len(square), list(square)
    for level in range(side.bit_length() - 1):
        bit = 1 << level
        if level:
            low = [lane - bit + side if lane & bit else lane for lane in range(side)]
        else:  # interleaving within groups of four is one instruction everywhere
            low = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * side for lane in range(side)]
        high = [lane + max(bit, 2) for lane in low]
        for i in range(side):
            if not i & bit:
                a, b = vectors[i], vectors[i + bit]
                vectors[i], vectors[i + bit] = a.shuffle(b, low), a.shuffle(b, high)
    # The first round left the register number's two lowest bits exchanged.
    return [vectors[i // 4 * 4 + (0, 2, 1, 3)[i % 4]] for i in range(side)]


def shuffle(
    destination: Memory, parts: Sequence[Tile], axis: int, taken: int, given: int, picks: Picks, lanes: int
) -> None:
    """Along `axis`, each `taken` elements of every part make `given` elements of the destination."""
    for line in loop(0, destination.shape[other(axis)]):
        readers, write = [part.reader(axis, line, {}) for part in parts], destination.writer(axis, line)
        for group, count in chunks(destination.shape[axis] // given, max(1, lanes * len(parts) // given)):
            whole = joined([read(group * taken, count * taken) for read in readers])
            write(group * given, whole.shuffle(whole, picks(count)))


def _combine(kind: str, a: Register, b: Register) -> Register:
    if kind in ("max", "min"):
        return a.extreme(kind, b)
    return a.apply(f"arith.{_COMBINERS[kind][a.kind == 'f32']}", b)


def across_lanes(kind: str, vector: Register) -> Register:
    """Reduces a vector to one lane."""
    if vector.lanes == 1:
        return vector
    half = vector.lanes // 2
    low, high = (vector.shuffle(vector, range(start, start + half)) for start in (0, half))
    total = across_lanes(kind, _combine(kind, low, high))
    return _combine(kind, total, vector.shuffle(vector, [2 * half])) if vector.lanes % 2 else total


def sums_of(vectors: Sequence[Register], size: int) -> Register:
    """A lane for the sum of each `size` of theirs, which is a power of two."""
    whole = joined(vectors)
    while size > 1:
        size //= 2
        lanes = range(whole.lanes)
        low, high = (whole.shuffle(whole, [i for i in lanes if i // size % 2 == half]) for half in range(2))
        whole = low + high
    return whole


def reduce(destination: Memory, source: Tile, kind: str, axis: int, lanes: int) -> None:
    write = destination.writer(other(axis), 0)
    if _best_axis(source) == axis:
        for line in loop(0, source.shape[other(axis)]):
            write(line, _reduce_line(source, kind, axis, line, lanes))
    else:
        for position, count in chunks(source.shape[other(axis)], lanes):
            write(position, _reduce_lines(source, kind, axis, position, count))


def _reduce_line(source: Tile, kind: str, axis: int, line: Index, lanes: int) -> Register:
    read, length = source.reader(axis, line, {}), source.shape[axis]
    lanes = min(lanes, length)
    whole = length - length % lanes
    (total,) = fold(
        lanes, whole, lanes, [read(0, lanes)], lambda at, so_far: [_combine(kind, so_far[0], read(at, lanes))]
    )
    total = across_lanes(kind, total)
    return _combine(kind, total, across_lanes(kind, read(whole, length - whole))) if whole < length else total


def _reduce_lines(source: Tile, kind: str, axis: int, position: Index, lanes: int) -> Register:
    def read(line: Index) -> Register:
        return source.reader(other(axis), line, {})(position, lanes)

    return fold(
        1, source.shape[axis], 1, [read(0)], lambda line, so_far: [_combine(kind, so_far[0], read(line))]
    )[0]


def scan(destination: Memory, source: Tile, axis: int, lanes: int) -> None:
    for position, count in chunks(source.shape[other(axis)], lanes):

        def add(line: Index, so_far: list[Register], position: Index = position) -> list[Register]:
            total = so_far[0] + source.reader(other(axis), line, {})(position, so_far[0].lanes)
            destination.writer(other(axis), line)(position, total)
            return [total]

        fold(0, source.shape[axis], 1, [constant(0, source.kind, count)], add)
