"""Ordinary ops: all that a model does between its operators. `fuse-ordinary-ops` makes kernels of them.

Special values follow torch. A 16-bit float is computed in f32, and may be rounded later than its type says.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from tilegate.dialect.graph.arguments import (
    FLOATS,
    INDICES,
    Inputs,
    Options,
    Results,
    choice,
    either,
    integer,
)
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import BY_NAME, DType, e4m3, e5m2, i1, i8, i16, i32, i64
from tilegate.dialect.ir.ops import ArrayOp, Attribute, Operand, Promise, require
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import are_equal
from tilegate.dialect.ir.types import ArrayType

INTEGERS = (i8, i16, i32, i64)
NUMBERS = (*FLOATS, *INTEGERS)
COMPUTED = (*NUMBERS, i1)


class Function(NamedTuple):
    operands: int
    dtypes: Sequence[DType]
    is_test: bool = False


_TRANSCENDENTAL = "exp exp2 expm1 log log2 log1p sin cos tanh sigmoid erf erfc"
_OF_FLOATS = f"{_TRANSCENDENTAL} sqrt rsqrt floor ceil trunc round"
DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
FUNCTIONS = {
    **dict.fromkeys(_OF_FLOATS.split(), Function(1, FLOATS)),
    **dict.fromkeys(["negative", "absolute"], Function(1, NUMBERS)),
    **dict.fromkeys(["add", "subtract", "multiply", "maximum", "minimum"], Function(2, NUMBERS)),
    **dict.fromkeys(["divide", "arctan2", "copysign"], Function(2, FLOATS)),
    **dict.fromkeys(["power", *DIVISIONS], Function(2, NUMBERS)),
    **dict.fromkeys(["left_shift", "right_shift"], Function(2, INTEGERS)),
    **dict.fromkeys(["and", "or", "xor"], Function(2, (*INTEGERS, i1))),
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal"], Function(2, COMPUTED, is_test=True)),
    "to_e4m3": Function(1, FLOATS),  # it saturates, where torch's cast would give NaN
    "where": Function(3, COMPUTED),
    "cast": Function(1, (*COMPUTED, e4m3, e5m2)),
}
COSTLY = {*_TRANSCENDENTAL.split(), "arctan2", "power"}


class OrdinaryOp(ArrayOp):
    @property
    def type(self) -> ArrayType:
        return ArrayType.of(self.result)


class Elementwise(OrdinaryOp, name="tg.elementwise"):
    """a, [b, c] -> y, by one of `FUNCTIONS`. Shapes broadcast as in NumPy.

    The operands have one type, but for the condition of "where". "cast" takes the option `dtype`.
    An integer divided by zero is itself, and leaves no remainder.
    """

    kind = Attribute[str]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        kind = choice(options, "kind", list(FUNCTIONS))
        function, arrays = FUNCTIONS[kind], list(inputs.items())
        require(len(arrays) == function.operands, f"{kind} takes {function.operands} arrays")
        if kind == "where":
            require(inputs["a"].dtype == i1, f"a: got {inputs['a']}; expected a condition")
        (first, like), *others = arrays[kind == "where" :]
        require(like.dtype in function.dtypes, f"{first}: got {like}; {kind} takes {either(function.dtypes)}")
        for name, array in others:
            require(
                array.dtype == like.dtype, f"{name}: got {array}; expected {like.dtype}, the type of {first}"
            )
        is_cast = kind == "cast" and options.get("dtype") != like.dtype.name
        dtype = _dtype(options) if is_cast else i1 if function.is_test else like.dtype
        return {"y": ArrayType(broadcast_shape(list(inputs.values())), e4m3 if kind == "to_e4m3" else dtype)}


class Constant(OrdinaryOp, name="tg.constant"):
    """One number, with no axes. An integer may be the formula of a dynamic size."""

    value = Attribute[float | str]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"y": ArrayType((), _dtype(options))}


class Iota(OrdinaryOp, name="tg.iota"):
    """0, 1, ... below the option `size`."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"y": ArrayType((as_size(options["size"]),), i32)}


class View(OrdinaryOp, name="tg.view"):
    """An index map: element `i` is the source's number `offset + sum(i * strides)` in row-major order.

    Slices, transposes, flips and broadcasts are views. Whoever reads one follows its map.
    """

    source = Operand(0)

    @property
    def strides(self) -> list[Size]:
        return list(map(as_size, self.options["strides"]))

    @property
    def offset(self) -> Size:
        return as_size(self.options.get("offset", 0))

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        require(len(options["strides"]) == len(options["shape"]), "needs one stride for each axis")
        return {"y": ArrayType(tuple(map(as_size, options["shape"])), inputs["source"].dtype)}


class Concatenate(OrdinaryOp, name="tg.concatenate"):
    axis = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        first, *others = inputs.values()
        axis = integer(options, "axis", 0, len(first.shape) - 1)
        for other in others:
            is_alike = other.dtype == first.dtype and _agree_off_axis(first, other, axis)
            require(
                is_alike, f"arrays: got {first} and {other}; expected them to differ only along axis {axis}"
            )
        length = sum((other.shape[axis] for other in others), first.shape[axis])
        return {"y": _with_extent(first, axis, length)}


