"""The lightning indexer and top-k as launches."""

from collections.abc import Callable, Sequence

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.sparse_mla import (
    LightningIndexer,
    LightningScores,
    PagedIndexer,
    TopKIndices,
)
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.indexer import (
    CollectPositions,
    FindThresholds,
    IndexerScores,
    PagedScoreAndSelect,
    PagedScores,
    ScoreAndSelect,
)
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches

MOST_SCORES = 2**27
"""The indexer stores no more scores than this at once. Beyond it, each block reuses a few rows."""
SHORT_ROW = 8192


@launches.register
def _top_k_indices(op: TopKIndices, target: Target) -> Sequence[ir.Value]:
    rows, columns = op.input_types["scores"].shape
    scores = reshape(op.inputs["scores"], (rows, columns, 1))
    return [_select(op.inputs | {"scores": scores}, op.options["k"], rows, target)]


def _select(given: dict[str, ir.Value], k: int, rows: Size, target: Target, only_if: Size = 1) -> ir.Value:
    """A GPU holds a row's keys in a tile of fixed size, so short rows get a launch of their own."""
    columns = ArrayType.of(given["scores"]).shape[1]
    variants: dict[int | None, Size] = {columns if isinstance(columns, int) else None: 1}
    if target.is_gpu and not isinstance(columns, int):
        is_short = sizes.at_most(columns, SHORT_ROW)
        variants = {SHORT_ROW: is_short, None: 1 - is_short}
    thresholds = None
    for longest, applies in variants.items():
        options = {"k": k, "longest": longest, "only_if": str(applies * only_if)}
        thresholds = FindThresholds.apply(given | {"thresholds": thresholds}, **options).result
    return CollectPositions.apply(
        given | {"thresholds": thresholds}, k=k, rows=str(rows), only_if=str(only_if)
    ).result


@launches.register
def _lightning_scores(op: LightningScores, target: Target) -> Sequence[ir.Value]:
    shape = op.output_types["scores"].shape
    return [reshape(IndexerScores.apply(op.inputs, rows=str(shape[0]), masks=True).result, shape)]


@launches.register
def _lightning_indexer(op: LightningIndexer, target: Target) -> Sequence[ir.Value]:
    def score(rows: str, fits: Size) -> ir.Value:
        return IndexerScores.apply(op.inputs, rows=rows, masks=False, only_if=str(fits)).result

    keys = op.input_types.get("key_rows", op.input_types["keys"]).shape[0]
    positions = _score_and_select(op, keys, score, ScoreAndSelect, target)
    return [reshape(positions, op.output_types["indices"].shape)]


@launches.register
def _paged_indexer(op: PagedIndexer, target: Target) -> Sequence[ir.Value]:
    types = op.input_types
    sequences, pages = types["block_table"].shape
    is_decoding = sizes.at_most(types["q"].shape[0], sequences)

    def score(rows: str, fits: Size) -> ir.Value:
        scores = None
        for kind, applies in {True: is_decoding, False: 1 - is_decoding}.items():
            options = {"rows": rows, "is_decoding": kind, "only_if": str(fits * applies)}
            scores = PagedScores.apply(op.inputs | {"scores": scores}, **options).result
        return scores

    return [_score_and_select(op, pages * types["keys"].extent(1), score, PagedScoreAndSelect, target)]


def _score_and_select(
    op: ArrayOp, keys: Size, score: Callable[[str, Size], ir.Value], at_once: type[ArrayOp], target: Target
) -> ir.Value:
    """Scores and selection are separate launches while all scores fit, since each then fills the device."""
    given, tokens = op.inputs, op.input_types["q"].shape[0]
    room = sizes.maximum(MOST_SCORES // sizes.maximum(keys, 1), ScoreAndSelect.BLOCK_ROWS)
    fits = sizes.at_most(tokens, room)
    scores = score(str(sizes.minimum(tokens, room)), fits)
    ranges = {name: given[name] for name in ("lengths", "starts") if name in given}
    positions = _select({"scores": scores} | ranges, op.options["k"], tokens, target, only_if=fits)
    if fits != 1:
        results = {"scores": scores, "positions": positions}
        _, positions = at_once.apply(given | results, only_if=str(1 - fits)).results
    return positions
