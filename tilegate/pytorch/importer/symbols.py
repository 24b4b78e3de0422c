"""torch's symbolic sizes as formulas of the caller's names, and what torch assumed of them."""

import re
from collections.abc import Collection, Iterator, Mapping
from functools import reduce
from typing import Any

import sympy
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tilegate.dialect.ir import dtypes, sizes
from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.sizes import Formula, Size
from tilegate.dialect.ir.symbolic import simplify, symbols_in
from tilegate.dialect.ir.types import ArrayType
from tilegate.pytorch.importer.nodes import error_in, value_of
from tilegate.pytorch.library import SYMBOLIC_ARITHMETIC
from tilegate.runtime.spec import NUMPY_DTYPES, dtype_name

_MIN_SYMBOLIC = 2
"""torch says that every symbol is at least this, only so as not to ask whether it is 0 or 1."""


class Symbols:
    def __init__(self, examples: Mapping[str, int]) -> None:
        """Where the model's code asks about a size, the answer is that for its value in `examples`."""
        self.shape_env, self._examples = ShapeEnv(), dict(examples)
        self._extents: dict[str, Any] = {}
        self._named: dict[Any, Any] = {}
        self._formulas: dict[Any, Size] = {}

    @property
    def names(self) -> dict[Any, Any]:
        """Ours for each of torch's."""
        return self._named

    def extent(self, size: Size) -> Any:
        """Ours as torch's."""
        for name in [name for name in symbols_in(size) if name not in self._extents]:
            n = self._examples.setdefault(name, max(self._examples.values(), default=1) + 2)
            theirs = self.shape_env.create_symbol(n, ConstantSource(name), DimDynamic.DYNAMIC)
            self._extents[name] = self.shape_env.create_symintnode(theirs, hint=n)
            self._named[theirs] = sympy.Symbol(name, integer=True, positive=True)
        return sizes.evaluate(size, self._extents, SYMBOLIC_ARITHMETIC)

    def with_our_names(self, message: str) -> str:
        names = {theirs.name: ours.name for theirs, ours in self._named.items()}
        return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), message)

    def require_free(self) -> None:
        for name, extent in self._extents.items():
            if extent.node.expr.is_number:
                raise RuntimeError(f"the model takes only {name} = {extent.node.expr}")

    def size(self, size: Any, node: Node) -> Size:
        if isinstance(size, int):
            return size
        if (expression := size.node.expr) not in self._formulas:
            if not expression.free_symbols <= self._named.keys():
                help = "keep sizes independent of them, as with a mask and torch.where"
                raise error_in(node, "a size here depends on a tensor's values", help=help)
            try:
                self._formulas[expression] = simplify(formula_of(expression.xreplace(self._named)))
            except ValueError as problem:
                raise error_in(node, str(problem)) from None
        return self._formulas[expression]

    def type_of(self, node: Node, tensor: Tensor | None = None) -> ArrayType:
        """`tensor` picks one of several results."""
        tensor = value_of(node) if tensor is None else tensor
        if not isinstance(tensor, Tensor) or dtype_name(tensor.dtype) not in NUMPY_DTYPES:
            got = getattr(tensor, "dtype", "a Python number")
            raise error_in(
                node, f"{node.target} gives {got}, which cannot be stored", help="use tensors of float32"
            )
        return ArrayType(
            tuple(self.size(size, node) for size in tensor.shape), dtypes.BY_NAME[dtype_name(tensor.dtype)]
        )

    def conditions(self, lost: Collection[str] = ()) -> list[dict[str, str]]:
        """The fields of each `plan.Condition`, without the `lost` symbols, which torch has replaced."""
        replaced = {s: self.shape_env.replace(s) for s, ours in self._named.items() if ours.name in lost}
        assumed = (fact.xreplace(replaced) for fact in self._assumptions())
        known = [fact for fact in assumed if fact.free_symbols <= self._named.keys()]
        facts = dict.fromkeys(fact.xreplace(self._named) for fact in known)
        try:
            return [{"formula": str(formula_of(f)), "text": _text(f)} for f in facts if f is not sympy.true]
        except ValueError as problem:
            raise CompileError(
                f"the model depends on its sizes in a way that cannot be checked: {problem}"
            ) from None

    def _assumptions(self) -> Iterator[Any]:
        for symbol in self._named:
            yield sympy.Eq(now := self.shape_env.replace(symbol), symbol)
            if (bounds := self.shape_env.var_to_range.get(now)) is not None:
                yield now >= bounds.lower if bounds.lower > _MIN_SYMBOLIC else sympy.true
                yield now <= bounds.upper if bounds.upper < 2**31 else sympy.true
        yield from (guard.expr for guard in self.shape_env.guards)
        for checks in self.shape_env.deferred_runtime_asserts.values():
            yield from (check.expr for check in checks)


def _text(fact: Any) -> str:
    return f"{fact.lhs} {fact.rel_op} {fact.rhs}" if fact.is_Relational else str(fact)


def formula_of(expression: Any) -> Size:
    """A truth is 1 or 0."""
    if expression.is_Integer or expression in (sympy.true, sympy.false):
        value = int(expression) if expression.is_Integer else int(bool(expression))
        return value if value >= 0 else Formula(f"(0 - {-value})")
    if expression.is_Symbol:
        return Formula(expression.name)
    parts: list[Any] = [Formula(f"({formula_of(part)})") for part in expression.args]
    match type(expression).__name__, parts:
        case "Add", _:
            return Formula(" + ".join(map(str, parts)))
        case "Mul" | "And", _:
            return Formula(" * ".join(map(str, parts)))
        case "Pow", [base, _] if expression.exp.is_Integer and expression.exp > 0:
            return Formula(" * ".join([str(base)] * int(expression.exp)))
        case "FloorDiv" | "CleanDiv", [a, b]:
            return a // b
        case "Mod" | "PythonMod", [a, b]:
            return a - a // b * b
        case "Min", _:
            return reduce(sizes.minimum, parts)
        case "Max" | "Or", _:
            return reduce(sizes.maximum, parts)
        case "Not", [a]:
            return 1 - a
        case _, [a, b] if expression.is_Relational:
            below, above = sizes.at_most(a, b), sizes.at_most(b, a)
            truths = {"<=": below, ">=": above, "==": below * above, ">": 1 - below, "<": 1 - above}
            return truths.get(expression.rel_op, 1 - below * above)
    raise ValueError(f"the size {expression} is not made of + - * // min and max")