class Gather(OrdinaryOp, name="tg.gather"):
    """source, indices -> y, in which the indices choose the place along `axis`, as in `torch.gather`.

    Their shapes agree off that axis. An index out of range is moved to the nearest valid one.
    """

    source = Operand(0)
    indices = Operand(1)
    axis = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        source, indices = inputs["source"], inputs["indices"]
        axis = integer(options, "axis", 0, len(source.shape) - 1)
        is_valid = indices.dtype in INDICES and _agree_off_axis(source, indices, axis)
        require(is_valid, f"indices: got {indices}; expected i32 or i64, shaped as {source} off axis {axis}")
        return {"y": ArrayType(indices.shape, source.dtype)}


class Update(OrdinaryOp):
    """Its result is `target` with other elements. `place-updates` gives it the same memory."""

    target = Operand(0)
    source = Operand(1)


class Scatter(Update, name="tg.scatter"):
    """target, source, indices -> y, where indices choose the place along `axis`, as in `torch.scatter`.

    Shapes agree off that axis. An index that is negative or out of range writes nothing. Entries take
    effect in order, and `combine` joins each with what it finds, unless `is_unique` promises that the order
    does not matter. With `in_place` the target is overwritten, even if it is an argument of @main.
    """

    COMBINATIONS = (None, "sum", "prod", "max", "min")
    indices = Operand(2)
    axis = Attribute[int]()
    combine = Attribute[str | None](None)
    is_unique = Attribute[bool](False)
    in_place = Attribute[bool](False)
    puts_back = Attribute[bool](False)
    """A promise that the source is another scatter's result, whose target is this one's at the indices."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        target, source, indices = inputs["target"], inputs["source"], inputs["indices"]
        axis = integer(options, "axis", 0, len(target.shape) - 1)
        if choice(options, "combine", cls.COMBINATIONS):
            require(target.dtype in NUMBERS, f"target: got {target}; expected {either(NUMBERS)}")
        is_valid = source.dtype == target.dtype and _agree_off_axis(target, source, axis)
        require(is_valid, f"source: got {source}; expected it to differ from {target} only along axis {axis}")
        is_valid = indices.dtype in INDICES and _agree_off_axis(source, indices, None)
        require(is_valid, f"indices: got {indices}; expected i32 or i64, shaped as {source}")
        return {"target" if options.get("in_place") else "y": target}


class Assign(Update, name="tg.assign"):
    """target, source -> target, overwritten with the source. It is how a program changes an argument."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        target, source = inputs["target"], inputs["source"]
        is_alike = source.dtype == target.dtype and _agree_off_axis(target, source, None)
        require(is_alike, f"source: got {source}; expected {target}")
        return {"target": target}

    def promises(self) -> list[Promise]:
        return [Promise("unshared", self.target, 0)]


class Reduce(OrdinaryOp, name="tg.reduce"):
    """Along `axis`, which keeps size 1. A NaN is the largest and the least; the first of equals counts."""

    KINDS = ("sum", "prod", "max", "min", "argmax", "argmin")
    source = Operand(0)
    kind = Attribute[str]()
    axis = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        kind, source = choice(options, "kind", cls.KINDS), _of_numbers(inputs)
        reduced = _with_extent(source, integer(options, "axis", 0, len(source.shape) - 1), 1)
        return {"y": ArrayType(reduced.shape, i32) if kind.startswith("arg") else reduced}


class Scan(OrdinaryOp, name="tg.scan"):
    """Inclusive running sums along the last axis."""

    source = Operand(0)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        require(inputs["source"].shape, "needs an axis")
        return {"y": _of_numbers(inputs)}


def identity_of(kind: str, dtype: DType) -> float:
    """The element that changes no reduction of this kind."""
    largest = inf if dtype.is_float else (1 << dtype.bits - 1) - 1
    return {"sum": 0, "prod": 1, "max": -largest - 1, "min": largest}[kind]


def as_size(size: Size | str) -> Size:
    return size if isinstance(size, int) else sizes.parse(str(size))


def broadcast_shape(arrays: Sequence[ArrayType]) -> tuple[Size, ...]:
    """A dynamic size never broadcasts, even where a call makes it 1."""
    shape: list[Size] = []
    for place in range(max(len(array.shape) for array in arrays), 0, -1):
        extents = [array.shape[-place] for array in arrays if len(array.shape) >= place]
        widest, *others = [extent for extent in extents if extent != 1] or [1]
        got = " and ".join(map(str, arrays))
        require(
            all(are_equal(widest, other) for other in others),
            f"arrays: got {got}; expected shapes that broadcast",
        )
        shape.append(widest)
    return tuple(shape)


def _dtype(options: Options) -> DType:
    return BY_NAME[choice(options, "dtype", [dtype.name for dtype in COMPUTED])]


def _of_numbers(inputs: Inputs) -> ArrayType:
    source = inputs["source"]
    require(source.dtype in NUMBERS, f"source: got {source}; expected {either(NUMBERS)}")
    return source


def _agree_off_axis(a: ArrayType, b: ArrayType, axis: int | None) -> bool:
    pairs = enumerate(zip(a.shape, b.shape, strict=False))
    return len(a.shape) == len(b.shape) and all(place == axis or are_equal(*pair) for place, pair in pairs)


def _with_extent(array: ArrayType, axis: int, extent: Size) -> ArrayType:
    return ArrayType((*array.shape[:axis], extent, *array.shape[axis + 1 :]), array.dtype)
