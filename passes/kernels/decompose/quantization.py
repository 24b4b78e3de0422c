"""Quantising and decoding as launches, and quantised arguments as the inputs of kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from iree.compiler import ir

from tilegate.dialect.formats import BLOCK_ROWS, E2M1_LARGEST, FORMATS, FP8_ELEMENTS, logical_shape
from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.quantization import Dequantize, Quantize, group_size
from tilegate.dialect.ir.dtypes import BY_NAME, LARGEST, e4m3
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.quantization import Decode, Encode, EncodeGroups, FindScales
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches


@dataclass(frozen=True)
class Stored:
    """A matrix or a stack of them, as `kernels.quantization` describes it."""

    values: ir.Value
    format: str | None = None
    companions: dict[str, ir.Value] = field(default_factory=dict)

    @staticmethod
    def argument(op: ArrayOp, name: str) -> "Stored":
        given, format = op.inputs, FORMATS.get(op.options.get(f"{name}_format", ""))
        if format is None:
            return Stored(given[name])
        *stack, rows, depth = logical_shape(name, format, op.input_types)
        companions = {
            part: given[key]
            for part in ("scales", "metadata", "zero_points")
            if (key := f"{name}_{part}") in given
        }
        if format.name == "fp8_row":
            companions["row_scales"] = reshape(companions.pop("scales"), (*stack, rows, 1))
        elif whole := given.get(f"{name}_tensor_scale") if format.block else companions.pop("scales"):
            count = prod(ArrayType.of(whole).shape)
            grid = (*stack, count // prod(stack), 1) if count != 1 else (1,) * (len(stack) + 2)
            companions["row_scales"] = reshape(whole, grid)
        stored = depth // (format.per_byte * (2 if "metadata" in companions else 1))
        return Stored(reshape(given[name], (*stack, rows, stored)), format.name, companions)

    @property
    def stacked(self) -> "Stored":
        """With one matrix as a stack of one."""
        return Stored(
            _stacked(self.values), self.format, {k: _stacked(v) for k, v in self.companions.items()}
        )

    def inputs(self, name: str) -> dict[str, ir.Value]:
        return {name: self.values} | {f"{name}_{part}": array for part, array in self.companions.items()}


def quantize_rows(
    x: ir.Value, format: str | None, rows: ir.Value | None = None, only_if: str | None = None
) -> Stored:
    """Activations [T, K], or those that `rows` lists. No scale spans two tokens."""
    if format is None:
        return Stored(x)
    if FORMATS[format].block:
        values, scales = Encode.apply({"x": _stacked(x)}, format=format, only_if=only_if).results
        return Stored(_unstacked(values), format, {"scales": _unstacked(scales)})
    region = [1, ArrayType.of(x).extent(1)]
    given = {"x": _stacked(x), "rows": rows}
    divisors = FindScales.apply(given, region=region, largest=LARGEST[e4m3], only_if=only_if).result
    values = Encode.apply(
        given | {"divisors": divisors}, format=format, region=region, only_if=only_if
    ).result
    return Stored(_unstacked(values), format, {"row_scales": _unstacked(divisors)})


@launches.register
def _quantize(op: Quantize, target: Target) -> Sequence[ir.Value]:
    w, format = _stacked(op.inputs["w"]), FORMATS[op.options["format"]]
    _, rows, depth = ArrayType.of(w).shape
    if format.is_grouped:
        options = {key: op.options.get(key) for key in ("format", "element", "zero_points")}
        size = group_size(format, ArrayType.of(w).extent(2), op.options.get("group_size"))
        results = EncodeGroups.apply({"x": w}, group_size=size, **options).results
        return [
            reshape(array, kind.shape) for array, kind in zip(results, op.output_types.values(), strict=True)
        ]
    largest = LARGEST[BY_NAME[FP8_ELEMENTS[op.options["element"]]]]
    region, largest, result = {
        "fp8": ([rows, depth], largest, "q_scales"),
        "fp8_row": ([1, depth], largest, "q_scales"),
        "fp8_block": ([BLOCK_ROWS, format.block], largest, "q_scales"),
        "nvfp4": ([rows, depth], largest * E2M1_LARGEST, "q_tensor_scale"),
    }.get(format.name, (None, largest, ""))
    divisors = FindScales.apply({"x": w}, region=region, largest=largest).result if region else None
    options = op.options | {"format": "fp8" if format.scale == "f32" else format.name, "region": region}
    encode = Encode.apply({"x": w, "divisors": divisors}, **options)
    arrays = {f"q{key[1:]}": array for key, array in zip(encode.output_types, encode.results, strict=True)}
    return [reshape((arrays | {result: divisors})[key], kind.shape) for key, kind in op.output_types.items()]


@launches.register
def _dequantize(op: Dequantize, target: Target) -> Sequence[ir.Value]:
    w = Stored.argument(op, "w").stacked
    y = Decode.apply(w.inputs("w"), w_format=w.format).result
    return [reshape(y, ArrayType.of(op.result).shape)]


def _stacked(array: ir.Value) -> ir.Value:
    return reshape(array, (1, *ArrayType.of(array).shape)[-3:])


def _unstacked(array: ir.Value) -> ir.Value:
    return reshape(array, ArrayType.of(array).shape[1:])
