"""Lets paged attention rotate its own queries and keys, so that no kernel is launched for that."""

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph.attention import PagedAttention
from tilegate.dialect.graph.builders import reshape, shape_of
from tilegate.dialect.graph.ordinary import Concatenate, OrdinaryOp
from tilegate.dialect.graph.terms import COLUMNS, HEADS, TOKENS, Term
from tilegate.dialect.ir.ops import find, producer, replace
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.manager import compiler_pass


class Rotation(NamedTuple):
    source: Term
    cos: Term
    sin: Term


class Norm(NamedTuple):
    source: Term
    weights: Term | None = None
    eps: float | None = None


@compiler_pass("fuse-rope")
def fuse_rope(module: ir.OpView, target: Target) -> None:
    """Fold RoPE, and an RMS norm of each head before it, into the paged attention that follows."""
    for op in find(module, PagedAttention):
        if "cos" not in op.names and "v" in op.names:
            _fuse(op)
    erase_unused(module)


def _fuse(op: PagedAttention) -> None:
    rotations = {name: _rotation(Term.of(op.inputs[name])) for name in "qk"}
    terms: list[tuple[str, Term, tuple[int, ...]]] = []
    epsilons = set()
    for name, rotation in rotations.items():
        if rotation is None:
            return
        heads, weights, eps = _norm(rotation.source) or Norm(rotation.source)
        # Any other work on the heads would need the launch after all.
        if isinstance(producer(heads.array), OrdinaryOp) or dtype_of(heads.array) != dtype_of(
            op.inputs[name]
        ):
            return
        terms += [(name, heads, (TOKENS, HEADS, COLUMNS))]
        terms += [("cos", rotation.cos, (TOKENS, COLUMNS)), ("sin", rotation.sin, (TOKENS, COLUMNS))]
        terms += [(f"{name}_norm", weights, (COLUMNS,))] if weights else []
        epsilons.add(eps)
    found = {name: (term.array, [term.shape[axis] for axis in axes]) for name, term, axes in terms}
    are_whole = all(term.is_whole(axes) and found[name][0] == term.array for name, term, axes in terms)
    if are_whole and len(epsilons) == 1:
        with ir.InsertionPoint(op), op.location:
            inputs = op.inputs | {name: reshape(*array) for name, array in found.items()}
            replace(op, PagedAttention.apply(inputs, **op.options, norm_eps=epsilons.pop()).results)


def _rotation(heads: Term) -> Rotation | None:
    """x * cos + concatenate(-second half, first half) * sin, in the first so many columns of x."""
    width = heads.width
    rotated = shape_of(op.operands[0])[-1] if isinstance(op := producer(heads.array), Concatenate) else width
    if not isinstance(rotated, int) or rotated % 2 or not 0 < rotated <= width:
        return None
    half, rest = rotated // 2, (rotated, width - rotated)
    for x, cos, negated, sin in _sums_of_products(heads.columns(0, half)):
        second = x.columns(half, half), cos.columns(half, half), x, sin.columns(half, half)
        is_turned = negated.operands("negative") == [second[0]]
        is_turned &= second in _sums_of_products(heads.columns(half, half))
        if is_turned and (rotated == width or heads.columns(*rest) == x.columns(*rest)):
            return Rotation(x.columns(0, width), cos.columns(0, rotated), sin.columns(0, rotated))
    return None


def _sums_of_products(term: Term) -> Iterator[tuple[Term, ...]]:
    """Every reading of it as a * b + c * d."""
    for first, second in permutations(term.operands("add"), 2):
        for left in permutations(first.operands("multiply"), 2):
            yield from (left + right for right in permutations(second.operands("multiply"), 2))


def _norm(heads: Term) -> Norm | None:
    """x * weights * rsqrt(sum(x * x) / width + eps), in any order."""
    factors = heads.factors()
    for x, weights, factor in permutations(factors) if len(factors) == 3 else ():
        terms = [term for inner in factor.operands("rsqrt") for term in inner.operands("add")]
        for mean, eps in permutations(terms, 2):
            if eps.number is not None and _is_mean_square(mean, x) and producer(weights.array) is None:
                return Norm(x, weights, eps.number)
    return None


def _is_mean_square(mean: Term, x: Term) -> bool:
    match mean.operands("divide"):
        case [total, count] if count.number == x.width and (squares := total.summed()):
            return squares.operands("multiply") == [x, x]
    return False
