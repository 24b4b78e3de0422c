"""Quantised matrices as arguments of operators, and the operators that make and undo them."""

from dataclasses import replace
from math import gcd
from typing import cast

from tilegate.dialect.formats import (
    BLOCK_ROWS,
    FP8_ELEMENTS,
    LEAST_GROUP,
    Format,
    check_depth,
    format_named,
    is_group_size,
    logical_shape,
)
from tilegate.dialect.graph.arguments import FLOATS, Axes, Inputs, Options, Results, choice, flag
from tilegate.dialect.ir.dtypes import BY_NAME, DType, f32, i8
from tilegate.dialect.ir.ops import ArrayOp, require
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.ir.types import ArrayType


def as_decoded(inputs: Inputs, options: Options, dtype: DType, *names: str) -> dict[str, ArrayType]:
    """The inputs, with those of `names` that are quantised as the matrices of `dtype` that they stand for."""
    formats = {name: f"{name}_format" for name in names if f"{name}_format" in options}
    return dict(inputs) | {
        name: ArrayType(logical_shape(name, format_named(key, options[key]), inputs), dtype)
        for name, key in formats.items()
    }


def encoded(
    name: str, shape: tuple[Size, ...], format: Format, element: str = "e4m3", is_sparse: bool = False
) -> Results:
    """The arrays that hold matrices of `shape`, with block scales for each row."""
    *rows, depth = shape
    stored = depth // (format.per_byte * (2 if is_sparse else 1))
    arrays = {
        name: ArrayType((*rows, stored), BY_NAME[FP8_ELEMENTS[element]] if format.element == "fp8" else i8)
    }
    if format.block:
        blocks = ceil_div(depth, format.block_size(is_sparse))
        arrays[f"{name}_scales"] = ArrayType((*rows, blocks), BY_NAME[format.scale])
    if is_sparse:
        arrays[f"{name}_metadata"] = ArrayType((*rows, stored // 4), i8)
    return arrays


def in_groups(name: str, x: ArrayType, format: Format, options: Options) -> Results:
    """The arrays that hold x in groups. Integers have scales of x's type, by which they decode fastest."""
    grid = (*x.shape[:-1], x.extent(-1) // options["group_size"])
    arrays = encoded(name, x.shape, replace(format, block=0), options["element"])
    arrays[f"{name}_scales"] = ArrayType(grid, x.dtype if format.integers else f32)
    return arrays | ({f"{name}_zero_points": ArrayType(grid, i8)} if options.get("zero_points") else {})


def group_size(format: Format, depth: int, given: object) -> int:
    """-1 means whole rows, and so does None if no other size divides them."""
    usual = gcd(depth, format.block)
    size = (
        depth if given == -1 or (given is None and usual < LEAST_GROUP) else usual if given is None else given
    )
    expected = f"-1 for whole rows, or a power of two from {LEAST_GROUP} that divides {depth}"
    require(
        isinstance(size, int) and is_group_size(size, depth),
        f"group_size: got {given!r}; expected {expected}",
    )
    return cast(int, size)


class Quantize(ArrayOp, name="tg.quantize"):
    """w -> q, q_scales, [q_tensor_scale], [q_metadata], [q_zero_points].

    Options: format, element, sparse, [scale_rule, group_size, zero_points].
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        format = format_named("format", options.get("format"))
        has_choice = format.element == "fp8" and format.scale != "i8"
        element = choice(options, "element", list(FP8_ELEMENTS) if has_choice else ["e4m3"])
        choice(
            {"scale_rule": "ceil", **options}, "scale_rule", ["ceil", "floor"][: 1 + (format.scale == "i8")]
        )
        flag(options, "sparse")
        is_sparse = options["sparse"]
        require(format.sparsity or not is_sparse, f"sparse: got True; expected False for {format.name!r}")
        axes = Axes(inputs, dynamic=[])
        axes.match("w", "W K" if len(inputs["w"].shape) == 2 else "E W K", FLOATS)
        check_depth("w", format, axes["K"], is_sparse)
        flag({"zero_points": False, **options}, "zero_points")
        has_none = f"zero_points: got True; expected False for {format.name!r}"
        require(format.takes_zero_points or not options.get("zero_points"), has_none)
        if format.is_grouped:
            size = group_size(format, axes["K"], options.get("group_size"))
            return in_groups("q", inputs["w"], format, {**options, "group_size": size})
        require(
            "group_size" not in options, f"group_size: expected None, since that of {format.name!r} is fixed"
        )

        stack = inputs["w"].shape[:-2]
        arrays = encoded("q", inputs["w"].shape, format, element, is_sparse)
        squares = (ceil_div(axes["W"], BLOCK_ROWS), ceil_div(axes["K"], format.block or 1))
        if format.scale == "f32":
            grid = {"fp8": (), "fp8_row": (axes["W"],), "fp8_block": squares}[format.name]
            arrays["q_scales"] = ArrayType((*stack, *grid) or (1,), f32)
        elif format.name == "nvfp4":
            arrays["q_tensor_scale"] = ArrayType(stack or (1,), f32)
        return {
            key: arrays[key] for key in ("q", "q_scales", "q_tensor_scale", "q_metadata") if key in arrays
        }


class Dequantize(ArrayOp, name="tg.dequantize"):
    """A quantised w -> y, in f32."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        format_named("w_format", options.get("w_format"))
        return {"y": as_decoded(inputs, options, f32, "w")["w"]}
