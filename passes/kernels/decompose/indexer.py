"""The lightning indexer and top-k as launches."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import cast

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.sparse_mla import (
    LightningIndexer,
    LightningScores,
    PagedIndexer,
    TopKIndices,
)
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.indexer import (
    SHORTEST_SLICE,
    CollectCandidates,
    CollectPositions,
    FindThresholds,
    IndexerScores,
    PagedScoreAndSelect,
    PagedScores,
    ScoreAndSelect,
)
from tilegate.dialect.targets import Chip, Target
from tilegate.passes.kernels.decompose.rules import launches
from tilegate.passes.kernels.splits import Split, best_split
from tilegate.passes.work import Work

MOST_SCORES = 2**27
"""The indexer stores no more scores than this at once. Beyond it, each block reuses a few rows."""
LONG_ROW = 32768
"""A block holds this many keys. Any more, it reads again for each trial of its search."""
BLOCKS_PER_SM, MOST_SLICES = 2, 64
LONG_ROWS = (40000, 65536, 131072, 163840)
KEYS_PER_TRIP = 2048
"""A block searches so many in the time of one load."""


@launches.register
def _top_k_indices(op: TopKIndices, target: Target) -> Sequence[ir.Value]:
    rows, columns = op.input_types["scores"].shape
    scores = reshape(op.inputs["scores"], (rows, columns, 1))
    return [_select(op.inputs | {"scores": scores}, op.options["k"], rows, target)]


def _select(given: dict[str, ir.Value], k: int, rows: Size, target: Target, only_if: Size = 1) -> ir.Value:
    columns = ArrayType.of(given["scores"]).shape[1]
    is_sliced = 1 - sizes.at_most(columns, LONG_ROW) if target.is_gpu and k <= SHORTEST_SLICE else 0
    slices: Size = 1
    if is_sliced != 0:
        enough = _enough_slices(k, target).tuned()
        slices = sizes.maximum(
            is_sliced * _slices(enough.best, k, sizes.maximum(rows, 1), columns, sizes.CORES), 1
        )
    given = given | {"thresholds": _find_thresholds(given, k, slices, target, only_if)}
    options = {"k": k, "rows": str(rows)}
    positions = CollectPositions.apply(given, **options, only_if=str((1 - is_sliced) * only_if)).result
    if is_sliced == 0:
        return positions
    guard = str(is_sliced * only_if)
    keys, origins, counts, positions = CollectCandidates.apply(
        given | {"positions": positions}, k=k, rows=str(is_sliced * rows), only_if=guard, **enough.options
    ).results
    given = {"scores": keys, "lengths": counts}
    given["thresholds"] = FindThresholds.apply(given, k=k, longest=_most_slices(k) * k, only_if=guard).result
    return CollectPositions.apply(
        given | {"origins": origins, "positions": positions}, **options, only_if=guard
    ).result


def _most_slices(k: int) -> int:
    return min(LONG_ROW // k, MOST_SLICES)


def _slices(enough: int, k: int, rows: Size, columns: Size, cores: Size) -> Size:
    """As many as fill the device, up to `enough`, unless they would be too long to hold."""
    filling = sizes.minimum(BLOCKS_PER_SM * cores // rows, enough)
    most = sizes.minimum(sizes.ceil_div(columns, SHORTEST_SLICE), _most_slices(k))
    return sizes.minimum(sizes.maximum(filling, sizes.ceil_div(columns, LONG_ROW)), most)


@cache
def _enough_slices(k: int, target: Target) -> Split:
    """Each further one shortens the first search, and lengthens the second by its candidates."""

    def search(rows: int, length: int) -> Work:
        trips, size = sizes.ceil_div(length, KEYS_PER_TRIP), length * f32.bytes
        return Work("", rows, rows * size, size, 0, round_trips=trips, resident=BLOCKS_PER_SM)

    def searches(enough: int, rows: int, columns: int, chip: Chip) -> list[Work]:
        slices = cast(int, _slices(enough, k, rows, columns, chip.cores))
        return [search(rows * slices, columns // slices), search(rows, slices * k)]

    choices = [count for count in (MOST_SLICES, 32, 16, 8, 4, 2) if count <= _most_slices(k)]
    return best_split("blocks to a row", choices, LONG_ROWS, searches, target)


def _find_thresholds(
    given: dict[str, ir.Value], k: int, slices: Size, target: Target, only_if: Size
) -> ir.Value:
    """A GPU holds a slice's keys in a tile of fixed size, so short ones get a launch of their own."""
    columns = ArrayType.of(given["scores"]).shape[1]
    variants: dict[int | None, Size] = {columns if isinstance(columns, int) else None: 1}
    if target.is_gpu and not isinstance(length := sizes.ceil_div(columns, slices), int):
        is_short = sizes.at_most(length, SHORTEST_SLICE)
        variants = {SHORTEST_SLICE: is_short, None: 1 - is_short}
    thresholds = None
    for longest, applies in variants.items():
        options = {"k": k, "slices": str(slices), "longest": longest, "only_if": str(applies * only_if)}
        thresholds = FindThresholds.apply(given | {"thresholds": thresholds}, **options).result
    assert thresholds is not None
    return thresholds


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
