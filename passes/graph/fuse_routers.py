"""Makes one launch of a router that a model spells out as a softmax, a top-k and a division."""

from iree.compiler import ir

from tilegate.dialect.graph.arrays import is_plain_reshape
from tilegate.dialect.graph.builders import cast
from tilegate.dialect.graph.matching import before_widening, operands_of
from tilegate.dialect.graph.moe import Moe, Route
from tilegate.dialect.graph.ordinary import Constant, Elementwise, Gather
from tilegate.dialect.ir.ops import find, producer, users
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.manager import compiler_pass


@compiler_pass("fuse-routers")
def fuse_routers(module: ir.OpView, target: Target) -> None:
    """Let a top-k rank the logits themselves and weigh its choices, and hand both straight to the experts."""
    for route in find(module, Route):
        if route.method != "deepseek_v3" and not users(route.results[1]):
            _fuse(route)
    for moe in find(module, Moe):
        for name in ("ids", "weights"):
            if isinstance(producer(source := _before_casts(moe.inputs[name])), Route):
                moe.operands[moe.names.index(name)] = source
    erase_unused(module)


def _fuse(route: Route) -> None:
    scores, ids = route.inputs["logits"], route.results[0]
    chosen = next((op.result for op in users(scores) if _gathers_by(op, ids)), None)
    if chosen is None:
        return
    if logits := _softmax_of(scores):
        shares = next((a for a in _later(chosen) if (x := _normalised(a)) and x == chosen), None)
        is_only = len(users(chosen)) == 2
        weights, method = (shares, "renormalize") if shares and is_only else (chosen, "softmax")
    elif shares := next(
        (a for a in _later(chosen) if (x := _softmax_of(a)) and before_widening(x) == chosen), None
    ):
        logits, weights, method = scores, shares, "renormalize"
    else:
        return
    with ir.InsertionPoint(route), route.location:
        fused = Route.apply(
            {"logits": before_widening(logits)}, top_k=route.top_k, method=method, nan_first=True
        )
        weights.replace_all_uses_with(cast(fused.results[1], dtype_of(weights)))
    ids.replace_all_uses_with(fused.results[0])


def _later(array: ir.Value, steps: int = 5) -> list[ir.Value]:
    """What elementwise ops make of it within so many steps."""
    made = [op.result for op in users(array) if isinstance(op, Elementwise)] if steps else []
    return made + [later for each in made for later in _later(each, steps - 1)]


def _number(array: ir.Value) -> float | str | None:
    return op.value if isinstance(op := producer(array), Constant) else None


def _normalised(array: ir.Value) -> ir.Value | None:
    """x, if it is x over the sum of each row of x."""
    match operands_of(array, "divide"), operands_of(array, "multiply"):
        case [x, total], _:
            return x if operands_of(total, "sum") == [x] else None
        case _, [x, reciprocal] if quotient := operands_of(reciprocal, "divide"):
            return x if _number(quotient[0]) == 1 and operands_of(quotient[1], "sum") == [x] else None
    return None


def _softmax_of(array: ir.Value) -> ir.Value | None:
    for exponent in operands_of(_normalised(array), "exp"):
        match operands_of(exponent, "subtract"):
            case [x, row_max] if operands_of(row_max, "max") == [x]:
                return x
    return None


def _before_casts(array: ir.Value) -> ir.Value:
    """Those that keep an expert's number, or only round its weight."""
    op, dtype = producer(array), dtype_of(array)
    is_cast = (
        isinstance(op, Elementwise) and op.kind == "cast" and dtype.bits >= (16 if dtype.is_float else 32)
    )
    is_same = is_plain_reshape(op) and array.type == array.owner.operands[0].type
    is_alike = (is_cast or is_same) and dtype_of(array.owner.operands[0]).is_float == dtype.is_float
    return _before_casts(array.owner.operands[0]) if is_alike else array


def _gathers_by(op: ir.OpView, ids: ir.Value) -> bool:
    """The ids are in range, so it makes no difference that they are clamped."""
    if not (isinstance(op, Gather) and op.axis == 1):
        return False
    indices = op.indices
    for kind, bound in (("minimum", ArrayType.of(op.source).extent(1) - 1), ("maximum", 0)):
        if (operands := operands_of(indices, kind)) and _number(operands[1]) == bound:
            indices = operands[0]
    return _before_casts(indices) == ids
