"""The launches that sort rows by expert and sum them again, and the ops that stand for a sort until then.

A *pair* is a token with one of its top-k choices, and becomes one row of the grouped GEMM.
"""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import BY_NAME, i32
from tilegate.dialect.ir.ops import ArrayOp, Attribute
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp
from tilegate.dialect.kernels.regions import KernelWithRegions


class SortByExpert(ArrayOp, name="kernel.sort_by_expert"):
    """ids -> the maps between pairs and rows, as `PlacePairs` gives them, and `groups` for the GEMMs.

    It is no launch. Once the GEMMs have their tilings, route-experts puts the launches in its place.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return PlacePairs.infer(inputs, options) | {"groups": ArrayType((options["experts"],), i32)}


class GroupRows(ArrayOp, name="kernel.group_rows"):
    """group_sizes, rows -> `groups` for a GEMM whose rows are sorted already. See `SortByExpert`."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"groups": ArrayType(inputs["group_sizes"].shape, i32)}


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
    """For each expert, the exclusive prefix sum of its counts over the blocks, and their total."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        counts = inputs["counts"]
        return {"offsets": counts, "group_sizes": ArrayType(counts.shape[:1], i32)}


class PlanTiles(KernelOp, name="kernel.plan_tiles"):
    """Cuts rows that are sorted by group into tiles that each lie within one group.

    Only the length of the input `rows` matters. A row of `tiles` holds a tile's group, its first
    row, its group's end and its number within the group; `live` counts the rows in use. With
    `covers_rest`, rows past the last group get tiles of a group of their own.
    """

    tile_rows = Attribute[int]()
    covers_rest = Attribute[bool]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        groups, rows = inputs["group_sizes"].extent(0), inputs["rows"].shape[0]
        # The most tiles arise when every group starts one with a single row.
        started = sizes.minimum(groups + options["covers_rest"], rows)
        tiles = ArrayType((started + (rows - started) // options["tile_rows"], 4), i32)
        return {"starts": ArrayType((groups,), i32), "tiles": tiles, "live": ArrayType((1,), i32)}


class PlacePairs(PairKernel, name="kernel.place_pairs"):
    """Gives each local pair its row, in the order of expert, token and choice; others get -1."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        pairs = ArrayType(inputs["ids"].shape, i32)
        return {"pair_of_row": pairs, "row_of_pair": pairs}


class SortPairs(PairKernel, name="kernel.sort_pairs"):
    """`PlacePairs`' results and the `group_sizes` at once, for so few pairs that each can meet all others.

    Given the experts' weights `w`, it prefetches the first that will be read, as memory would be idle.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return PlacePairs.infer(inputs, options) | {"group_sizes": ArrayType((options["experts"],), i32)}


class Combine(KernelWithRegions, name="kernel.combine"):
    """rows, row_of_pair, [weights, shared, shared_weights] -> each token's weighted sum of its rows."""

    dtype = Attribute[str | None](None)
    """Of the sum, if it is not that of the rows."""
    marks_overflows = Attribute[bool](False)
    """Whether `overflows` counts, in each run of `COLUMNS` of a token, the sums that are not finite."""

    COLUMNS = 1024

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        tokens, rows = inputs["row_of_pair"].shape[0], inputs["rows"]
        y = ArrayType((tokens, rows.extent(1)), BY_NAME[options.get("dtype", rows.dtype.name)])
        overflows = ArrayType((tokens, sizes.ceil_div(rows.extent(1), cls.COLUMNS)), i32)
        return {"y": y, "overflows": overflows} if options.get("marks_overflows") else {"y": y}
