"""Quantised matrices."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilegate.dialect.formats import format_named, logical_shape
from tilegate.frontend.dispatch import Array, as_flag, as_integer, as_name, call
from tilegate.frontend.hooks import Transposed
from tilegate.runtime.arrays import spec_of
from tilegate.runtime.errors import InputError
from tilegate.runtime.quantized import QuantizedArrays, spread
from tilegate.runtime.spec import describe, dtype_name


@dataclass(frozen=True, eq=False, repr=False)
class Quantized(QuantizedArrays):
    """Matrices [E, W, K] or [W, K] in a quantised format, accepted wherever a weight is.

    `Quantized(format, values, scales)` wraps a checkpoint's tensors as they are stored, without a
    copy. "nvfp4" may have a `tensor_scale`, and `metadata` makes the matrices sparse. "int4" and "int8"
    may have `zero_points`. For `tilegate.compile`, each may be a `Spec`.
    """

    def __post_init__(self) -> None:
        object.__setattr__(self, "format", as_name(self.format))
        _ = self.shape

    @property
    def shape(self) -> tuple[Any, ...]:
        """Of the matrices that it stands for."""
        types = {name: _Type.of(name, array) for name, array in spread({"values": self}).items()}
        try:
            return logical_shape("values", format_named("format", self.format), types)
        except ValueError as problem:
            raise InputError(str(problem).removeprefix("values_")) from None

    @property
    def T(self) -> Transposed:
        """For `x @ w.T` in a compiled function."""
        return Transposed(self)

    def dequantize(self) -> Array:
        """The numbers that it stands for, in f32."""
        return call("Dequantize", {"w": self}, {}, {})

    def __repr__(self) -> str:
        kind = self.format if self.metadata is None else f"sparse {self.format}"
        return f"<tilegate.Quantized {describe(self.shape, kind)}>"


def quantize(
    w: Array,
    format: str,
    *,
    element: str = "e4m3",
    sparse: bool = False,
    scale_rule: str = "ceil",
    group_size: int | None = None,
    zero_points: bool = False,
) -> Quantized:
    """w [E, W, K] or [W, K], rounded to `format` on its own device.

    The formats are "fp8" (a scale for each matrix), "fp8_row", "fp8_block" (128 x 128), "fp8_group",
    "mxfp8", "mxfp4", "nvfp4", "mxint4", "int4" and "int8". The first four may have the `element`
    "e5m2". `sparse` keeps the larger half of every four FP8 elements, or of every four pairs of FP4
    elements. The scales of "mxfp8" and "mxfp4" are the least at which nothing saturates, or, if
    `scale_rule` is "floor", those of the OCP standard. "int4", "int8" and "fp8_group" have a scale for
    each `group_size` columns of a row (-1 for all), and the integers may have `zero_points`.
    """
    options = {"format": as_name(format), "element": as_name(element), "sparse": as_flag(sparse)}
    options |= {"group_size": as_integer(group_size), "zero_points": as_flag(zero_points) or None}
    values, scales, *others = call("Quantize", {"w": w}, {}, {}, **options, scale_rule=as_name(scale_rule))
    last = {"metadata" if sparse else "zero_points": others.pop()} if sparse or zero_points else {}
    return Quantized(format, values, scales, *others, **last)


class _Type(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str

    @staticmethod
    def of(name: str, array: Any) -> "_Type":
        # A traced array, or a tensor under torch.compile, has a type but no memory to adopt.
        typed = array if hasattr(array, "dtype") else spec_of(name.removeprefix("values_"), array)
        return _Type(tuple(typed.shape), dtype_name(typed.dtype))

    def __str__(self) -> str:
        return describe(self.shape, self.dtype)
