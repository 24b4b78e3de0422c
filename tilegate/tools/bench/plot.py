"""Plots a sweep's times against tokens, over what an H100's memory and tensor cores allow."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilegate.dialect.ir.sizes import ceil_div
from tilegate.tools.bench.grid import Layer
from tilegate.tools.bench.measure import OURS, Result

ACROSS, INCHES = 4, 3.6


def plot(layers: Sequence[Layer], results: Mapping[str, Result], path: Path) -> None:
    timed = [layer for layer in layers if layer.cases.keys() & results.keys()]
    down, across = ceil_div(len(timed), ACROSS), min(len(timed), ACROSS)
    figure = Figure((across * INCHES, down * INCHES), layout="constrained")
    for place, layer in enumerate(timed, start=1):
        own = {n: results[name] for n, name in zip(layer.tokens, layer.cases, strict=True) if name in results}
        _panel(figure.add_subplot(down, across, place), layer.name, own)
    figure.savefig(path)


def _panel(axes: Axes, title: str, results: Mapping[int, Result]) -> None:
    for contender in dict.fromkeys(name for result in results.values() for name in result.entries):
        entries = {tokens: result.entries.get(contender) for tokens, result in results.items()}
        if times := {
            n: entry.ms for n, entry in entries.items() if entry and entry.ms and entry.status == "ok"
        }:
            width = 2.5 if contender == OURS else 1
            axes.loglog(list(times), list(times.values()), marker=".", linewidth=width, label=contender)
    demands = [result.demand for result in results.values()]
    axes.loglog(list(results), [d.memory_ms for d in demands], "k--", label="memory limit")
    axes.set_ylim(*axes.get_ylim())  # at few tokens, the other limit lies far below
    axes.loglog(list(results), [d.compute_ms for d in demands], "k:", label="compute limit")
    axes.set(title=title, xlabel="tokens", ylabel="ms")
    axes.legend(fontsize="x-small")
