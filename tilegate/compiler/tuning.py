"""Autotuning: times the tilings that each schedule offers, one kernel after another."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir
from tqdm.auto import tqdm

from tilegate.compiler import cache
from tilegate.compiler.driver import Pipeline, passes_for
from tilegate.compiler.excerpts import by_operator, excerpt, launches_in
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.ops import MAIN, TUNED_ATTRIBUTE, alike, body_of, symbol, to_attribute
from tilegate.dialect.kernels import KernelOp
from tilegate.passes.kernels.choose_tilings import apply_tuning
from tilegate.passes.kernels.tiling_space import TilingSpace
from tilegate.passes.kernels.winners import SPLIT, Launch, Winner, launches_of
from tilegate.passes.manager import target_of
from tilegate.passes.schedules.tiling import Tiling
from tilegate.runtime import arrays, devices, stopwatch
from tilegate.runtime.errors import InputError
from tilegate.runtime.plan import CORES
from tilegate.runtime.program import Program
from tilegate.runtime.weights import Weights

ROUNDS = 9
FEW_TILINGS = 8
"""So few are all timed."""
LEAST_GAIN = 0.02
"""A smaller lead over the default is noise."""
TOLERANCES = {4: 1e-4, 2: 1e-2, 1: 1e-1}
"""By element size, the relative RMS distance from the default's result that rounding explains."""


def tune(pipeline: Pipeline, inputs: Sequence[Any], weights: Weights | None = None) -> Pipeline:
    """The same program with the tilings that are fastest on `inputs`, which are adopted arrays.

    A model comes with its `weights`.
    """
    if not pipeline.is_graph:
        raise InputError(
            f'module: got one that starts after the stage "graph"; edit its tilings in {pipeline.file}'
        )
    pipeline = _with_choices(pipeline, [])
    trial = Trial(cache.fetch(pipeline.identity, pipeline.target.name, pipeline.build), inputs)
    path = cache.directory() / f"{cache.key_of(pipeline.identity + trial.key, pipeline.target.name)}.json"
    with suppress(OSError, ValueError, KeyError, TypeError, CompileError):  # damaged, so search again
        tuned = _with_choices(pipeline, json.loads(path.read_bytes())["choices"])
        tuned.module_at("tile")
        return tuned
    if weights is None:
        module = pipeline.module_at("kernels")
        offers = [*_split_offers(module, trial.symbols), *_offers(module, trial.symbols)]
        choices = Search(pipeline, trial).run(offers)
    else:
        choices = ModelSearch(pipeline, trial, weights).run()
    cache.store(path, json.dumps({"choices": choices}).encode())
    return _with_choices(pipeline, choices)


class Offer(NamedTuple):
    launches: list[Launch]
    """Like ones, such as those of a model's layers, which are tuned as one."""
    tilings: list[Tiling]
    """The present one comes first."""


class Trial:
    """Runs programs of one signature on the sample inputs, which it leaves as they are."""

    def __init__(self, default: Program, inputs: Sequence[Any]) -> None:
        self.default, self.inputs = default, inputs
        self.symbols = default.signature.bind(inputs)
        self.gpu = arrays.common_gpu(default.signature.names, inputs)
        if default.plan.driver != ("local-task" if self.gpu is None else "cuda"):
            got = f"arrays on {'cpu' if self.gpu is None else 'cuda'} for the target {default.plan.target}"
            raise InputError(
                f"arguments: got {got}; expected them on the CPU or NVIDIA GPU that is tuned for"
            )
        if self.gpu is None:
            device, cores = "cpu", devices.worker_count()
        else:
            device = sys.modules["torch"].cuda.get_device_name(self.gpu)
            cores = devices.nvidia_gpus()[self.gpu].multiprocessors
        # Sizes that round up to the same power of two share their winners.
        self.key = repr((device, cores, [(size - 1).bit_length() for size in self.symbols.values()])).encode()
        self.symbols[CORES] = cores

    def results(self, program: Program) -> list[Any]:
        return self._call(program)()

    def milliseconds(self, programs: Sequence[Program]) -> list[float]:
        """The programs are interleaved, so that a drifting clock favours none."""
        clock = stopwatch.on_device if self.default.runs_on_stream else stopwatch.on_host
        with _on(self.gpu):
            clocks = [clock(self._call(program)) for program in programs]
            rounds = [[once() for once in clocks] for _ in range(ROUNDS)]
        return [statistics.median(times) for times in zip(*rounds, strict=True)]

    def _call(self, program: Program) -> Callable[[], list[Any]]:
        gpu, updated = self.gpu, program.plan.updated
        inputs = [arrays.copy_as(a, a.shape) if i in updated else a for i, a in enumerate(self.inputs)]
        return lambda: program.run(inputs, None) if gpu is None else program.run_on_stream(inputs, gpu)


