"""Clocks. Each takes a warm call and returns a function that times it once, in milliseconds."""

import gc
import time
from collections.abc import Callable

Stopwatch = Callable[[], float]
HEAD_START = 300_000
"""Cycles for which the GPU idles, so that it never waits for the host to queue a short replay."""


def on_host(call: Callable[[], object], finish: Callable[[], None] = lambda: None) -> Stopwatch:
    """From the call until its results are complete. `finish` waits for a device."""

    def once() -> float:
        finish()
        start = time.perf_counter()
        call()
        finish()
        return 1e3 * (time.perf_counter() - start)

    return once


def on_device(call: Callable[[], object]) -> Stopwatch:
    """The GPU's time alone: the call's launches are replayed from a CUDA graph."""
    import torch

    graph = torch.cuda.CUDAGraph()
    was_collecting = gc.isenabled()
    gc.disable()  # freeing an earlier graph would spoil the capture
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # IREE's threads call CUDA too
            call()
    finally:
        if was_collecting:
            gc.enable()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once() -> float:
        torch.cuda._sleep(HEAD_START)
        graph.replay()  # warms the caches
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return once
