"""Checks that, in a step's graph, only operators that know the sequences let one token see another.

A step packs many sequences on one axis, and takes a prompt in chunks. So an op that works along that axis,
or that takes a place on it for a position, would change results silently.
"""

from collections.abc import Iterable

from iree.compiler import ir
from torch import nn

from tilegate.dialect.graph import ordinary
from tilegate.dialect.graph.arrays import Call, Reshape
from tilegate.dialect.graph.attention import Attention
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.locations import layer_of, source_line
from tilegate.dialect.ir.ops import MAIN, body_of, from_attribute, producer, symbol, users
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import as_line, symbols_in
from tilegate.dialect.ir.types import ArrayType
from tilegate.lowering.host.signature import CONDITIONS, state_keys

ALL, KEPT = "T", "K"
"""The symbols that count tokens."""
_OF_TABLES = "N", "M", "P"


class Refusal(CompileError):
    pass


def refusal(model: nn.Module, path: str, cause: str, at: str | None = None) -> Refusal:
    kind = type(model.get_submodule(path)).__name__
    help = "docs/generation.md lists the kinds of layer that can; tg.compile takes a whole prompt at once"
    return Refusal(
        f"{path or 'the model'} ({kind}) cannot run on packed sequences", at=at, note=cause, help=help
    )


def check(module: ir.OpView, model: nn.Module) -> None:
    with module.context:
        main = symbol(module, MAIN)
        for key, *_ in state_keys(main):
            raise refusal(
                model, key.rpartition(".")[0], f"all sequences would share {key}, which it writes to"
            )
        for op in _needed_for_the_logits(main):
            if cause := _mixing_in(op):
                raise refusal(model, layer_of(op.location), cause, source_line(op.location))
        for condition in from_attribute(main.attributes[CONDITIONS]) if CONDITIONS in main.attributes else ():
            if not condition["text"].endswith(" >= 1"):  # no step is empty
                raise refusal(model, "", f"it assumes that {condition['text']}")


def _needed_for_the_logits(main: ir.OpView) -> list[ir.OpView]:
    """The others check the indices of all tokens at once."""
    *ops, returned = body_of(main)
    needed, values = [], {returned.operands[2]}
    for op in reversed(ops):
        if not values.isdisjoint(op.results):
            needed.append(op)
            values.update(op.operands)
    return needed[::-1]


def _mixing_in(op: ir.OpView) -> str | None:
    operands, results = (
        [ArrayType.of(value).shape for value in values] for values in (op.operands, op.results)
    )
    if all(0 in shape for shape in results) or any(map(_knows_sequences, operands + results)):
        return None
    for shape in results:
        if len(axes := _of_tokens(shape)) > 1:
            return "it relates each token to every other"
        if any(line is None or line[2] for line in map(as_line, axes)):
            return "it pads, shifts or groups its tokens"
    match op:
        case ordinary.Scatter() if _is_view_of_iota(op.indices):
            return None
        case ordinary.Iota() if _of_tokens(results[0]) and not _only_places_a_write(op.result):
            return "it takes a token's place in the input for its position"
        case ordinary.Constant() if isinstance(op.value, str) and _of_tokens([ordinary.as_size(op.value)]):
            return None if _only_indexes_kept(op.result) else "it computes with the number of tokens"
        case ordinary.Gather() if chooses_logits(op):
            return None
        case ordinary.Reduce() | ordinary.Gather() | ordinary.Scatter() | ordinary.Concatenate():
            return "it works along the axis of tokens" if _of_tokens([operands[0][op.axis]]) else None
        case ordinary.Scan() if _of_tokens(operands[0][-1:]):
            return "it sums along the axis of tokens"
        case ordinary.View() if _of_tokens(operands[0]) and not _keeps_tokens(op, results[0]):
            return "it picks or reorders tokens"
        case Attention() | Call() if any(map(_of_tokens, operands)):
            return "it gives its tokens to an op that knows nothing of their sequences"
    if any(map(_of_tokens, operands)) and not any(map(_of_tokens, results)):
        return "it sums over its tokens"
    return None


def _knows_sequences(shape: Iterable[Size]) -> bool:
    """Only the layers that we have bound can get an axis of sequences or of pages."""
    return any(name.startswith(_OF_TABLES) for extent in shape for name in symbols_in(extent))


def _of_tokens(extents: Iterable[Size]) -> list[Size]:
    return [extent for extent in extents if {ALL, KEPT} & set(symbols_in(extent))]


def chooses_logits(op: ir.OpView) -> bool:
    """Whether it picks, from all tokens, those that get logits."""
    if not isinstance(op, ordinary.Gather):
        return False
    return [symbols_in(ArrayType.of(array).shape[op.axis]) for array in op.operands] == [[ALL], [KEPT]]


def _only_indexes_kept(value: ir.Value) -> bool:
    """The tokens that get logits are looked up within the length."""
    if shape := ArrayType.of(value).shape:
        return list(map(symbols_in, _of_tokens(shape))) == [[KEPT]]
    return all(_only_indexes_kept(result) for user in users(value) for result in user.results)


def _only_places_a_write(value: ir.Value) -> bool:
    """A write to a view is a scatter to the same view of an iota, and that view is checked like any other."""
    return all(
        _only_places_a_write(user.result)
        if isinstance(user, Reshape | ordinary.View)
        else isinstance(user, ordinary.Scatter) and value not in (user.source, user.target)
        for user in users(value)
    )


def _is_view_of_iota(value: ir.Value) -> bool:
    op = producer(value)
    return (
        _is_view_of_iota(op.operands[0])
        if isinstance(op, Reshape | ordinary.View)
        else isinstance(op, ordinary.Iota)
    )


def _keeps_tokens(view: ordinary.View, result: Iterable[Size]) -> bool:
    """Whether it steps forward through the same tokens."""
    steps = [stride for extent, stride in zip(result, view.strides, strict=True) if _of_tokens([extent])]
    return bool(steps) and all(not isinstance(step, int) or step > 0 for step in steps)