class Search:
    """Tunes the kernels in launch order, each within the program of the winners so far."""

    def __init__(self, pipeline: Pipeline, trial: Trial) -> None:
        self.pipeline, self.trial = pipeline, trial
        self.best, self.expected = trial.default, trial.results(trial.default)
        self.choices: list[Winner] = []

    def run(self, offers: Sequence[Offer]) -> list[Winner]:
        for launches, tilings in offers:
            with tqdm(total=0, desc=f"Tuning {launches[0][0]}", unit="tiling") as progress:
                self.choices += self._choose(launches, tilings, progress)
        return self.choices

    def _choose(self, launches: list[Launch], tilings: list[Tiling], progress: tqdm) -> list[Winner]:
        """Among many tilings, one entry is decided at a time, with the later ones at their defaults."""
        default = best = (tilings[0], self.best)
        remaining, tried, timed = tilings, [tilings[0]], 1
        for key in tilings[-1]:
            firsts = {tiling[key]: tiling for tiling in reversed(remaining)}.values()
            entrants = [t for t in (firsts if len(remaining) > FEW_TILINGS else remaining) if t not in tried]
            if entrants:
                rivals = self._sound_programs(launches, entrants, progress)
                tried, timed = tried + entrants, timed + len(rivals)
                field = [default, *([] if best is default else [best]), *rivals]
                times = self.trial.milliseconds([program for _, program in field])
                place = times.index(min(times)) if min(times) < times[0] * (1 - LEAST_GAIN) else 0
                best = field[place]
            remaining = [tiling for tiling in remaining if tiling[key] == best[0][key]]
        tiling, self.best = best
        result = f"{times[place]:.3g} ms a call, against {times[0]:.3g} ms with the default"
        return _winners(launches, tiling, f"autotuned among {timed} of {len(tilings)} tilings: {result}")

    def _sound_programs(
        self, launches: list[Launch], tilings: list[Tiling], progress: tqdm
    ) -> list[tuple[Tiling, Program]]:
        """Those that compile and give the default's result."""
        progress.total += len(tilings)
        progress.refresh()
        choices = [[*self.choices, *_winners(launches, tiling)] for tiling in tilings]
        sound = []
        with ThreadPoolExecutor(devices.worker_count()) as pool:
            programs = pool.map(_build_if_legal, [_with_choices(self.pipeline, c) for c in choices])
            for tiling, program in zip(tilings, programs, strict=True):
                if program and all(map(_agree, self.trial.results(program), self.expected)):
                    sound.append((tiling, program))
                elif program:
                    progress.write(f"The tiling {tiling} gives another result, and is left out", sys.stderr)
                progress.update()
        return sound


