"""The router, the mixture-of-experts layer and its GEMMs as launches."""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect import graph, kernels
from tilegate.dialect.core import ArrayOp
from tilegate.dialect.targets import Target
from tilegate.dialect.types import ArrayType, dtype_of
from tilegate.passes.decompose.rules import as_matrix, launches, reshaped
from tilegate.passes.schedules.moe.common import choose_row_tile

BLOCK_PAIRS = 128


@launches.register
def _moe(op: graph.Moe, target: Target) -> Sequence[ir.Value]:
    """Sort the (token, choice) pairs by expert, so that each expert's rows form one GEMM."""
    given, types = op.inputs, op.input_types
    tokens, top_k = types["ids"].shape[0], types["ids"].extent(1)
    row_tile = choose_row_tile(types["x"].dtype, target)
    ids = reshaped(given["ids"], (tokens * top_k,))
    sort = {
        "experts": types["w_down"].extent(0),
        "expert_offset": op.options.get("expert_offset", 0),
        "block_pairs": BLOCK_PAIRS,
    }

    counts = kernels.CountPairs.apply({"ids": ids}, **sort).result
    earlier, group_sizes = kernels.SumCounts.apply({"counts": counts}).results
    starts, tiles, live = kernels.PlanTiles.apply(
        {"group_sizes": group_sizes, "rows": ids}, row_tile=row_tile, covers_rest=False
    ).results
    route_map, row_of_pair = kernels.PlacePairs.apply(
        {"ids": ids, "earlier": earlier, "starts": starts}, top_k=top_k, **sort
    ).results

    plan = {"tiles": tiles, "live": live}
    up = {"x": given["x"], "w": given["w_gate_up"], "route_map": route_map, "bias": given.get("gate_up_bias")}
    hidden = kernels.GroupedGemm.apply(up | plan, label="experts_up", row_tile=row_tile, **_activation(op))
    down = {"x": hidden.result, "w": given["w_down"], "bias": given.get("down_bias")}
    rows = kernels.GroupedGemm.apply(down | plan, label="experts_down", row_tile=row_tile).result
    # Summing each token's rows in the order of its choices gives the same bits on every run.
    combine = {"rows": rows, "row_of_pair": row_of_pair, "weights": given["weights"]}
    return kernels.Combine.apply(combine).results


@launches.register
def _gated_gemm(op: graph.GatedGemm, target: Target) -> Sequence[ir.Value]:
    given, result = op.inputs, ArrayType.of(op.result)
    tiling = {"row_tile": choose_row_tile(result.dtype, target), "covers_rest": True}
    groups = {"group_sizes": given.pop("group_sizes"), "rows": given.get("route_map", given["x"])}
    _, tiles, live = kernels.PlanTiles.apply(groups, **tiling).results
    return kernels.GroupedGemm.apply(
        given | {"tiles": tiles, "live": live}, **tiling, **_activation(op)
    ).results


@launches.register
def _linear(op: graph.Linear, target: Target) -> Sequence[ir.Value]:
    x, w = op.inputs["x"], op.inputs["w"]
    factors = {"x": as_matrix(x), "w": reshaped(w, (1, *ArrayType.of(w).shape))}
    y = kernels.GroupedGemm.apply(factors, label="linear", row_tile=choose_row_tile(dtype_of(x), target))
    return [reshaped(y.result, ArrayType.of(op.result).shape)]


@launches.register
def _route(op: graph.Route, target: Target) -> Sequence[ir.Value]:
    return kernels.Route.apply(op.inputs, **op.options).results


def _activation(op: ArrayOp) -> dict[str, object]:
    return {key: op.options.get(key) for key in ("activation", "alpha", "beta", "limit")}
