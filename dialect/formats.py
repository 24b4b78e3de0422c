"""The table of quantised formats, and the shapes of the arrays that hold a matrix in one.

A quantised argument `w` of an op is the inputs `w`, `w_scales`, [`w_tensor_scale`], [`w_metadata`],
[`w_zero_points`] and the option `w_format`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

FP8_ELEMENTS = {"e4m3": "f8E4M3FN", "e5m2": "f8E5M2"}
PARTS = ("scales", "tensor_scale", "metadata", "zero_points")
E2M1_LARGEST = 6.0
NIBBLES = {
    "int4": (*range(8), *range(-8, 0)),
    "e2m1": tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)),
}
"""What each code of four bits stands for."""
BLOCK_ROWS = 128
"""Rows of weights that share a scale in "fp8_block". Each row of activations has its own."""
LEAST_GROUP = 16
_FLOATS = ("f32", "bf16", "f16")


@dataclass(frozen=True)
class Format:
    name: str
    element: Literal["fp8", "e2m1", "int4", "int8"]
    block: int = 0
    """Neighbours in a row that share a scale, if it is dense; 0 where a scale covers whole rows."""
    scale: str = "f32"
    """The type of the scales. "i8" holds the exponent of a power of two, and "any" is any float."""
    sparsity: str | None = None
    """The pattern that it can be pruned to. Each keeps two of every four stored bytes."""

    @property
    def per_byte(self) -> int:
        return 1 if self.element in ("fp8", "int8") else 2

    @property
    def is_grouped(self) -> bool:
        """Whether the shape of the scales says how long a block is. `block` is then only the default."""
        return self.scale == "any"

    @property
    def integers(self) -> range | None:
        return {"int4": range(-8, 8), "int8": range(-128, 128)}.get(self.element)

    @property
    def takes_zero_points(self) -> bool:
        return self.is_grouped and self.integers is not None

    def block_size(self, is_sparse: bool) -> int:
        return self.block * (2 if is_sparse else 1)


FORMATS = {
    format.name: format
    for format in (
        Format("fp8", "fp8", sparsity="2:4"),
        Format("fp8_row", "fp8", sparsity="2:4"),
        Format("fp8_block", "fp8", 128),
        Format("mxfp8", "fp8", 32, "i8", "2:4"),
        Format("mxfp4", "e2m1", 32, "i8", "4:8"),
        Format("nvfp4", "e2m1", 16, FP8_ELEMENTS["e4m3"], "4:8"),
        Format("mxint4", "int4", 32, "bf16"),
        Format("int4", "int4", 128, "any"),
        Format("int8", "int8", 128, "any"),
        Format("fp8_group", "fp8", 128, "any"),
    )
}
ACTIVATION_FORMATS = ("fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4")


def format_named(argument: str, name: Any, choices: Sequence[str] = tuple(FORMATS)) -> Format:
    _require(name in choices, f"{argument}: got {name!r}; expected one of {', '.join(choices)}")
    return FORMATS[name]


def check_depth(argument: str, format: Format, depth: int, is_sparse: bool = False) -> None:
    """Only "fp8_block" may end a row with part of a block."""
    unit = format.per_byte if format.scale in ("f32", "any") else format.block_size(is_sparse)
    unit = max(unit, 8 if is_sparse else 1)
    kind = f"{'sparse ' if is_sparse else ''}{format.name!r}"
    _require(depth % unit == 0, f"{argument}: got rows of {depth}; expected a multiple of {unit} for {kind}")


def is_group_size(size: int, depth: int) -> bool:
    return size == depth > 0 or (size >= LEAST_GROUP and size.bit_count() == 1 and depth % size == 0)


def logical_shape(name: str, format: Format, arrays: Mapping[str, Any]) -> tuple[Any, ...]:
    """The shape of the matrices that `arrays` hold under `name`. Each has a shape and a dtype."""

    def expect(key: str, dtypes: Sequence[str], *shapes: tuple[Any, ...]) -> None:
        spelled = " or ".join(dict.fromkeys(f"[{', '.join(map(str, shape))}]" for shape in shapes))
        wanted = f"{' or '.join(dtypes).replace('i8', 'bytes')}{spelled and ' of shape '}{spelled}"
        array = arrays.get(key)
        fits = array is not None and str(array.dtype) in dtypes and (not shapes or array.shape in shapes)
        _require(fits, f"{key}: got {array or 'nothing'}; expected {wanted} for {format.name!r}")

    scales, tensor_scale, metadata, zero_points = (f"{name}_{part}" for part in PARTS)
    is_sparse, shape = metadata in arrays, arrays[name].shape
    expect(name, list(FP8_ELEMENTS.values()) if format.element == "fp8" else ["i8"])
    if (
        format.block
        and not format.is_grouped
        and scales in arrays
        and len(shape) == len(arrays[scales].shape) + 1 > 2
    ):
        shape = (*shape[:-2], shape[-2] * shape[-1])  # gpt-oss gives each block's bytes an axis
    is_matrix = len(shape) in (2, 3) and isinstance(shape[-1], int)
    _require(is_matrix, f"{name}: got {arrays[name]}; expected a matrix or a stack of them")
    *stack, rows, stored = shape
    depth = stored * format.per_byte * (2 if is_sparse else 1)
    check_depth(name, format, depth, is_sparse)

    halves = [(*stack, 2)] if isinstance(rows, int) and rows % 2 == 0 else []
    per_tensor = [(), (1,), (*stack,), (*stack, 1), (*stack, 1, 1), *halves]
    blocks = -(-depth // (format.block_size(is_sparse) or depth or 1))
    if format.name == "fp8":
        expect(scales, _FLOATS, *per_tensor)
    elif format.name == "fp8_row":
        expect(scales, _FLOATS, (*stack, rows), (*stack, rows, 1))
    elif format.name == "fp8_block":
        squares = [(*stack, -(-rows // BLOCK_ROWS), blocks)] if isinstance(rows, int) else []
        expect(scales, [*_FLOATS, "i8"], *squares, (*stack, rows, blocks))
    elif format.is_grouped:
        sizes = [
            size
            for size in (*(1 << n for n in range(depth.bit_length())), depth)
            if is_group_size(size, depth)
        ]
        expect(scales, _FLOATS, *((*stack, rows, depth // size) for size in sizes))
    else:
        expect(scales, [format.scale], (*stack, rows, blocks))
    if tensor_scale in arrays:
        _require(format.name == "nvfp4", f"{tensor_scale}: expected None, since only 'nvfp4' has one")
        expect(tensor_scale, _FLOATS, *per_tensor, (*stack, rows, 1))
    if zero_points in arrays:
        _require(format.takes_zero_points, f"{zero_points}: expected None, since {format.name!r} has none")
        expect(zero_points, ["i8"], arrays[scales].shape)
    if is_sparse:
        _require(format.sparsity, f"{metadata}: expected None, since {format.name!r} is never sparse")
        expect(metadata, ["i8"], (*stack, rows, stored // 4))
    return (*stack, rows, depth)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