class ModelSearch:
    """Runs a model piece by piece, and tunes the first launch of each kind alone, on what it really reads."""

    def __init__(self, pipeline: Pipeline, trial: Trial, weights: Weights) -> None:
        self.name, self.trial, self.weights = pipeline.name, trial, weights
        passes = passes_for("kernels", pipeline.target)
        last = passes[passes.index(apply_tuning) - 1]
        self.module = next(step.module for step in pipeline.steps("kernels") if step.ran == last)
        plan, arguments = trial.default.plan, list(body_of(symbol(self.module, MAIN)).arguments)
        self.symbols = [each.name for each in plan.symbols if each.if_row_major is None]
        self.arrays = dict(zip(arguments, trial.inputs, strict=False))
        self.weight_numbers = {value: number for number, value in enumerate(arguments[len(plan.inputs) :])}

    def run(self) -> list[Winner]:
        with self.module.context:
            ops, choices, passed = launches_of(self.module), list[Winner](), list[ir.OpView]()
            offers = {ops[offer.launches[0]]: offer for offer in _offers(self.module, self.trial.symbols)}
            for part in by_operator(launches_in(self.module)):
                if own := {op: offers[op] for op in part if op in offers}:
                    self._run(passed, {})
                    choices += self._run(part, own)
                passed = [] if own else passed + part
        return choices

    def _run(self, ops: list[ir.OpView], offers: dict[KernelOp, Offer]) -> list[Winner]:
        """Computes the arrays that later launches read, and on the way finds the winners among `offers`."""
        part = excerpt(self.module, ops, self.symbols)
        if not part.outputs:
            return []
        first = self.trial.inputs[0]
        lengths = [arrays.empty_beside(first, (self.trial.symbols[name], 0), "i8") for name in self.symbols]
        names = dict(
            zip((op for op in ops if isinstance(op, KernelOp)), launches_of(part.module), strict=True)
        )
        pipeline = Pipeline(part.module, None, self.name)
        search = Search(pipeline, Trial(pipeline.build(), [*map(self._array, part.inputs), *lengths]))
        self.arrays |= zip(part.outputs, search.expected, strict=True)
        found = search.run([Offer([names[op]], offer.tilings) for op, offer in offers.items()])
        return [
            winner
            for offer, best in zip(offers.values(), found, strict=True)
            for winner in _winners(offer.launches, best["tiling"], best["why"])
        ]

    def _array(self, value: ir.Value) -> Any:
        if value in self.arrays:
            return self.arrays[value]
        weight, first = self.weights.fetch(self.weight_numbers[value], self.trial.gpu), self.trial.inputs[0]
        is_elsewhere = isinstance(weight, np.ndarray) and self.trial.gpu is not None
        return arrays.like(first, weight).to(first.device) if is_elsewhere else weight


def _running(module: ir.OpView, symbols: dict[str, int]) -> dict[KernelOp, Launch]:
    launches = launches_of(module).items()
    return {op: launch for launch, op in launches if sizes.evaluate(sizes.parse(op.only_if), symbols)}


def _offers(module: ir.OpView, symbols: dict[str, int]) -> list[Offer]:
    """Of the kernels that run at these sizes and have a choice."""
    offers = []
    with module.context:
        for op, *others in alike(names := _running(module, symbols)):
            legal = TilingSpace(op, target_of(module)).legal({})
            if rivals := [tiling for tiling in legal if tiling != op.tiling]:
                offers.append(Offer([names[each] for each in (op, *others)], [op.tiling, *rivals]))
    return offers


def _split_offers(module: ir.OpView, symbols: dict[str, int]) -> list[Offer]:
    """One for each kind of split that runs at these sizes, as if it were a launch."""
    with module.context:
        splits = dict(each for op in _running(module, symbols) for each in op.split_choices.items())
    return [
        Offer([(what, 0)], [{SPLIT: value} for value in values])
        for what, values in splits.items()
        if values[1:]
    ]


def _winners(launches: Sequence[Launch], tiling: Tiling, why: str = "") -> list[Winner]:
    return [Winner(label=label, occurrence=earlier, tiling=tiling, why=why) for label, earlier in launches]


def _with_choices(pipeline: Pipeline, choices: Sequence[Winner]) -> Pipeline:
    module = pipeline.first_module()
    with module.context:
        module.attributes[TUNED_ATTRIBUTE] = to_attribute(choices)
    if not choices:
        del module.attributes[TUNED_ATTRIBUTE]
    return Pipeline(module, None, pipeline.name, pipeline.file, pipeline.weights)


def _build_if_legal(pipeline: Pipeline) -> Program | None:
    try:
        return pipeline.build()
    except CompileError:
        return None


def _agree(result: Any, expected: Any) -> bool:
    if arrays.dtype_of(expected).startswith("i"):
        return bool((result == expected).all())
    a, b = (
        x.astype(np.float32) if isinstance(x, np.ndarray) else x.float().cpu().numpy()
        for x in (result, expected)
    )
    finite = np.isfinite(b)
    distance, size = (np.linalg.norm(x.astype(np.float64)) for x in (a[finite] - b[finite], b[finite]))
    return np.array_equal(a[~finite], b[~finite], equal_nan=True) and bool(
        distance <= TOLERANCES[expected.itemsize] * size
    )


def _on(gpu: int | None) -> Any:
    return nullcontext() if gpu is None else sys.modules["torch"].cuda.device(gpu)
