"""Lets linear attention share q and k among v's heads itself, where a model repeats them."""

from iree.compiler import ir

from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.builders import as_strided, reshape, shape_of
from tilegate.dialect.graph.linear_attention import LinearAttention
from tilegate.dialect.graph.ordinary import View
from tilegate.dialect.ir.ops import find, producer, replace
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.manager import compiler_pass


@compiler_pass("group-heads")
def group_heads(module: ir.OpView, target: Target) -> None:
    """Drop the copies of q's and k's heads that `repeat_interleave` makes for linear attention."""
    for op in find(module, LinearAttention):
        q, k = (_repeating_view(op.inputs[name]) for name in "qk")
        if q and k and q.type.shape[-2] == k.type.shape[-2]:
            with ir.InsertionPoint(op), op.location:
                grouped = {name: _unrepeated(view, op.inputs[name]) for name, view in (("q", q), ("k", k))}
                replace(op, LinearAttention.apply(op.inputs | grouped, **op.options).results)
    erase_unused(module)


def _repeating_view(heads: ir.Value) -> View | None:
    """One that ends in [..., copies, width], where the copies are neighbouring heads."""
    view, (count, width) = producer(storage_of(heads)), shape_of(heads)[-2:]
    if not isinstance(view, View) or len(view.strides) < 2 or view.strides[-2] != 0:
        return None
    copies, own_width = view.type.shape[-2:]
    is_grouped = isinstance(copies, int) and isinstance(count, int) and copies > 1 and count % copies == 0
    return view if is_grouped and own_width == width else None


def _unrepeated(view: View, heads: ir.Value) -> ir.Value:
    shape, strides = ([*each[:-2], each[-1]] for each in (view.type.shape, view.strides))
    *tokens, count, width = shape_of(heads)
    return reshape(
        as_strided(view.source, shape, strides, view.offset), [*tokens, count // view.type.shape[-2], width]
    )
