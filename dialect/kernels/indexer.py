"""The launches of the lightning indexer and of top-k.

Scores are [T, S, 1] here, since only a window's rows can stop early.

Top-k cuts long rows into `slices`, so that several blocks share each. A slice's own best k are its
*candidates*, and the best k of those are the row's. They stay in order, so ties fall the same way.
"""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32, i32
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.ir.symbolic import simplify
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp

SHORTEST_SLICE = 8192
"""A short range fills only the first slices."""


class FindThresholds(KernelOp, name="kernel.find_thresholds"):
    """For each `SEGMENT` of a slice of scores, what it takes to collect its positions on its own.

    That is the key of the k-th largest score, how many of its ties are taken, and how many larger
    and equal scores come before the segment.
    """

    SEGMENT = 4096
    k = Attribute[int]()
    longest = Attribute[int | None](None)
    """A bound on the slices' length."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        (rows, columns, _), slices = inputs["scores"].shape, sizes.parse(options.get("slices", 1))
        segments = sizes.ceil_div(columns, slices) // cls.SEGMENT + 1
        if slices != 1:
            segments = sizes.maximum(segments, sizes.minimum(columns, SHORTEST_SLICE) // cls.SEGMENT + 1)
        return {"thresholds": ArrayType((rows, slices, segments, 4), i32)}


class CollectCandidates(KernelOp, name="kernel.collect_candidates"):
    """Each slice's best k, one slice after another: their keys, their positions, and each row's count.

    A range that fills only one slice gets its `positions` at once, and no candidates.
    """

    k = Attribute[int]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        shape = sizes.parse(options["rows"]), simplify(inputs["thresholds"].shape[1] * options["k"])
        return {
            "keys": ArrayType((*shape, 1), i32),
            "origins": ArrayType((*shape, 1), i32),
            "counts": ArrayType(shape[:1], i32),
            "positions": inputs["positions"],
        }


class CollectPositions(KernelOp, name="kernel.collect_positions"):
    """Of rows that are one slice. If the scores are candidates, `origins` has their positions."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"positions": ArrayType((sizes.parse(options["rows"]), options["k"]), i32)}


class IndexerScores(KernelOp, name="kernel.lightning_scores"):
    """Scores for the first `rows` tokens. Unless it `masks`, those outside the ranges are left undefined."""

    masks = Attribute[bool]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        keys = inputs.get("key_rows", inputs["keys"]).shape[0]
        return {"scores": ArrayType((sizes.parse(options["rows"]), keys, 1), f32)}


class ScoreAndSelect(KernelOp, name="kernel.score_and_select"):
    """The whole indexer. `scores` is scratch, of which each block has up to `BLOCK_ROWS` to itself."""

    BLOCK_ROWS = 4

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"scores": inputs["scores"], "positions": inputs["positions"]}


class PagedScores(KernelOp, name="kernel.paged_scores"):
    """`IndexerScores` on paged keys. While it `is_decoding`, no two tokens are expected to share them."""

    is_decoding = Attribute[bool]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        positions = inputs["block_table"].shape[1] * inputs["keys"].extent(1)
        return {"scores": ArrayType((sizes.parse(options["rows"]), positions, 1), f32)}


class PagedScoreAndSelect(ScoreAndSelect, name="kernel.paged_score_and_select"):
    pass
