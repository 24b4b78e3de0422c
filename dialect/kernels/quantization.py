"""The launches that quantise matrices [E, W, K], and that decode them again.

In every kernel op a quantised input `w` has the option `w_format` and these companions, each of
w's rank: `w_scales` for blocks within rows, `w_row_scales` for whole rows, `w_metadata` and
`w_zero_points`.
"""

from tilegate.dialect.formats import FORMATS
from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.quantization import encoded, in_groups
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.ir.sizes import ceil_div
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp


class FindScales(KernelOp, name="kernel.find_scales"):
    """For each region of x, the divisor that brings its largest magnitude to `largest`.

    If regions are rows, the optional input `rows` lists those that hold numbers, among -1s.
    """

    region = Attribute[list[int]]()
    largest = Attribute[float]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        stack, *shape = inputs["x"].shape
        return {"divisors": ArrayType((stack, *map(ceil_div, shape, options["region"])), f32)}


class Encode(KernelOp, name="kernel.encode"):
    """x, [divisors, rows] -> y, [y_scales], [y_metadata], with the inputs of `FindScales` and its result."""

    format = Attribute[str]()
    element = Attribute[str]("e4m3")
    sparse = Attribute[bool](False)
    scale_rule = Attribute[str]("ceil")
    region = Attribute[list[int]]([])

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        element, is_sparse = options.get("element", "e4m3"), options.get("sparse", False)
        return encoded("y", inputs["x"].shape, FORMATS[options["format"]], element, is_sparse)


class EncodeGroups(KernelOp, name="kernel.encode_groups"):
    """x -> y, y_scales, [y_zero_points], in a format whose groups may have any size."""

    format = Attribute[str]()
    element = Attribute[str]()
    group_size = Attribute[int]()
    zero_points = Attribute[bool](False)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return in_groups("y", inputs["x"], FORMATS[options["format"]], options)


class Decode(KernelOp, name="kernel.decode"):
    """A quantised w -> y, in f32."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"y": ArrayType((*inputs["w"].shape[:-1], decoded_depth("w", inputs, options)), f32)}


def decoded_depth(name: str, inputs: Inputs, options: Options) -> int:
    format = FORMATS.get(options.get(f"{name}_format", ""))
    return inputs[name].extent(-1) * (format.per_byte if format else 1) * (1 + (f"{name}_metadata" in inputs))
