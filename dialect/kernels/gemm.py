"""The launches of a grouped GEMM. A dense or batched one has groups of equal size."""

from collections.abc import Mapping
from typing import TypeVar

from tilegate.dialect.formats import FORMATS
from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.moe import has_gate
from tilegate.dialect.graph.quantization import encoded
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import BY_NAME, f32, i32
from tilegate.dialect.ir.ops import Attribute, producer, require
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.regions import KernelWithRegions
from tilegate.dialect.kernels.routing import PlanTiles

T = TypeVar("T")
PRODUCT_ARRAYS = ("w", "w_scales", "w_row_scales", "w_metadata", "w_zero_points", "bias", "partials", "y")
"""Those of which a GEMM with several products has one for each."""


def numbered(name: str, number: int) -> str:
    return f"{name}_{number}" if number else name


def count_products(arrays: Mapping[str, object]) -> int:
    return 1 + sum(numbered("w", number) in arrays for number in range(1, len(arrays)))


def of_product(arrays: Mapping[str, T], number: int) -> dict[str, T]:
    """The arrays of a GEMM that would have only this product."""
    others = {numbered(name, n) for name in PRODUCT_ARRAYS for n in range(1, count_products(arrays))}
    own = {name: arrays[key] for name in PRODUCT_ARRAYS if (key := numbered(name, number)) in arrays}
    return {name: array for name, array in arrays.items() if name not in others} | own


class GroupedGemm(KernelWithRegions, name="kernel.grouped_gemm"):
    """x, w, [groups, route_map, token_scales, bias, row_bias, alpha, beta, limit] -> y, [y_scales].

    Without `groups` the groups are equal. The pass route-experts replaces that input by `tiles` and
    `live`; see `PlanTiles`. Row p multiplies row `route_map[p] // top_k` of x, times
    `token_scales[route_map[p]]`. x and w may be quantised, and are multiplied as `dtype`. Before it
    is rounded to `y_format`, y is divided by the optional input `output_scale`, of one or each group.

    A dense one may multiply x by further matrices: `w_1` and `bias_1` give `y_1`, and so on.
    """

    dtype = Attribute[str]()
    top_k = Attribute[int](1)
    covers_rest = Attribute[bool](False)
    activation = Attribute[str | None](None)
    interleaved = Attribute[bool](False)
    paired = Attribute[bool](False)
    """Whether its two products meet in the epilogue, and give one result."""
    transposed = Attribute[bool](False)
    """Whether w, which is then not quantised, is [E, K, W] and not [E, W, K]."""
    x_format = Attribute[str | None](None)
    y_format = Attribute[str | None](None)
    y_dtype = Attribute[str | None](None)
    """If it is not `dtype`."""
    group_rows = Attribute[str | None](None)
    """The rows of each of several equal groups."""
    most_rows = Attribute[int | None](None)
    """A bound on the rows of y whenever this variant runs."""

    @property
    def is_gated(self) -> bool:
        return self.paired or has_gate(self.activation)

    @property
    def table_rows(self) -> int | None:
        """The rows of the tiles in its tile table, once it has one."""
        if (tiles := self.inputs.get("tiles")) is None:
            return None
        table = producer(tiles)
        require(isinstance(table, PlanTiles), "its tiles must come straight from their launch")
        return table.tile_rows  # type: ignore[union-attr]

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        rows = inputs.get("route_map", inputs["x"]).shape[0]
        weight_rows = inputs["w"].shape[2 if options.get("transposed") else 1]
        shape = (rows, weight_rows // (2 if has_gate(options.get("activation")) else 1))
        if "y_format" in options:
            by_row = {"y_scales": ArrayType((rows, 1), f32)} if options["y_format"] == "fp8_row" else {}
            return encoded("y", shape, FORMATS[options["y_format"]]) | by_row
        dtype = BY_NAME[options.get("y_dtype", options["dtype"])]
        count = 1 if options.get("paired") else count_products(inputs)
        others = {f"y_{n}": ArrayType((rows, inputs[f"w_{n}"].shape[1]), dtype) for n in range(1, count)}
        return {"y": ArrayType(shape, dtype)} | others


class SplitKGemm(GroupedGemm, name="kernel.split_k_gemm"):
    """A GEMM's accumulators for each of `splits` parts of K, with no epilogue."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        rows = inputs.get("route_map", inputs["x"]).shape[0]
        rows = sizes.minimum(rows, options["most_rows"]) if "most_rows" in options else rows
        widths = {numbered("y", n): inputs[numbered("w", n)].extent(1) for n in range(count_products(inputs))}
        return {name: ArrayType((rows, options["splits"], width), f32) for name, width in widths.items()}


class SplitKReduce(GroupedGemm, name="kernel.split_k_reduce"):
    """Adds up the input `partials` of a `SplitKGemm` in order, and applies the GEMM's epilogue."""


class Gemv(GroupedGemm, name="kernel.gemv"):
    """A GEMM of so few rows that each reads the weights for itself, and nothing needs sorting.

    With the input `ids`, row p multiplies row `p // top_k` of x by the matrix `ids[p] - expert_offset`.
    A prologue gives the rows of x, from the input `x` and others. With `overflows` from a `Combine`, only the
    tokens that it marks are multiplied.
    """

    expert_offset = Attribute[int](0)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        results = super().infer(inputs, options)
        if "ids" not in inputs:
            return results
        pairs = inputs["ids"].shape[0]
        pairs = sizes.minimum(pairs, options["most_rows"]) if "most_rows" in options else pairs
        return {"y": ArrayType((pairs, results["y"].shape[1]), results["y"].dtype)}


class RoutingGemv(Gemv, name="kernel.routing_gemv"):
    """x, w, logits [T, E], [router_bias, ...] -> y, ids [T, k], weights [T, k]: `tg.route` and a GEMV."""

    method, scale, nan_first = Attribute[str](), Attribute[float](1.0), Attribute[bool](False)
    groups, top_groups = Attribute[int](1), Attribute[int](1)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        shape = (inputs["logits"].shape[0], options["top_k"])
        pairs = ArrayType((shape[0] * shape[1],), i32)
        choices = {"ids": ArrayType(shape, i32), "weights": ArrayType(shape, f32)}
        return {**super().infer({**inputs, "ids": pairs}, options), **choices}


class CombiningGemv(Gemv, name="kernel.combining_gemv"):
    """x, w, ids [T, k], [bias, weights, shared, shared_weights] -> y [T, N].

    Each row of x meets its own expert, and each token's k products are summed as `Combine` does.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"y": ArrayType((inputs["ids"].shape[0], inputs["w"].extent(1)), BY_NAME[options["dtype"]])}
