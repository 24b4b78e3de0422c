"""From operators to the launches that compute them."""

from collections.abc import Sequence
from functools import singledispatch
from math import prod

from iree.compiler import ir

from tilegate.dialect import graph, kernels
from tilegate.dialect.core import ArrayOp, find, replace
from tilegate.dialect.sizes import Size
from tilegate.dialect.targets import Target
from tilegate.dialect.types import ArrayType, dtype_of
from tilegate.passes.manager import compiler_pass
from tilegate.passes.schedules.gemm.common import choose_row_tile

OPERATORS = (
    graph.Route,
    graph.Moe,
    graph.GatedGemm,
    graph.LinearAttention,
    graph.SparseMla,
    graph.Linear,
    graph.Elementwise,
)
BLOCK_PAIRS = 128


@compiler_pass("decompose-operators", removes=OPERATORS)
def decompose_operators(module: ir.OpView, target: Target) -> None:
    """Replace each operator by one op per launch."""
    for op in find(module, ArrayOp):
        if isinstance(op, OPERATORS):
            with ir.InsertionPoint(op), op.location:
                replace(op, list(launches(op, target)))


@singledispatch
def launches(op: ArrayOp, target: Target) -> Sequence[ir.Value]:
    raise NotImplementedError(op.OPERATION_NAME)


@launches.register
def _moe(op: graph.Moe, target: Target) -> Sequence[ir.Value]:
    """Sort the (token, choice) pairs by expert, so that each expert's rows form one GEMM."""
    given, types = op.inputs, op.input_types
    tokens, top_k = types["ids"].shape[0], types["ids"].extent(1)
    row_tile = choose_row_tile(types["x"].dtype, target)
    ids = _reshaped(given["ids"], (tokens * top_k,))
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
    factors = {"x": _as_matrix(x), "w": _reshaped(w, (1, *ArrayType.of(w).shape))}
    y = kernels.GroupedGemm.apply(factors, label="linear", row_tile=choose_row_tile(dtype_of(x), target))
    return [_reshaped(y.result, ArrayType.of(op.result).shape)]


@launches.register
def _linear_attention(op: graph.LinearAttention, target: Target) -> Sequence[ir.Value]:
    given = op.inputs
    for name in ("q", "k") if op.options.get("l2norm") else ():
        unit_rows = kernels.Normalize.apply({"x": _as_matrix(given[name])}).result
        given[name] = _reshaped(unit_rows, op.input_types[name].shape)
    return kernels.LinearAttention.apply(given, **op.options | {"l2norm": False}).results


@launches.register
def _sparse_mla(op: graph.SparseMla, target: Target) -> Sequence[ir.Value]:
    return kernels.SparseMla.apply(op.inputs, **op.options).results


@launches.register
def _route(op: graph.Route, target: Target) -> Sequence[ir.Value]:
    return kernels.Route.apply(op.inputs, **op.options).results


@launches.register
def _elementwise(op: graph.Elementwise, target: Target) -> Sequence[ir.Value]:
    y = kernels.Elementwise.apply(
        {name: _as_matrix(value) for name, value in op.inputs.items()}, **op.options
    )
    return [_reshaped(y.result, ArrayType.of(op.result).shape)]


def _activation(op: ArrayOp) -> dict[str, object]:
    return {key: op.options.get(key) for key in ("activation", "alpha", "beta", "limit")}


def _reshaped(array: ir.Value, shape: tuple[Size, ...]) -> ir.Value:
    old = ArrayType.of(array)
    return array if old.shape == shape else graph.Reshape.apply({"source": array}, shape=shape).result


def _as_matrix(array: ir.Value) -> ir.Value:
    """The array with all axes merged but a last one of fixed size."""
    shape = ArrayType.of(array).shape
    if not shape or not isinstance(shape[-1], int):
        shape = (*shape, 1)
    return _reshaped(array, (prod(shape[:-1]), shape[-1]))  # type: ignore[arg-type]
