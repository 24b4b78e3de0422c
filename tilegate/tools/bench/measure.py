"""Runs one case: checks every contender, then times them round-robin."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median

import torch

import tilegate as tg
from tilegate.tools.bench import timing
from tilegate.tools.bench.cases import Call, Case, Peer, worst_error
from tilegate.tools.bench.limits import Demand

OURS, OURS_THROUGH_IREE = "tilegate", "tilegate, whole IREE call"
PEER_ERROR_LIMIT = 2e-2
"""Peers round more often than we do. One that is further off than this computed something else."""


@dataclass
class Entry:
    """What one contender did in one case."""

    is_peer: bool
    status: str = "ok"
    """Or "wrong", "absent" or "failed"."""
    reason: str | None = None
    error: float | None = None
    ms: float | None = None
    rate: float | None = None
    megabytes: float | None = None
    """The most GPU memory that a warm call holds at once: its results and its workspace."""
    host_us: float | None = None
    """What an eager call on a GPU takes to return."""
    samples_ms: list[float] = field(default_factory=list)
    kernels_ms: dict[str, float] = field(default_factory=dict)

    @property
    def glue(self) -> float:
        """The share of the GPU's time that is spent in generated kernels."""
        return sum(ms for name, ms in self.kernels_ms.items() if name.startswith("fused_")) / sum(
            self.kernels_ms.values()
        )

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:  # whatever one contender does, the others still count
            is_absent = self.is_peer and isinstance(problem, ModuleNotFoundError)
            self.status, self.reason = (
                "absent" if is_absent else "failed",
                f"{type(problem).__name__}: {problem}",
            )


@dataclass
class Result:
    unit: str
    entries: dict[str, Entry]
    fastest_peer: str | None = None
    ratio: float | None = None
    """Our time over the fastest right peer's; below 1, we are faster."""
    demand: Demand = field(default_factory=Demand)

    @property
    def is_right(self) -> bool:
        return all(entry.is_peer or entry.status == "ok" for entry in self.entries.values())


def _peak_bytes(call: Call) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return int(torch.cuda.max_memory_allocated() - before)


def _round_robin(
    clocks: Mapping[str, Callable[[], float]], entries: Mapping[str, Entry], rounds: int
) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {}
    for _ in range(rounds):
        for name, clock in clocks.items():
            with entries[name].noting_failure():
                samples[name] = [*samples.get(name, ()), clock()]
    return samples


@torch.no_grad()
def measure(
    case: Case,
    device: str,
    peers: Mapping[str, Peer],
    rounds: int,
    kernels: bool = False,
    through_iree: bool = True,
) -> Result:
    arguments = case.arguments(device)
    expected = case.expected(arguments)
    work, unit = case.work(arguments)
    contenders: dict[str, Callable[[], Call]] = {OURS: partial(case.ours, case.own(arguments))}
    # On the CPU, an eager call is itself a whole call through IREE.
    if through_iree and device == "cuda" and hasattr(tg, case.operator):
        contenders[OURS_THROUGH_IREE] = partial(case.through_iree, case.own(arguments))
    contenders |= {name: partial(peer, **case.own(arguments)) for name, peer in peers.items()}

    entries = {name: Entry(is_peer=name in peers) for name in contenders}
    calls, stopwatches, host_clocks = {}, {}, {}
    for name, entry in entries.items():
        with entry.noting_failure():
            calls[name] = call = contenders[name]()  # a graph does not keep the call's tensors alive
            if (results := call()) is not None:
                entry.error = worst_error(results, expected)
                if entry.error > (PEER_ERROR_LIMIT if entry.is_peer else case.limit):
                    entry.status = "wrong"
            if device == "cuda":
                entry.megabytes = 1e-6 * _peak_bytes(call)
            is_whole = name == OURS_THROUGH_IREE or case.is_model
            is_graphed = device == "cuda" and not torch.version.hip and not is_whole
            stopwatches[name] = (timing.on_device if is_graphed else timing.on_host)(call)
            if is_graphed:
                host_clocks[name] = partial(timing.host_microseconds, call)

    for name, samples in _round_robin(stopwatches, entries, rounds).items():
        entries[name].samples_ms = samples
    for name, samples in _round_robin(host_clocks, entries, rounds).items():
        entries[name].host_us = median(samples)
    for name, entry in entries.items():
        if entry.samples_ms:
            entry.ms = median(entry.samples_ms)
            entry.rate = 1e3 * work / entry.ms
            if kernels and device == "cuda" and name != OURS_THROUGH_IREE:
                with entry.noting_failure():
                    entry.kernels_ms = timing.kernel_times(calls[name])

    result = Result(unit, entries, demand=case.demand(arguments))
    times = {name: entry.ms for name, entry in entries.items() if entry.ms and entry.status == "ok"}
    if right_peers := [name for name in peers if name in times]:
        result.fastest_peer = min(right_peers, key=times.__getitem__)
        result.ratio = times[OURS] / times[result.fastest_peer] if OURS in times else None
    return result
