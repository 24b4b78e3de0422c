"""What all our dialects share: op classes over unregistered MLIR ops, walking and verifying."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar, cast

from iree.compiler import ir
from iree.compiler.dialects._ods_common import _cext

from tilegate.dialect.ir.errors import CompileError
from tilegate.dialect.ir.locations import current_location, source_line
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.types import ArrayType, forget_contexts, remembered

T = TypeVar("T")
TARGET_ATTRIBUTE = "tg.target"
TUNED_ATTRIBUTE = "tg.tuned"
MAIN = "main"
OP_CLASSES: dict[str, type[Op]] = {}
_NAMESPACES = ("tg.", "kernel.", "tile.")

# For each op it hands out, MLIR imports its dialect's module, and it remembers only successes.
_cext.globals.append_dialect_search_prefix("tilegate.dialect")
sys.modules.update({f"tilegate.dialect.{name}": sys.modules[__name__] for name in ("tg", "kernel")})


def new_context() -> ir.Context:
    forget_contexts()
    context = ir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)  # Python passes hold the interpreter's lock anyway
    return context


def to_attribute(value: Any) -> ir.Attribute:
    match value:
        case ir.Attribute():
            return value
        case bool():
            return ir.BoolAttr.get(value)
        case int():
            return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        case float():
            return ir.FloatAttr.get(ir.F64Type.get(), value)
        case list() | tuple():
            return ir.ArrayAttr.get([to_attribute(item) for item in value])
        case Mapping():
            return ir.DictAttr.get({k: to_attribute(v) for k, v in value.items() if v is not None})
    return ir.StringAttr.get(str(value))


def from_attribute(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.ArrayAttr):
        return [from_attribute(item) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: from_attribute(entry.attr) for entry in attribute}
    return attribute.value


def create(
    name: str,
    operands: Sequence[ir.Value] = (),
    results: Sequence[ir.Type] = (),
    /,
    regions: int = 0,
    **attributes: Any,
) -> ir.OpView:
    """Any op, at the insertion point. Attributes are plain Python values; None leaves one out."""
    converted = {key: to_attribute(value) for key, value in attributes.items() if value is not None}
    return ir.Operation.create(
        name, list(results), list(operands), converted, regions=regions, loc=current_location()
    ).opview


class Operand:
    """Names the operand at `index`; reads as None where an optional one is absent."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __get__(self, op: Any, owner: type) -> ir.Value:
        if op is None:
            return self
        return op.operands[self.index] if self.index < len(op.operands) else None


class Attribute(Generic[T]):
    """An attribute as a plain Python value. It is required unless it has a default."""

    def __init__(self, default: Any = ..., *, key: str | None = None) -> None:
        self.default, self.key = default, key

    def __set_name__(self, owner: type, name: str) -> None:
        self.key = self.key or name

    def __get__(self, op: Any, owner: type) -> T:
        if op is None:
            return self  # type: ignore[return-value]
        if self.key in op.attributes:
            return from_attribute(op.attributes[self.key])
        if self.default is ...:
            raise ValueError(f"needs the attribute {self.key!r}")
        return self.default

    def __set__(self, op: Any, value: T) -> None:
        op.attributes[self.key] = to_attribute(value)


