"""Lets paged attention rotate its own queries and keys, so that no kernel is launched for that."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise, permutations, product
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph.attention import PagedAttention
from tilegate.dialect.graph.builders import concatenate, reshape, shape_of
from tilegate.dialect.graph.ordinary import Concatenate, OrdinaryOp
from tilegate.dialect.graph.terms import COLUMNS, HEADS, TOKENS, Term
from tilegate.dialect.ir.ops import find, producer, replace
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.manager import compiler_pass

Halves = tuple[Term, Term]


class Rotation(NamedTuple):
    source: Term
    cos: Halves
    sin: Halves


class Norm(NamedTuple):
    source: Term
    weights: Term | None = None
    eps: float | None = None


@compiler_pass("fuse-rope")
def fuse_rope(module: ir.OpView, target: Target) -> None:
    """Fold RoPE, and an RMS norm of each head before it, into the paged attention that follows."""
    shared_table = cache(_table)
    for op in find(module, PagedAttention):
        if "cos" not in op.names and "v" in op.names:
            _fuse(op, shared_table)
    erase_unused(module)


def _fuse(op: PagedAttention, table: Callable[[Halves], ir.Value]) -> None:
    q, k = (_rotation(Term.of(op.inputs[name])) for name in "qk")
    if not (q and k and (q.cos, q.sin) == (k.cos, k.sin)):
        return
    norms = {name: _norm(heads) or Norm(heads) for name, heads in (("q", q.source), ("k", k.source))}
    if norms["q"].eps != norms["k"].eps or not all(
        _is_stored(n.source, op.inputs["q"]) for n in norms.values()
    ):
        return
    with ir.InsertionPoint(op), op.location:
        inputs = op.inputs | {"cos": table(q.cos), "sin": table(q.sin)}
        for name, (heads, weights, _) in norms.items():
            inputs[name] = reshape(heads.array, heads.shape)
            inputs |= {f"{name}_norm": reshape(weights.array, [weights.width])} if weights else {}
        replace(op, PagedAttention.apply(inputs, **op.options, norm_eps=norms["q"].eps).results)


def _is_stored(heads: Term, like: ir.Value) -> bool:
    """Any other work on the heads would need the launch after all."""
    is_plain = not isinstance(producer(heads.array), OrdinaryOp) and dtype_of(heads.array) == dtype_of(like)
    return is_plain and heads.is_whole((TOKENS, HEADS, COLUMNS))


def _table(halves: Halves) -> ir.Value:
    """The cosines or sines as [T, r]."""
    first, second = halves
    if second == first.columns(first.width, first.width):
        return first.columns(0, 2 * first.width).of_one_head()
    return concatenate([first.of_one_head(), second.of_one_head()], 1)


def _rotation(heads: Term) -> Rotation | None:
    """Halves a and b of the first so many columns become a * cos - b * sin and b * cos + a * sin."""
    width, rotated = heads.width, heads.width
    if isinstance(op := producer(heads.array), Concatenate) and isinstance(
        first := shape_of(op.operands[0])[-1], int
    ):
        rotated = 2 * first if heads.columns(0, first).operands("subtract") else first
    if rotated % 2 or not 0 < rotated <= width:
        return None
    half, rest = rotated // 2, (rotated, width - rotated)
    for (a, cos, b, sin), (other_b, next_cos, other_a, next_sin) in product(
        _differences_of_products(heads.columns(0, half)), _products(heads.columns(half, half), "add")
    ):
        tables = (cos, next_cos), (sin, next_sin)
        is_turned = (other_a, other_b) == (a, b) and b == a.columns(half, half)
        is_turned &= not any(term.strides[HEADS] for halves in tables for term in halves)
        if is_turned and (rotated == width or heads.columns(*rest) == a.columns(*rest)):
            return Rotation(a.columns(0, width), *((x.first_head, y.first_head) for x, y in tables))
    return None


def _differences_of_products(term: Term) -> Iterator[tuple[Term, ...]]:
    yield from _products(term, "subtract")
    for a, b, negated, d in _products(term, "add"):
        yield from ((a, b, c, d) for c in negated.operands("negative"))


def _products(term: Term, kind: str) -> Iterator[tuple[Term, ...]]:
    """Every reading of it as a * b + c * d, or as a * b - c * d."""
    operands = term.operands(kind)
    for first, second in permutations(operands, 2) if kind == "add" else pairwise(operands):
        for left, right in product(*(permutations(x.operands("multiply"), 2) for x in (first, second))):
            yield left + right


def _norm(heads: Term) -> Norm | None:
    """x * weights * rsqrt(sum(x * x) / width + eps), in any order."""
    factors = heads.factors()
    for x, weights, factor in permutations(factors) if len(factors) == 3 else ():
        terms = [term for inner in factor.operands("rsqrt") for term in inner.operands("add")]
        for mean, eps in permutations(terms, 2):
            is_argument = producer(weights.array) is None and weights.is_whole((COLUMNS,))
            if is_argument and eps.number is not None and _is_mean_square(mean, x):
                return Norm(x, weights, eps.number)
    return None


def _is_mean_square(mean: Term, x: Term) -> bool:
    match mean.operands("divide"):
        case [total, count] if count.number == x.width and (squares := total.summed()):
            return squares.operands("multiply") == [x, x]
    return False
