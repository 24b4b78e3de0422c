"""The step on its device: the state that it keeps, and a recording for each padded size."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from tilegate.generation import memory
from tilegate.generation.interface import SEEN, TABLES, Facts, block_table, pools_of, windows_of
from tilegate.generation.memory import Capacity
from tilegate.generation.packing import pack, padded_sizes, table_width
from tilegate.generation.pages import pages_for
from tilegate.generation.scheduler import Chunk
from tilegate.runtime import formulas
from tilegate.runtime.arrays import ALIGNMENT
from tilegate.runtime.program import Program
from tilegate.runtime.queues import DeviceArray, Download, Queue

_MOST_RECORDINGS = 96
_CACHE_SHARE = {True: 0.25, False: 0.8}
"""Of free memory, by whether that is the host's."""


class Submitted(NamedTuple):
    chunks: list[Chunk]
    kept: list[slice]
    tokens: Download
    logprobs: Download
    logits: Download | None


class _Step:
    """A recording with its own tables. Those of integers share an array, so that one copy fills them."""

    def __init__(
        self, queue: Queue, program: Program, shapes: Mapping[str, tuple], pools: Mapping[str, DeviceArray]
    ) -> None:
        self._queue, self._last_settings = queue, b""
        self._settings = queue.zeros(shapes["settings"], "f32")
        sizes = {name: int(np.prod(shape)) for name, shape in shapes.items() if name != "settings"}
        words = ALIGNMENT // 4
        *starts, end = accumulate((-(-size // words) * words for size in sizes.values()), initial=0)
        self._places = {name: slice(at, at + sizes[name]) for name, at in zip(sizes, starts, strict=True)}
        self._integers, self._staged = queue.zeros((end,), "i32"), np.zeros(end, np.int32)
        tables = {name: self._integers[place].reshape(shapes[name]) for name, place in self._places.items()}
        arrays = {**tables, "settings": self._settings, **pools}
        self.recording = queue.record(*(arrays[name] for name in program.signature.names))

    def submit(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, place in self._places.items():
            self._staged[place] = arrays[name].ravel()
        self._queue.upload(self._integers, self._staged)
        if (settings := arrays["settings"].tobytes()) != self._last_settings:
            self._last_settings = b""  # in case of an interrupt
            self._queue.upload(self._settings, arrays["settings"])
            self._last_settings = settings
        self._queue.submit(self.recording)


class Runner:
    def __init__(
        self, queue: Queue, program: Program, facts: Facts, capacity: Capacity, is_resident: bool
    ) -> None:
        """Places the weights, unless resident, and gives the caches what the largest step leaves."""
        self._queue, self._program, self._facts = queue, program, facts
        self._steps: OrderedDict[tuple, _Step] = OrderedDict()
        self._pools = pools = pools_of(program.plan)
        self._windows = windows_of(pools)
        self.is_recurrent = any(pool.is_recurrent for pool in pools)

        weights = sum(int(weight.bytes) for weight in program.plan.weights)
        if not is_resident:
            memory.require_room(
                "model", "its weights", weights, queue.free_bytes(), "use a smaller one, or quantize="
            )
        self._arrays = {pool.name: queue.zeros((1, *pool.row), pool.dtype) for pool in pools}
        with tqdm(desc="Loading", total=weights, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            queue.place_weights(bar.update)
        _Step(queue, program, self._largest_shapes(capacity), self._arrays)

        states = capacity.sequences * sum(memory.row_bytes(pool) for pool in pools if not pool.window)
        free = queue.free_bytes()
        memory.require_room("max_sequences", f"{capacity.sequences} states", states, free, "ask for fewer")
        self.pages = memory.page_counts(
            pools, facts, capacity, int((free - states) * _CACHE_SHARE[program.plan.target == "cpu"])
        )
        caches = memory.cache_bytes(pools, self.pages)
        memory.require_room("cache_tokens", "the caches", caches, free - states, "ask for fewer")
        for pool in pools:
            rows = self.pages.get(pool.window, capacity.sequences)
            self._arrays[pool.name] = queue.zeros((rows, *pool.row), pool.dtype, pool.name)

    def submit(self, chunks: list[Chunk]) -> Submitted:
        """Waits for nothing."""
        for chunk in chunks:
            self._prepare_slot(chunk)
        arrays, kept = pack(chunks, self._windows)
        step = self._step_for({name: array.shape for name, array in arrays.items()})
        step.submit(arrays)
        tokens, logprobs, logits = step.recording.results[:3]
        wants_logits = any(chunk.sequence.logits is not None for chunk in chunks)
        download = self._queue.download
        return Submitted(
            chunks, kept, download(tokens), download(logprobs), download(logits) if wants_logits else None
        )

    def close(self) -> None:
        self._queue.close()

    def _prepare_slot(self, chunk: Chunk) -> None:
        sequence, row = chunk.sequence, slice(chunk.sequence.slot, chunk.sequence.slot + 1)
        if chunk.start == 0:
            for pool in filter(lambda pool: pool.is_recurrent, self._pools):
                self._queue.clear(self._arrays[pool.name][row])
        if chunk.is_first and sequence.settings.repetition_penalty != 1:
            seen = np.zeros((1, self._facts.vocabulary), np.int8)
            seen[0, sequence.tokens] = 1
            self._queue.upload(self._arrays[SEEN][row], seen)

    def _step_for(self, shapes: dict[str, tuple]) -> _Step:
        if (key := tuple(shapes.values())) not in self._steps:
            if len(self._steps) == _MOST_RECORDINGS:
                self._steps.popitem(last=False)
            self._steps[key] = _Step(self._queue, self._program, shapes, self._arrays)
        self._steps.move_to_end(key)
        return self._steps[key]

    def _largest_shapes(self, capacity: Capacity) -> dict[str, tuple]:
        longest = min(self._facts.context, capacity.cache_tokens or self._facts.context)
        tokens, sequences, kept = padded_sizes(capacity.chunk_tokens, capacity.sequences, capacity.sequences)
        sizes = {"T": tokens, "N": sequences, "K": kept}
        shapes = {name: tuple(formulas.evaluator(spec.shape)(sizes)) for name, spec in TABLES.items()}
        width = table_width(pages_for(min(longest, capacity.chunk_tokens), self._facts.page_size))
        return shapes | {block_table(window): (sequences, width) for window in self._windows}