class Op(ir.OpView):
    """`class Foo(Op, name="tile.foo")` makes MLIR hand out ops of that name as Foo objects."""

    OPERATION_NAME: ClassVar[str]
    is_pure: ClassVar[bool] = False
    """Whether the op can be dropped when its results are unused."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.OPERATION_NAME = name
            _cext.register_operation(Op)(cls)
            OP_CLASSES[name] = cls

    @classmethod
    def build(
        cls, operands: Sequence[ir.Value] = (), results: Sequence[ir.Type] = (), /, **attributes: Any
    ) -> Self:
        op = create(cls.OPERATION_NAME, operands, results, **attributes)
        op.validate()
        return op

    def __hash__(self) -> int:
        """MLIR's own hash follows the op's contents, which passes change while it is a key."""
        return hash(self.results[0] if len(self.results) else str(self.location))

    def check(self) -> None:
        """The verifier: raises ValueError, usually through `require`."""

    def validate(self) -> None:
        try:
            for field in _attribute_fields(cast(type, type(self))):
                getattr(self, field)
            self.check()
        except (ValueError, IndexError, KeyError, AttributeError, TypeError) as problem:
            raise error_at(self, f"{self.OPERATION_NAME}: {problem}") from None


@cache
def _attribute_fields(kind: type) -> list[str]:
    return [field for field in dir(kind) if isinstance(getattr(kind, field), Attribute)]


class Promise(NamedTuple):
    """What an op expects of an input's contents; `runtime.plan.Promise` lists the kinds."""

    kind: str
    array: ir.Value | None
    size: Size
    beside: tuple[ir.Value, ...] = ()
    numbers: tuple[int, ...] = ()


class ArrayOp(Op):
    """An op on whole arrays. Operands go by name, so any of them may be optional.

    A result that has the name of an input is that input, updated in place.
    """

    names = Attribute[list[str]]()
    is_primitive: ClassVar[bool] = False
    """Whether this operator is one launch as it stands, and so needs schedules but no decomposition."""

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return not self.output_types.keys() & self.names

    @property
    def updated(self) -> dict[ir.Value, ir.Value]:
        """For each result that is an operand's memory, that operand."""
        results = zip(self.output_types, self.results, strict=True)
        return {result: self.inputs[name] for name, result in results if name in self.names}

    def promises(self) -> list[Promise]:
        return []

    @classmethod
    def infer(cls, inputs: Mapping[str, ArrayType], options: Mapping[str, Any]) -> dict[str, ArrayType]:
        """The results by name. Raises ValueError for inputs or options that make no sense."""
        raise NotImplementedError

    @classmethod
    def apply(cls, inputs: Mapping[str, ir.Value | None], **options: Any) -> Self:
        given = {name: value for name, value in inputs.items() if value is not None}
        options = {name: value for name, value in options.items() if value is not None}
        operands = list(given.values())
        known = _applied(cls, ir.Context.current, repr((list(given), options)), *(v.type for v in operands))
        if known:
            types, attributes = known
            return ir.Operation.create(
                cls.OPERATION_NAME, types, operands, attributes, loc=current_location()
            ).opview
        results = cls.infer({name: ArrayType.of(value) for name, value in given.items()}, options)
        op = cls.build(
            operands, types := [result.mlir for result in results.values()], names=list(given), **options
        )
        known += types, dict(op.attributes.items())
        return op

    @property
    def inputs(self) -> dict[str, ir.Value]:
        return dict(zip(self.names, self.operands, strict=True))

    @property
    def input_types(self) -> dict[str, ArrayType]:
        return {name: ArrayType.of(value) for name, value in self.inputs.items()}

    @property
    def options(self) -> dict[str, Any]:
        return {key: from_attribute(self.attributes[key]) for key in self.attributes if key != "names"}

    @property
    def output_types(self) -> dict[str, ArrayType]:
        if not (types := _inferred(likeness(self))):
            types |= self.infer(self.input_types, self.options)
        return dict(types)

    def check(self) -> None:
        types = list(self.output_types.values()), list(map(ArrayType.of, self.results))
        if types[0] != types[1]:
            expected, declared = (", ".join(map(str, each)) for each in types)
            require(declared == expected, f"returns {expected}, but is declared to return {declared}")


@remembered
def _inferred(_: Hashable) -> dict[str, ArrayType]:
    """The results of ops of one `likeness`; empty until the first has been asked."""
    return {}


