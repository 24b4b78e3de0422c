"""Exact top-k without atomics.

Scores become integer keys of the same order. A search that counts the keys above each trial
finds a threshold. Running counts of the keys above it and equal to it then give each chosen
position its place.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from math import isqrt
from operator import add
from typing import Any, NamedTuple

from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.sizes import Size, ceil_div, round_up
from tilegate.dialect.ir.symbolic import element_count
from tilegate.dialect.kernels.indexer import (
    SHORTEST_SLICE,
    CollectCandidates,
    CollectPositions,
    FindThresholds,
)
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.schedule import (
    Buffers,
    OpT,
    Schedule,
    register_schedules,
)
from tilegate.passes.schedules.tiling import Rules, one_of

NO_KEY = -(2**31)
INFINITY = 0x7F800000
FIRST_TRIAL = 2 << 23
"""How far below the largest key the search starts: at a quarter of a positive score."""
MOST_TRIALS = 128
"""A trial halves the bracket's keys, or follows one that left at most 3/4 of its scores."""
THREADS = 256
LINE = 32
"""Scores to a line of the cache."""
RUN = 4
"""Neighbouring scores that one thread holds."""
REGISTER_CHUNKS, MOST_SMEM_BYTES = 12, 80 * 1024
"""Keys are held partly in shared memory, so that two blocks fit on an SM and fill each other's waits."""
COLLECTED = 256
"""Scores whose places one warp works out at a time."""
TIE = 1 << 16
"""Larger and equal keys are counted in the two halves of one word."""
SEGMENT = FindThresholds.SEGMENT

Step = Callable[[tl.Value, tl.Value], tl.Value]
"""Takes a chunk of keys into a running result."""


class Threshold(NamedTuple):
    key: tl.Value
    ties_taken: tl.Value
    larger_before: tl.Value
    ties_before: tl.Value


class Chosen(NamedTuple):
    """Columns for some neighbouring scores."""

    places: tl.Value
    """Among the best k; -1 for the others."""
    positions: tl.Value
    keys: tl.Value


def range_of(buffers: Mapping[str, tl.Buffer], token: tl.Value, size: tl.Value) -> tuple[tl.Value, tl.Value]:
    """The start and the stop of the positions that count for a token."""
    starts, lengths = buffers.get("starts"), buffers.get("lengths")
    start = tl.clamp(tl.as_index(starts.read(token)), 0, size) if starts else tl.as_value(0)
    return start, tl.clamp(tl.as_index(lengths.read(token)), start, size) if lengths else size


def slice_of(
    start: tl.Value, stop: tl.Value, number: tl.Value, slices: tl.Value
) -> tuple[tl.Value, tl.Value]:
    """The bounds of one part of a range. All are equally long, up to where it ends."""
    length = tl.unsigned(stop - start)
    each = tl.maximum(ceil_div(length, slices), SHORTEST_SLICE)
    before = tl.minimum(number * each, length)
    return start + before, start + before + tl.minimum(each, length - before)


