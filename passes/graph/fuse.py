"""Makes a kernel of each group of ordinary ops."""

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Reshape, is_plain_reshape
from tilegate.dialect.graph.ordinary import Constant, Elementwise, OrdinaryOp, Reduce, Update, View
from tilegate.dialect.ir.ops import MAIN, ArrayOp, body_of, is_before, producer, symbol, users
from tilegate.dialect.kernels.fused import Fused
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.graph.grouping import Group, Grouping
from tilegate.passes.manager import compiler_pass

MOST_WORDS = 3


@compiler_pass("fuse-ordinary-ops")
def fuse_ordinary_ops(module: ir.OpView, target: Target) -> None:
    """Put elementwise ops, views and reductions into one launch wherever that saves a trip through memory."""
    for group in Grouping(list(body_of(symbol(module, MAIN)).operations)).groups:
        ops = _with_reshapes(group.ops)
        made = {op.result for op in ops}
        inputs = list(dict.fromkeys(array for op in ops for array in op.operands if array not in made))
        with ir.InsertionPoint(group.root), group.root.location:
            fused = Fused.around(ops, inputs, [op.result for op in group.stored], _label(group))
            fused.why = [group.why]
        for op, result in zip(group.stored, fused.results, strict=True):
            hand_over(op.result, result)
        if isinstance(group.root, Update):
            group.root.erase()
    erase_unused(module)


def _with_reshapes(members: list[OrdinaryOp]) -> list[ArrayOp]:
    ops: dict[ArrayOp, None] = {}

    def add(op: ArrayOp) -> None:
        for source in map(producer, op.operands):
            if source is not None and is_plain_reshape(source):
                add(source)
        ops[op] = None

    for member in members:
        add(member)
    return list(ops)


def hand_over(old: ir.Value, result: ir.Value) -> None:
    """To the result of a later kernel, for which the reshapes of `old` may come too early."""

    def move_readers(array: ir.Value) -> None:
        for reader in users(array):
            if isinstance(reader, Reshape) and is_before(reader, array.owner):
                reader.move_after(array.owner)
                move_readers(reader.result)

    old.replace_all_uses_with(result)
    move_readers(result)


def _label(group: Group) -> str:
    """Reductions say most about a kernel, and views and casts least."""

    def word(op: OrdinaryOp) -> str:
        return op.kind if isinstance(op, Elementwise | Reduce) else op.OPERATION_NAME.removeprefix("tg.")

    telling = [op for op in group.ops if not isinstance(op, Constant | View) and word(op) != "cast"]
    ordered = sorted(telling or [group.root], key=lambda op: isinstance(op, Elementwise))
    return "_".join(["fused", *list(dict.fromkeys(map(word, ordered)))[:MOST_WORDS]])
