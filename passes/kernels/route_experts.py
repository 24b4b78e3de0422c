"""Builds the routing tables of grouped GEMMs on the device. They depend on the rows of a tile."""

from typing import Any, NamedTuple

from iree.compiler import ir

from tilegate.dialect.ir.ops import error_at, find, is_before, producer, replace
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.kernels.gemm import GroupedGemm
from tilegate.dialect.kernels.routing import (
    CountPairs,
    GroupRows,
    PlacePairs,
    PlanTiles,
    SortByExpert,
    SortPairs,
    SumCounts,
)
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.select_schedules import select_schedule
from tilegate.passes.manager import compiler_pass

BLOCK_PAIRS = 128
MOST_SORTED_AT_ONCE = 8192
"""`SortPairs` compares every pair with all others."""

Arrays = dict[str, ir.Value]


class Table(NamedTuple):
    """What decides a tile table. GEMMs that agree in it share one."""

    tile_rows: int
    only_if: str | None
    is_few: bool

    @staticmethod
    def of(gemm: GroupedGemm) -> "Table":
        is_few = gemm.most_rows is not None and gemm.most_rows <= MOST_SORTED_AT_ONCE
        return Table(gemm.tiling["rows"], gemm.options.get("only_if"), is_few)


@compiler_pass("route-experts", removes=[SortByExpert, GroupRows])
def route_experts(module: ir.OpView, target: Target) -> None:
    """Sort each layer's pairs by expert, and list the tiles of each grouped GEMM."""
    readers: dict[ir.Value, dict[Table, list[GroupedGemm]]] = {}
    for gemm in find(module, GroupedGemm):
        if (groups := gemm.inputs.get("groups")) is not None:
            readers.setdefault(groups, {}).setdefault(Table.of(gemm), []).append(gemm)
    for groups, tables in readers.items():
        grouping = producer(groups)
        if not isinstance(grouping, SortByExpert | GroupRows):
            raise error_at(
                module, "a GEMM's groups must come from kernel.sort_by_expert or kernel.group_rows"
            )
        maps: Arrays = {}
        for table, gemms in tables.items():
            with ir.InsertionPoint(grouping), grouping.location:
                if isinstance(grouping, SortByExpert):
                    maps, tiles = _sort(grouping, table, maps, _to_prefetch(gemms[0], grouping, target))
                else:
                    _, tiles = _plan_tiles(grouping.inputs, table, covers_rest=True)
            _use_table(gemms, tiles)
        for old, new in zip(grouping.results, maps.values(), strict=False):
            old.replace_all_uses_with(new)
        grouping.erase()
    for op in find(module, KernelOp):
        if not op.schedule:
            select_schedule(op, target)


def _to_prefetch(first: GroupedGemm, sort: SortByExpert, target: Target) -> Arrays:
    """The first GEMM's weights, if they are there when the sort starts."""
    w = first.inputs["w"]
    is_ready = (source := producer(w)) is None or is_before(source, sort)
    return {"w": w} if target.has_tma and is_ready and first.input_types["w"].is_fixed else {}


def _sort(sort: SortByExpert, table: Table, maps: Arrays, weights: Arrays) -> tuple[Arrays, Arrays]:
    """The maps between pairs and rows, which each variant takes over from the one before, and the tiles."""
    ids = sort.inputs
    options: dict[str, Any] = {**sort.options, "block_pairs": BLOCK_PAIRS, "only_if": table.only_if}
    if table.is_few:
        *placed, group_sizes = SortPairs.apply(ids | weights | maps, **options).results
        _, listed = _plan_tiles({"group_sizes": group_sizes, "rows": ids["ids"]}, table, covers_rest=False)
    else:
        counts = CountPairs.apply(ids, **options).result
        offsets, group_sizes = SumCounts.apply({"counts": counts}, only_if=table.only_if).results
        groups = {"group_sizes": group_sizes, "rows": ids["ids"]}
        starts, listed = _plan_tiles(groups, table, covers_rest=False)
        placed = PlacePairs.apply(ids | {"offsets": offsets, "starts": starts} | maps, **options).results
    return dict(zip(("pair_of_row", "row_of_pair"), placed, strict=True)), listed


def _plan_tiles(groups: Arrays, table: Table, *, covers_rest: bool) -> tuple[ir.Value, Arrays]:
    """Where each group starts, and the tiles."""
    starts, tiles, live = PlanTiles.apply(
        groups,
        label="plan_tiles_few" if table.is_few else None,
        tile_rows=table.tile_rows,
        covers_rest=covers_rest,
        only_if=table.only_if,
    ).results
    return starts, {"tiles": tiles, "live": live}


def _use_table(gemms: list[GroupedGemm], tiles: Arrays) -> None:
    for gemm in gemms:
        inputs: Arrays = {}
        for name, array in gemm.inputs.items():
            inputs |= tiles if name == "groups" else {name: array}
        with ir.InsertionPoint(gemm), gemm.location:
            replace(gemm, gemm.like(inputs).results)
