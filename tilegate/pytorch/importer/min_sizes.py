"""The conditions that torch leaves out, since it takes every dynamic size to be at least 2.

It says that `x[:2]` has two rows, for one. A module is also called with sizes of 0 and 1, and would
then read past the end of `x`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import product
from typing import Any

from torch import Tensor, ops
from torch.fx import Graph, Node

from tilegate.dialect.ir.sizes import Size, at_most, ceil_div, maximum, minimum, parse
from tilegate.dialect.ir.symbolic import symbols_in
from tilegate.pytorch.importer import bounds, views
from tilegate.pytorch.importer.nodes import value_of
from tilegate.pytorch.importer.symbols import Symbols
from tilegate.runtime import formulas

aten = ops.aten

_TRIED = (0, 1, 2, 13, 1031)


def min_sizes(
    graph: Graph, symbols: Symbols, assumed: Sequence[Mapping[str, str]], has_state: bool
) -> list[dict[str, str]]:
    """The fields of each `plan.Condition`. All hold for a call that has no result to compute."""
    outputs = [node for node in graph.output_node().all_input_nodes if isinstance(value_of(node), Tensor)]
    filled = (_is_filled(node, symbols) for node in outputs)
    is_skipped = 0 if has_state else 1 - reduce(maximum, [0, *dict.fromkeys(filled)])
    facts = dict.fromkeys(fact for node in graph.nodes for fact in _facts(node, symbols))
    known = [parse(condition["formula"]) for condition in assumed]
    conditions: dict[str, Size] = {}
    for fact in filter(_failures, facts):
        holds = maximum(fact, is_skipped)
        if failures := _failures(holds, known):
            text = _remedy(failures, symbols_in(fact)) or "no index into an empty array"
            conditions[text] = minimum(conditions.get(text, 1), holds)
    return [{"formula": str(formula), "text": text} for text, formula in conditions.items()]


def _facts(node: Node, symbols: Symbols) -> Iterator[Size]:
    """Each is 1 where the node's traced shape is its true one, and it reads nothing outside its source."""

    def size(given: Any) -> Size:
        return symbols.size(value_of(given) if isinstance(given, Node) else given, node)

    shape = getattr(value_of(node), "shape", ())
    yield from (at_most(0, size(extent)) for extent in shape)
    for extent, index in bounds.lookups(node):
        yield at_most(_is_filled(index, symbols), size(extent))
    if node.target is aten.select.int:
        source, dim, index = node.args
        extent = size(value_of(source).shape[dim])
        place = _from_start(size(index), extent)
        yield minimum(at_most(0, place), at_most(place + 1, extent))
    elif node.target is aten.slice.Tensor:
        source, dim, start, stop, step = views.slice_arguments(node)
        extent, traced = size(value_of(source).shape[dim]), size(shape[dim])
        first, last = (
            default if bound is None else minimum(maximum(_from_start(size(bound), extent), 0), extent)
            for bound, default in ((start, 0), (stop, extent))
        )
        length = ceil_div(maximum(last - first, 0), size(step))
        yield minimum(at_most(length, traced), at_most(traced, length))


def _from_start(index: Size, extent: Size) -> Size:
    if isinstance(index, int):
        return index if index >= 0 else extent - -index
    return index + extent * at_most(index + 1, 0)


def _is_filled(node: Node, symbols: Symbols) -> Size:
    """1 unless an axis is empty. One whose formula has gone below 0 is not."""
    extents = [symbols.size(extent, node) for extent in value_of(node).shape]
    return reduce(minimum, [1, *(extent * extent for extent in extents)])


def _failures(holds: Size, assumed: Sequence[Size] = ()) -> list[dict[str, int]]:
    """Sizes at which a condition fails, though all that are `assumed` hold."""
    names = sorted({name for formula in (holds, *assumed) for name in symbols_in(formula)})
    evaluate, failures = formulas.evaluator(map(str, (holds, *assumed))), []
    for values in product(_TRIED, repeat=len(names)):
        with suppress(ZeroDivisionError):  # the model itself has no result there
            held, *others = evaluate(point := dict(zip(names, values, strict=True)))
            if not held and all(others):
                failures.append(point)
    return failures


def _remedy(failures: Sequence[Mapping[str, int]], names: Sequence[str]) -> str:
    least = {name: max(point[name] for point in failures) + 1 for name in names}
    small = {name: size for name, size in least.items() if size <= 2} or dict.fromkeys(names, 2)
    return " and ".join(f"{name} >= {size}" for name, size in small.items())
