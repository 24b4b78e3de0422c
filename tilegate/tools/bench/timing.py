"""Times calls on torch tensors: as a whole, and kernel by kernel."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import inf
from operator import itemgetter

import torch

from tilegate.runtime import stopwatch
from tilegate.runtime.stopwatch import on_device as on_device
from tilegate.tools.bench.cases import Call


def on_host(call: Call) -> stopwatch.Stopwatch:
    return stopwatch.on_host(call, torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None)


def host_microseconds(call: Call, repeats: int = 10) -> float:
    """What a call takes to return. So few never fill the GPU's queue, and thus never wait for it."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return 1e6 * (time.perf_counter() - start) / repeats


def launch_times(call: Callable[[], object]) -> list[tuple[str, float]]:
    """Each GPU kernel that the call launches, with its milliseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    events = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return without_overlaps((e.name, 1e-3 * e.time_range.start, 1e-3 * e.time_range.end) for e in events)


def without_overlaps(spans: Iterable[tuple[str, float, float]]) -> list[tuple[str, float]]:
    """A dependent launch starts early and waits. That time is the earlier kernel's."""
    times, last_end = [], -inf
    for name, start, end in sorted(spans, key=itemgetter(2)):
        times.append((name, end - max(start, last_end)))
        last_end = end
    return times


def kernel_times(call: Call, repeats: int = 5) -> dict[str, float]:
    """Mean milliseconds per call in each GPU kernel."""

    def repeat() -> None:
        for _ in range(repeats):
            call()

    means: dict[str, float] = defaultdict(float)
    for name, ms in launch_times(repeat):
        means[name] += ms / repeats
    return dict(means)