class Row:
    """The scores of one row, from `start` to `stop`, as the threads of a block see them."""

    def __init__(
        self, scores: tl.Buffer, row: tl.Value, start: tl.Value, stop: tl.Value, schedule: Schedule[Any]
    ) -> None:
        self.scores, self.row, self.start, self.stop = scores, row, start, stop
        self.chunk, self.is_gpu = RUN * schedule.warps * schedule.target.lanes, schedule.target.is_gpu
        self.in_registers: list[tl.Value] = []
        self.in_smem: tl.Ring | None = None
        self.smem_segments = tl.as_value(0)
        self.streams = True

    def keys(self, first: tl.Value, count: int, run: int | None = None) -> tl.Value:
        """Both zeros get one key, and NaN that of -inf. Integers are keys already."""
        keys = self.scores[self.row, tl.Span(first, count, self.stop), 0].load(run=run).T
        if keys.dtype.is_float:
            bits = keys.to(f32).bitcast(i32)
            size = bits & 2**31 - 1
            keys = tl.where(size > INFINITY, -INFINITY, tl.where(bits < 0, -size, size))
        return tl.where(tl.iota(count, tl.COLUMNS) < self.stop - first, keys, NO_KEY)

    def hold(self, count: int, *, is_all: bool) -> None:
        """Keeps the first keys at hand for all later passes."""
        self.streams = not is_all
        if count:  # the assembler keeps only a few of the loads below under way
            lines = tl.iota(round_up(ceil_div(count, LINE), THREADS), tl.ROWS) * LINE + self.start
            tl.prefetch(self.scores[self.row, tl.where(lines < self.stop, lines, -1), 0])
        chunks = min(ceil_div(count, self.chunk), REGISTER_CHUNKS)
        for at in range(0, chunks * self.chunk, SEGMENT):
            self.in_registers += self._chunks(self.start + at, min(SEGMENT, chunks * self.chunk - at))
        if (segments := ceil_div(count - chunks * self.chunk, SEGMENT)) > 0:
            first, each = self.start + chunks * self.chunk, SEGMENT // self.chunk
            self.in_smem = ring = tl.Ring("keys", segments * each, (1, self.chunk), i32)
            self.smem_segments = tl.clamp(ceil_div(self.stop - first, SEGMENT), 0, segments)
            for segment in tl.loop(0, self.smem_segments):
                for index, keys in enumerate(self._chunks(first + segment * SEGMENT)):
                    ring[segment * each + index].store(keys)

    def threshold(self, k: int) -> tuple[tl.Value, tl.Value]:
        """A key and a number of its ties, which with all larger keys make up the best k.

        At least k keys reach `low`, and fewer reach `high`. Trials interpolate between their
        counts while that pays, and else bisect.
        """
        largest = self._fold(tl.maximum, NO_KEY)
        low, reach_low = tl.Variable(NO_KEY + 1), tl.Variable(self.stop - self.start)
        high, reach_high = tl.Variable(_over_threads("max", largest) + 1), tl.Variable(0)
        guess = tl.Variable(tl.maximum(high, low + FIRST_TRIAL) - FIRST_TRIAL)
        for _ in _while(lambda: (reach_low > k) & (low + 1 < high), MOST_TRIALS):
            trial, between = tl.clamp(guess, low + 1, high - 1), (reach_low - reach_high).to(f32)
            count = self._count_from(trial)
            low.set(tl.where(count >= k, trial, low))
            high.set(tl.where(count >= k, high, trial))
            reach_low.set(tl.where(count >= k, count, reach_low))
            reach_high.set(tl.where(count >= k, reach_high, count))
            still_between = (reach_low - reach_high).to(f32)
            interpolated = ((reach_low - k).to(f32) + 0.5) / (still_between + 1.0)
            share = tl.where(still_between <= 0.75 * between, interpolated, 0.5)
            guess.set(low + (share * (high - low).to(f32, unsigned=True) * 0.5).to(i32) * 2)
        return low, tl.where(reach_low > k, k - reach_high, k)

    def tallies(self, threshold: tl.Value) -> Iterator[tuple[tl.Operand, tl.Value]]:
        """Each segment, with its count of keys above the threshold, plus `TIE` for each equal one."""
        each = SEGMENT // self.chunk

        def tally(chunks: Iterable[tl.Value]) -> tl.Value:
            return tl.unsigned(
                _over_threads("sum", reduce(add, (_tally(keys, threshold) for keys in chunks)))
            )

        held = ceil_div(len(self.in_registers), each)
        for segment in range(held):
            yield segment, tally(self.in_registers[segment * each :][:each])
        for stored, chunks in self._from_smem():
            yield held + stored, tally(chunks)
        segments = ceil_div(tl.unsigned(self.stop - self.start), SEGMENT)
        for later in tl.loop(held + self.smem_segments, segments) if self.streams else ():
            yield later, tally(self._chunks(self.start + later * SEGMENT))

    def chosen(
        self, first: tl.Value, stop: tl.Value, found: Threshold, origins: tl.Buffer | None = None
    ) -> Iterator[Chosen]:
        """A loop from `first` to `stop`, which reads an iteration ahead."""
        larger, ties = tl.Variable(found.larger_before), tl.Variable(found.ties_before)

        def read(at: tl.Value) -> list[tl.Value]:
            span, own = tl.Span(at, COLLECTED, self.stop), tl.iota(COLLECTED, tl.COLUMNS) + at
            positions = origins[self.row, span, 0].load().T if origins else own
            return [self.keys(at, COLLECTED), positions]

        ahead = list(map(tl.Variable, read(first)))
        for at in tl.loop(first, stop, COLLECTED):
            keys, positions = (variable.get() for variable in ahead)
            for variable, following in zip(ahead, read(at + COLLECTED), strict=True):
                variable.set(following)
            own = _tally(keys, found.key)
            through = tl.scan(own, tl.COLUMNS)
            before, ties_left = tl.unsigned(through - own), found.ties_taken - ties
            is_chosen = (own == 1) | ((before // TIE < ties_left) & (own == TIE))
            place = before % TIE + tl.minimum(before // TIE, ties_left) + (larger + ties)
            yield Chosen(tl.where(is_chosen, place, -1).T, tl.where(is_chosen, positions, -1).T, keys.T)
            tally = tl.unsigned(tl.scalar(tl.reduce("max", through, tl.COLUMNS)))
            larger += tally % TIE
            ties += tally // TIE

    def fill_up(self, positions: tl.Buffer, token: tl.Value) -> None:
        for place in tl.loop(self.stop - self.start, positions.extent(1), COLLECTED):
            positions[token, tl.Span(place, COLLECTED)].store(tl.as_value(-1))

    def _chunks(self, first: tl.Value, count: int = SEGMENT) -> list[tl.Value]:
        """Counting needs no order, so a GPU's keys are shuffled as it takes for their loads to coalesce."""
        keys, width = self.keys(first, count, run=1), count // RUN
        if self.is_gpu:
            keys = tl.interleave([keys[:, at : at + width] for at in range(0, count, width)], tl.COLUMNS)
        return [keys[:, at : at + self.chunk] for at in range(0, count, self.chunk)]

    def _count_from(self, least: tl.Value) -> tl.Value:
        """Threads count in f32, where a comparison and its addition take different units."""
        counts = self._fold(lambda counts, keys: tl.where(keys >= least, counts + 1.0, counts), 0.0)
        return _over_threads("sum", counts.to(i32))

    def _from_smem(self) -> Iterator[tuple[tl.Value, list[tl.Value]]]:
        """A loop over the segments there."""
        if ring := self.in_smem:
            each = SEGMENT // self.chunk
            for segment in tl.loop(0, self.smem_segments):
                yield segment, [ring[segment * each + index].load(run=RUN) for index in range(each)]

    def _fold(self, step: Step, initial: float) -> tl.Value:
        """Over all keys: those that are held, and then the rest from memory."""
        result = tl.Variable(reduce(step, self.in_registers, tl.full((1, self.chunk), initial)))
        for _, chunks in self._from_smem():
            result.set(reduce(step, chunks, result.get()))
        if self.streams:
            first = self.start + len(self.in_registers) * self.chunk + self.smem_segments * SEGMENT
            for at in tl.loop(first, self.stop, SEGMENT):
                result.set(reduce(step, self._chunks(at), result.get()))
        return result


def _while(goes_on: Callable[[], tl.Value], most: int) -> Iterator[None]:
    """A loop of up to `most` iterations. Once it is over, it skips the rest in large steps."""
    step = isqrt(most - 1) + 1
    for _ in tl.loop(0, most, step):
        with tl.when(goes_on()):
            for _ in tl.loop(0, step):
                with tl.when(goes_on()):
                    yield


def _tally(keys: tl.Value, threshold: tl.Value) -> tl.Value:
    return tl.where(keys == threshold, TIE, (keys > threshold).to(i32))


def _over_threads(kind: str, chunk: tl.Value) -> tl.Value:
    """Each thread reduces its own run first, so that little passes between warps."""
    own = reduce(tl.maximum if kind == "max" else add, tl.deinterleave(chunk, RUN, tl.COLUMNS))
    return tl.scalar(tl.reduce(kind, own, tl.COLUMNS))


class PortableFindThresholds(Schedule[FindThresholds]):
    held: int
    """The most keys of a row that are read only once."""

    def rules(self) -> Rules:
        in_registers = RUN * THREADS * REGISTER_CHUNKS
        in_smem = min(self.target.smem_bytes // 2, MOST_SMEM_BYTES) // i32.bytes // SEGMENT * SEGMENT
        held = [in_registers + in_smem, in_registers] if self.target.is_gpu else [0]
        return {
            "warps": one_of([THREADS // self.target.lanes], f"a block has {THREADS} threads"),
            "held": one_of(held, "a GPU holds keys in registers, and perhaps in half of shared memory"),
        }

    def blocks(self) -> Size:
        return element_count(self.types["thresholds"].shape[:2])

    def program(self, scores: tl.Buffer, thresholds: tl.Buffer, **ranges: tl.Buffer) -> None:
        tokens, slices = thresholds.size(0), thresholds.size(1)
        token, part = tl.block_id() % tokens, tl.block_id() // tokens  # empty slices come last
        row = Row(scores, token, *slice_of(*range_of(ranges, token, scores.size(1)), part, slices), self)
        held = min(self.op.longest or self.held, self.held)
        with tl.when(row.start < row.stop):
            row.hold(held, is_all=held == self.op.longest)
            threshold, ties_taken = row.threshold(self.op.k)
            larger, ties = tl.Variable(0), tl.Variable(0)
            for segment, tally in row.tallies(threshold):
                for index, field in enumerate(Threshold(threshold, ties_taken, larger, ties)):
                    thresholds[token, part, segment, index].store(field)
                larger += tally % TIE
                ties += tally // TIE
        tl.launch_dependents()  # any earlier, and the next launch's blocks would pile up on a few SMs


class _Collecting(Schedule[OpT]):
    """A warp for each segment."""

    warps = 1

    def blocks(self) -> Size:
        return element_count(self.types["thresholds"].shape[:3])

    def place(self, buffers: Buffers) -> tuple[tl.Value, tl.Value, tl.Value]:
        """This block's row, slice and segment."""
        slices, segments = (buffers["thresholds"].size(axis) for axis in (1, 2))
        return (
            tl.block_id() // segments // slices,
            tl.block_id() // segments % slices,
            tl.block_id() % segments,
        )

    def own_slice(self, buffers: Buffers) -> Row:
        scores, (token, part, _) = buffers["scores"], self.place(buffers)
        bounds = slice_of(*range_of(buffers, token, scores.size(1)), part, buffers["thresholds"].size(1))
        return Row(scores, token, *bounds, self)

    def chosen(self, buffers: Buffers, origins: tl.Buffer | None = None) -> Iterator[Chosen]:
        row, place = self.own_slice(buffers), self.place(buffers)
        first = row.start + place[-1] * SEGMENT
        with tl.when(first < row.stop):
            found = Threshold(
                *(buffers["thresholds"].read(*place, index) for index in range(len(Threshold._fields)))
            )
            yield from row.chosen(first, tl.minimum(first + SEGMENT, row.stop), found, origins)

    def collect_positions(self, buffers: Buffers, origins: tl.Buffer | None = None) -> None:
        token, *_ = self.place(buffers)
        for places, positions, _ in self.chosen(buffers, origins):
            buffers["positions"][token, places].store(positions)


class PortableCollectCandidates(_Collecting[CollectCandidates]):
    def program(self, **buffers: tl.Buffer) -> None:
        k, (token, part, segment) = self.op.k, self.place(buffers)
        row, (start, stop) = self.own_slice(buffers), range_of(buffers, token, buffers["scores"].size(1))
        with tl.when(stop - start <= SHORTEST_SLICE):
            self.collect_positions(buffers)
            with tl.when((part == 0) & (segment == 0)):
                row.fill_up(buffers["positions"], token)
                buffers["counts"][token].store(tl.as_value(0))
        with tl.when(stop - start > SHORTEST_SLICE):
            for places, positions, keys in self.chosen(buffers):
                columns = tl.where(places < 0, -1, places + part * k)
                buffers["keys"][token, columns, 0].store(keys)
                buffers["origins"][token, columns, 0].store(positions)
            with tl.when((row.stop == stop) & (row.start < stop) & (segment == 0)):
                buffers["counts"][token].store(part * k + tl.minimum(row.stop - row.start, k))
        tl.launch_dependents()


class PortableCollectPositions(_Collecting[CollectPositions]):
    def program(self, **buffers: tl.Buffer) -> None:
        token, _, segment = self.place(buffers)
        self.collect_positions(buffers, buffers.get("origins"))
        if "origins" not in buffers:  # a row with candidates has at least k
            with tl.when(segment == 0):
                self.own_slice(buffers).fill_up(buffers["positions"], token)


register_schedules(FindThresholds, PortableFindThresholds)
register_schedules(CollectCandidates, PortableCollectCandidates)
register_schedules(CollectPositions, PortableCollectPositions)
