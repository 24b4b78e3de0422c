"""Chooses the cases and reports each as soon as it is done, so that a crash loses no earlier one."""

import argparse
import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

import torch

import tilegate as tg
from tilegate.tools.bench import generation, grid, serving, sweep
from tilegate.tools.bench.cases import Case
from tilegate.tools.bench.measure import Result, measure
from tilegate.tools.bench.suite import CPU_CASES, CPU_PEERS, GPU_CASES, GPU_PEERS

AnyCase = Case | generation.Generation | serving.Serving
_PLOTS = (".png", ".svg", ".pdf")


def _select(cases: Mapping[str, AnyCase], beginnings: Sequence[str]) -> dict[str, AnyCase]:
    selected: dict[str, AnyCase] = {}
    for beginning in beginnings or [""]:
        matches = {name: case for name, case in cases.items() if name.lower().startswith(beginning.lower())}
        if not matches:
            raise tg.InputError(f"cases: {beginning!r} names no case; use {', '.join(cases)}")
        selected |= matches
    return selected


def _lines(name: str, result: Result) -> Iterator[str]:
    for contender, entry in result.entries.items():
        cells = [f"{name:<9} {contender:<25}"]
        if entry.ms is not None:
            cells.append(f"{entry.ms:9.3f} ms {entry.rate:8.4g} {result.unit:<7}")
        if entry.megabytes is not None:
            cells.append(f"{entry.megabytes:7.1f} MB")
        if entry.host_us is not None:
            cells.append(f"host {entry.host_us:4.0f} us")
        if entry.error is not None:
            cells.append(f"error {entry.error:.1e}")
        if entry.status != "ok":
            cells.append(f"{entry.status.upper()} {entry.reason or ''}"[:400])
        yield " ".join(cells).rstrip()
        for kernel, ms in entry.kernels_ms.items():
            yield f"{'':<35} {ms:9.3f} ms   {kernel[:60]}"
        if entry.kernels_ms and 0 < entry.glue < 1:
            yield f"{'':<35} {entry.glue:12.1%}   in fused kernels between the operators"
    if result.ratio is not None:
        yield f"{name:<9} {result.ratio:.2f} times the time of {result.fastest_peer}"


def measure_and_report(args: argparse.Namespace) -> int:
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise tg.InputError("--device: 'cuda' was given, but torch sees no GPU; use --device cpu")
    if args.plot and not (args.sweep and args.plot.suffix.lower() in _PLOTS and args.plot.parent.is_dir()):
        expected = f"expected --sweep, and a {' or '.join(_PLOTS)} file in a folder that exists"
        raise tg.InputError(f"--plot: got {args.plot}; {expected}")
    cases: Mapping[str, AnyCase]
    if device == "cuda":
        cases, peers, rounds = GPU_CASES | generation.GPU_CASES, GPU_PEERS, 20
        if args.cases and find_spec("vllm"):  # these take many minutes, so only by name
            cases = {**cases, **serving.GPU_CASES}
        hardware = torch.cuda.get_device_name()
    else:
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        cases, peers, rounds = CPU_CASES, CPU_PEERS, 3
    if args.sweep:
        cases = {name: case for layer in grid.LAYERS for name, case in layer.cases.items()}
    cases, rounds = _select(cases, args.cases), args.rounds or rounds
    record: dict[str, Any] = {"hardware": hardware, "torch": torch.__version__, "rounds": rounds, "cases": {}}

    print(f"{hardware}; torch {torch.__version__}; median of {rounds}", flush=True)
    is_right, timed = True, dict[str, Result]()
    for name, case in cases.items():
        result: Result | generation.Result | serving.Result
        if isinstance(case, serving.Serving):
            torch.cuda.empty_cache()
            result = serving.measure(case, args.rounds or 3)
            lines = result.lines(name)
        elif isinstance(case, generation.Generation):
            torch.cuda.empty_cache()
            result = generation.measure(
                case, case.model(device), args.rounds or 3, args.kernels, args.executor
            )
            lines = result.lines(name)
        else:
            own_peers = {} if args.no_peers else peers.get(case.peer_group, {})
            result = timed[name] = measure(
                case, device, own_peers, rounds, args.kernels, through_iree=not args.sweep
            )
            lines = _lines(name, timed[name])
        print("", *lines, sep="\n", flush=True)
        record["cases"][name] = asdict(result)
        if args.json:
            args.json.write_text(json.dumps(record, indent=1) + "\n")
        is_right &= result.is_right
    if args.sweep:
        print("", *sweep.summary(grid.LAYERS, timed), sep="\n")
    if args.plot:
        from tilegate.tools.bench.plot import plot

        plot(grid.LAYERS, timed, args.plot)
    return 0 if is_right else 1