@remembered
def _applied(*_: object) -> list[Any]:
    """The result types and attributes of the first op that was made so; empty until then."""
    return []


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def error_at(op: ir.OpView, message: str, note: str | None = None, help: str | None = None) -> CompileError:
    return CompileError(message, at=source_line(op.location), note=note, help=help)


def name_of(op: ir.OpView) -> str:
    """The op's own name; `op.name` is the symbol's for a function."""
    return str(op.operation.name)


def walk(root: ir.OpView, only: type | None = None) -> list[ir.OpView]:
    """Every op inside `root`, or `only` those of one class, in program order, parents first."""
    found: list[ir.OpView] = []

    def note(op: ir.Operation) -> ir.WalkResult:
        found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.operation.walk(note, ir.WalkOrder.PRE_ORDER, op_class=only)
    return found[1:] if only is None or isinstance(root, only) else found


def find(root: ir.OpView, kind: type[T]) -> list[T]:
    # MLIR sifts far faster than Python, but only by one op's name.
    only = kind if "OPERATION_NAME" in getattr(kind, "__dict__", ()) and not kind.__subclasses__() else None
    return [op for op in walk(root, only) if isinstance(op, kind)]


def likeness(op: ir.OpView, but: str = "") -> Hashable:
    """Equal for ops that differ only in their operands' values, their locations and the attribute `but`."""
    attributes = op.attributes.items()
    if but:
        attributes = [item for item in attributes if item[0] != but]
    types = [operand.type for operand in op.operands], op.results.types
    return op.operation.name, *map(tuple, types), *attributes, *map(_steps_in, op.regions)


def _steps_in(region: ir.Region) -> Hashable:
    ops, arguments = [op for block in region for op in block], [a for b in region for a in b.arguments]
    values = [*arguments, *(result for op in ops for result in op.results)]
    number = {value: place for place, value in enumerate(values)}
    return *(a.type for a in arguments), *((likeness(op), *map(number.get, op.operands)) for op in ops)


def alike(ops: Iterable[T]) -> list[list[T]]:
    """Grouped by `likeness`. A model's layers repeat their ops, and a pass need decide only for the first."""
    groups: dict[Hashable, list[T]] = {}
    for op in ops:
        groups.setdefault(likeness(op), []).append(op)
    return list(groups.values())


def body_of(op: ir.OpView) -> ir.Block:
    return op.regions[0].blocks[0]


def parent_of(op: ir.OpView) -> ir.OpView:
    return op.operation.parent.opview


def producer(value: ir.Value) -> ir.OpView | None:
    """The op that defines `value`; None for a block's argument."""
    return None if isinstance(owner := value.owner, ir.Block) else owner.opview


def users(value: ir.Value) -> list[ir.OpView]:
    return [use.owner.opview for use in value.uses]


def is_before(first: ir.OpView, second: ir.OpView) -> bool:
    return bool(first.operation.is_before_in_block(second))


def replace(op: ir.OpView, values: Sequence[ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def symbol_name(op: ir.OpView) -> str:
    return str(op.attributes["sym_name"].value)


def symbol(module: ir.OpView, name: str) -> ir.OpView:
    try:
        return ir.SymbolTable(module)[name]
    except KeyError:
        raise error_at(module, f"the module has no function @{name}") from None


def _unlike_ops(function: ir.OpView) -> list[ir.OpView]:
    firsts = (like[0] for block in function.regions[0] for like in alike(block))
    return [op for first in firsts for op in (first, *(walk(first) if first.regions else ()))]


def verify(module: ir.OpView) -> None:
    """Runs our verifiers. MLIR's own run when text is parsed and after every pass."""
    for function in body_of(module).operations:
        if name_of(function) != "func.func":
            continue  # lowered kernels hold upstream ops only
        for op in _unlike_ops(function) if symbol_name(function) == MAIN else walk(function):
            if isinstance(op, Op):
                op.validate()
            elif name_of(op).startswith(_NAMESPACES):
                raise error_at(op, f"{name_of(op)} is not an op of tilegate")
