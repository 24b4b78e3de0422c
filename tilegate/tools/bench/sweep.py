"""Sums up a sweep over the grid: its geometric means and its worst shapes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from tilegate.tools.bench.cases import Case
from tilegate.tools.bench.grid import Layer
from tilegate.tools.bench.measure import OURS, Result

TIE_MS = 0.002
WORST = 10
APART = "mxfp4"
"""Its peer is our own bf16, so it stays out of the mean."""


def ratio(case: Case, result: Result) -> float | None:
    """Our time over the fastest peer's, or 1 where a call differs by too little to tell."""
    if result.ratio is None:
        return None
    ours = result.entries[OURS].ms or 0
    is_tie = abs(ours - ours / result.ratio) <= TIE_MS * getattr(case, "layers", 1)
    return 1.0 if is_tie else result.ratio


def summary(layers: Sequence[Layer], results: Mapping[str, Result]) -> Iterator[str]:
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for layer in layers:
        for name, case in layer.cases.items():
            if name in results and (own := ratio(case, results[name])):
                groups[layer.group][name] = own
    counted = {name: own for group in groups.keys() - {APART} for name, own in groups[group].items()}

    yield "Times over the fastest peer's: the geometric mean, and the worst"
    for group, ratios in [*groups.items(), *([(f"all but {APART}", counted)] if counted else [])]:
        mean, worst = geometric_mean(ratios.values()), max(ratios.values())
        yield f"  {group:<14} {len(ratios):4} shapes {mean:6.2f} {worst:6.2f}"
    if slower := sorted((name for name in counted if counted[name] > 1), key=lambda name: -counted[name]):
        yield f"Slower on {len(slower)}; the worst:"
        yield from (
            f"  {name:<40} {counted[name]:6.2f} {results[name].fastest_peer}" for name in slower[:WORST]
        )
    if left_out := [name for name, result in results.items() if result.ratio is None]:
        yield f"Left out, as tilegate or every peer failed or is absent: {', '.join(left_out)}"
