"""Clocks. Each takes a warm call and returns a function that times it once, in milliseconds."""

import time
from collections.abc import Callable

import torch

from tilegate.bench.cases import Call
from tilegate.runtime.stopwatch import on_device as on_device

Stopwatch = Callable[[], float]


def on_host(call: Call) -> Stopwatch:
    """From the call until its results are complete."""
    finish = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None

    def once() -> float:
        finish()
        start = time.perf_counter()
        call()
        finish()
        return 1e3 * (time.perf_counter() - start)

    return once


def kernel_times(call: Call, repeats: int = 5) -> dict[str, float]:
    """Mean milliseconds per call in each GPU kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    return {
        event.key: event.device_time_total / repeats / 1e3
        for event in profile.key_averages()
        if event.device_type == torch.autograd.DeviceType.CUDA
    }
