"""Computes what follows the last attention or recurrence only for the tokens that get logits.

In a prompt that is one token, which saves most of the last layer. `mixing.check` must have passed, as it
shows that these ops treat each token alone.
"""

import re
from typing import Any

from iree.compiler import ir

from tilegate.dialect.graph import builders, ordinary
from tilegate.dialect.graph.arrays import Reshape
from tilegate.dialect.graph.matmul import BatchedMatmul, Linear
from tilegate.dialect.graph.moe import Moe, Route
from tilegate.dialect.ir.ops import MAIN, body_of, replace, symbol, users
from tilegate.dialect.ir.sizes import Formula
from tilegate.dialect.ir.symbolic import symbols_in
from tilegate.generation.interface import TABLES
from tilegate.passes.dead_code import erase_unused
from tilegate.pytorch.stepping.mixing import ALL, KEPT, chooses_logits

_BY_TOKEN = ordinary.OrdinaryOp | Reshape | Linear | BatchedMatmul | Route | Moe
_SIZES = "shape", "strides", "offset"


def gather_early(module: ir.OpView) -> None:
    with module.context:
        erase_unused(main := symbol(module, MAIN))
        kept = body_of(main).arguments[list(TABLES).index("kept")]
        for choice in list(filter(chooses_logits, body_of(main))):
            with ir.InsertionPoint(choice):
                _move_before(_tail(choice, list(body_of(main))), choice, kept)
        erase_unused(main)


def _tail(choice: ir.OpView, ops: list[ir.OpView]) -> list[ir.OpView]:
    """The ops whose results nothing but the choice needs."""
    tail = {choice: None}
    for op in reversed(ops):
        if all(user in tail for result in op.results for user in users(result)) and _is_by_token(op):
            tail[op] = None
    return list(tail)[:0:-1]


def _is_by_token(op: ir.OpView) -> bool:
    if not isinstance(op, _BY_TOKEN) or isinstance(op, ordinary.Iota) or not op.is_pure:
        return False
    shapes = map(builders.shape_of, [*op.operands, *op.results])
    are_whole = all(size == Formula(ALL) or ALL not in symbols_in(size) for shape in shapes for size in shape)
    return are_whole and all(_token_axis(result) is not None for result in op.results)


def _move_before(tail: list[ir.OpView], choice: ordinary.Gather, kept: ir.Value) -> None:
    narrowed: dict[ir.Value, ir.Value] = {}

    def of_kept(array: ir.Value) -> ir.Value:
        if array not in narrowed:
            axis = _token_axis(array)
            narrowed[array] = array if axis is None else builders.take(array, axis, kept)
        return narrowed[array]

    for op in tail:
        with op.location:
            sizes = {name: _renamed(size) for name, size in op.options.items() if name in _SIZES}
            again = op.apply(
                {name: of_kept(array) for name, array in op.inputs.items()}, **op.options | sizes
            )
        narrowed |= zip(op.results, again.results, strict=True)
    with choice.location:
        replace(choice, [of_kept(choice.source)])


def _token_axis(array: ir.Value) -> int | None:
    shape = builders.shape_of(array)
    return shape.index(Formula(ALL)) if Formula(ALL) in shape else None


def _renamed(size: Any) -> Any:
    if isinstance(size, list):
        return list(map(_renamed, size))
    return re.sub(rf"\b{ALL}\b", KEPT, size) if isinstance(size, str) else size
