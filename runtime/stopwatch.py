"""The GPU's clock, for the benchmark and for autotuning."""

from collections.abc import Callable

import torch


def on_device(call: Callable[[], object]) -> Callable[[], float]:
    """The GPU's time alone: the call's launches are replayed from a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # IREE's threads call CUDA too
        call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def once() -> float:
        graph.replay()  # keeps the GPU busy while the host queues the replay that counts
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    return once
