"""The tables that the sort by expert makes, against examples worked by hand."""

import numpy as np
import pytest

import tilegate as tg
from tilegate.compiling import lower
from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.routing import CountPairs, PlacePairs, PlanTiles, SortPairs, SumCounts
from tilegate.frontend.tracing import Traced
from tilegate.simulator.tile import interpret

IDS = np.array([[0, 2], [2, 3], [2, 0], [3, 2], [2, 0]], np.int32).ravel()


def sort_in_four_launches(ids, **sort):
    counts = CountPairs.apply({"ids": ids}, **sort).result
    offsets, group_sizes = SumCounts.apply({"counts": counts}).results
    groups = {"group_sizes": group_sizes, "rows": ids}
    starts, *tables = PlanTiles.apply(groups, tile_rows=4, covers_rest=False).results
    return [
        *PlacePairs.apply({"ids": ids, "offsets": offsets, "starts": starts}, **sort).results,
        *tables,
    ]


def sort_in_two_launches(ids, **sort):
    *maps, group_sizes = SortPairs.apply({"ids": ids}, **sort).results
    _, *tables = PlanTiles.apply(
        {"group_sizes": group_sizes, "rows": ids}, tile_rows=4, covers_rest=False
    ).results
    return [*maps, *tables]


@pytest.mark.parametrize(
    ("sort", "target"),
    [
        (sort_in_four_launches, "cpu"),
        *((sort, "interpreter") for sort in (sort_in_four_launches, sort_in_two_launches)),
        *(
            pytest.param(sort, "sm_90a", marks=pytest.mark.gpu(target="sm_90a"))
            for sort in (sort_in_four_launches, sort_in_two_launches)
        ),
    ],
)
@pytest.mark.parametrize(
    ("experts", "offset", "tokens", "slots", "batches", "limits", "most"),
    [
        (
            4,
            0,
            [0, 2, 4, 0, 1, 2, 3, 4, 1, 3],
            [0, 4, 5, 12, 6, 1, 13, 7, 8, 2],
            [0, 2, 2, 3],
            [3, 8, 9, 14],
            5,
        ),
        (2, 2, [0, 1, 2, 3, 4, 1, 3], [-1, 0, 1, 8, 2, -1, 9, 3, 4, -1], [0, 0, 1], [4, 5, 10], 4),
    ],
)
def test_worked_routing_tables(sort, target, experts, offset, tokens, slots, batches, limits, most):
    """TensorRT-LLM pads each group to whole tiles. Our rows are packed, so they are renumbered here."""

    def program(ids):
        return list(map(Traced, sort(ids._value, experts=experts, expert_offset=offset, block_pairs=128)))

    if target == "interpreter":
        tables = interpret(lower(program, IDS, target="sm_90a", stage="tile"), IDS)
    else:
        tables = tg.compile(program, IDS, target=target)(IDS)
    pair_of_row, row_of_pair, tiles, live = tables
    assert (len(tiles), live.tolist()) == (most, [len(batches)])
    groups, starts, stops, places = tiles[: len(batches)].T
    assert places.tolist() == [batches[:tile].count(group) for tile, group in enumerate(batches)]
    rows = [range(start, min(start + 4, stop)) for start, stop in zip(starts, stops, strict=True)]
    slot_of_row = {row: 4 * tile + place for tile, some in enumerate(rows) for place, row in enumerate(some)}
    assert (pair_of_row[: len(tokens)] // 2).tolist() == tokens
    assert [slot_of_row.get(row, row) for row in row_of_pair] == slots
    assert (groups.tolist(), [slot_of_row[some[-1]] + 1 for some in rows]) == (batches, limits)


@pytest.mark.parametrize(("pairs", "experts", "tile_rows", "most"), [(8, 256, 8, 8), (8192, 256, 64, 380)])
def test_worked_bounds_on_the_number_of_tiles(pairs, experts, tile_rows, most):
    groups = {"group_sizes": ArrayType((experts,), i32), "rows": ArrayType((pairs,), i32)}
    tables = PlanTiles.infer(groups, {"tile_rows": tile_rows, "covers_rest": False})
    assert tables["tiles"].shape[0] == most
