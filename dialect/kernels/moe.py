"""The launches of a mixture-of-experts layer."""

from tilegate.dialect import graph, sizes
from tilegate.dialect.arguments import Inputs, Options, Results
from tilegate.dialect.core import Attribute
from tilegate.dialect.dtypes import i32
from tilegate.dialect.graph.moe import GATED_ACTIVATIONS
from tilegate.dialect.kernels.kernel import KernelOp
from tilegate.dialect.types import ArrayType


class Route(KernelOp, name="kernel.route"):
    top_k = Attribute[int]()
    method = Attribute[str]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return dict(zip(("ids", "weights"), graph.Route.infer(inputs, options).values(), strict=True))


class PairKernel(KernelOp):
    """Works on the (token, choice) pairs of `ids`, `block_pairs` of them to a block."""

    experts = Attribute[int]()
    expert_offset = Attribute[int]()
    block_pairs = Attribute[int]()


class CountPairs(PairKernel, name="kernel.count_pairs"):
    """How many pairs of each block go to each local expert."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        blocks = sizes.ceil_div(inputs["ids"].shape[0], options["block_pairs"])
        return {"counts": ArrayType((options["experts"], blocks), i32)}


class SumCounts(KernelOp, name="kernel.sum_counts"):
    """For each expert, its pairs in all earlier blocks, and its pairs in all."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        counts = inputs["counts"]
        return {"earlier": counts, "group_sizes": ArrayType(counts.shape[:1], i32)}


class PlanTiles(KernelOp, name="kernel.plan_tiles"):
    """Cuts rows that are sorted by group into tiles that each lie within one group.

    Only the length of the input `rows` matters. A row of `tiles` holds a tile's group, its first row and its group's end; `live` counts the
    rows in use. With `covers_rest`, rows past the last group get tiles of a group of their own.
    """

    row_tile = Attribute[int]()
    covers_rest = Attribute[bool]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        groups, rows = inputs["group_sizes"].extent(0), inputs["rows"].shape[0]
        # The most tiles arise when every group starts one with a single row.
        started = sizes.minimum(groups + options["covers_rest"], rows)
        return {
            "starts": ArrayType((groups,), i32),
            "tiles": ArrayType((started + (rows - started) // options["row_tile"], 3), i32),
            "live": ArrayType((1,), i32),
        }


class PlacePairs(PairKernel, name="kernel.place_pairs"):
    """Gives each local pair its row, in the order of expert, token and choice; others get -1."""

    top_k = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        pairs = ArrayType(inputs["ids"].shape, i32)
        return {"route_map": pairs, "row_of_pair": pairs}


class GroupedGemm(KernelOp, name="kernel.grouped_gemm"):
    """x, w, [tiles, live, route_map, bias] -> y. Without `tiles` all rows are one group."""

    row_tile = Attribute[int]()
    covers_rest = Attribute[bool](False)
    activation = Attribute[str | None](None)
    alpha = Attribute[float](1.0)
    beta = Attribute[float](0.0)
    limit = Attribute[float | None](None)

    @property
    def is_gated(self) -> bool:
        return self.activation in GATED_ACTIVATIONS

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        rows = inputs.get("route_map", inputs["x"]).shape[0]
        halves = 2 if options.get("activation") in GATED_ACTIVATIONS else 1
        return {"y": ArrayType((rows, inputs["w"].extent(1) // halves), inputs["x"].dtype)}


class Combine(KernelOp, name="kernel.combine"):
    """Each token's weighted sum of its pairs' rows."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        rows = inputs["rows"]
        return {"y": ArrayType((inputs["weights"].shape[0], rows.shape[1]), rows.dtype)}
