"""The router, the mixture-of-experts layer and its GEMMs as launches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from iree.compiler import ir

from tilegate.dialect import graph, kernels, sizes
from tilegate.dialect.core import ArrayOp, error_at
from tilegate.dialect.dtypes import DType
from tilegate.dialect.formats import FORMATS
from tilegate.dialect.graph.moe import GATE_CONSTANTS, product_dtype
from tilegate.dialect.sizes import Size
from tilegate.dialect.targets import Target
from tilegate.dialect.types import ArrayType
from tilegate.passes.decompose.quantization import Stored, quantize_rows
from tilegate.passes.decompose.rules import as_matrix, launches, reshaped
from tilegate.passes.schedules.moe.tiling import FEW_ROWS, row_rule

BLOCK_PAIRS = 128
MOST_PAIRS_SORTED_AT_ONCE = 2048


@dataclass(frozen=True)
class Variant:
    """How rows are cut into tiles whenever `only_if` is 1."""

    row_tile: int
    only_if: Size = 1
    suffix: str = ""
    tables: dict[str, ir.Value] = field(default_factory=dict)

    @property
    def guard(self) -> dict[str, str]:
        return {} if self.only_if == 1 else {"only_if": str(self.only_if)}


@dataclass(frozen=True)
class Gemms:
    """Emits an op's GEMMs, each once for every variant."""

    op: ArrayOp
    dtype: DType
    variants: Sequence[Variant]

    @staticmethod
    def of(op: ArrayOp, target: Target, rows: Size, groups: int) -> "Gemms":
        """Where groups average few rows, reading the weights is the work, and small tiles do it best."""
        dtype = (
            op.input_types["x"].dtype
            if isinstance(op, graph.Moe)
            else product_dtype(op.input_types, op.options)
        )
        rule, pinned = row_rule(dtype, target), _pinned(op)
        if problem := rule.problem("rows", row_tile := pinned.get("rows", rule.values[0])):
            raise error_at(op, problem[0], help=problem[1])
        is_few = sizes.at_most(rows, min(FEW_ROWS * groups, MOST_PAIRS_SORTED_AT_ONCE))
        if pinned or not target.is_gpu or dtype.bits != 16:
            return Gemms(op, dtype, [Variant(row_tile)])
        variants = [Variant(row_tile, 1 - is_few), Variant(FEW_ROWS, is_few, "_few")]
        return Gemms(op, dtype, [variant for variant in variants if variant.only_if != 0])

    def multiply(
        self,
        label: str,
        x: Stored,
        w: Stored,
        arrays: Mapping[str, ir.Value | None],
        y_format: str | None = None,
        **options: Any,
    ) -> Stored:
        """A format whose scales cover blocks is made in the GEMM's epilogue, and any other after it."""
        is_fused = y_format is not None and FORMATS[y_format].block > 0
        pinned = {key: value for key, value in _pinned(self.op).items() if key != "rows"}
        options |= {"x_format": x.format, "w_format": w.format, "y_format": y_format if is_fused else None}
        results: dict[str, ir.Value] = {}
        for variant in self.variants:
            gemm = kernels.GroupedGemm.apply(
                {**x.inputs("x"), **w.stacked.inputs("w"), **variant.tables, **arrays, **results},
                label=label + variant.suffix,
                dtype=self.dtype.name,
                row_tile=variant.row_tile,
                pinned=pinned or None,
                **variant.guard,
                **options,
            )
            results = dict(zip(gemm.output_types, gemm.results, strict=True))
        if is_fused:
            return Stored(results["y"], y_format, {"scales": results["y_scales"]})
        return quantize_rows(results["y"], y_format)

    def activate(
        self, label: str, x: Stored, w: str, arrays: Mapping[str, ir.Value | None], **options: Any
    ) -> Stored:
        """Multiplies by the op's argument `w`, and applies the op's activation."""
        options |= {key: self.op.options.get(key) for key in ("activation", "interleaved", *GATE_CONSTANTS)}
        constants = {key: self.op.inputs.get(key) for key in GATE_CONSTANTS}
        return self.multiply(label, x, Stored.argument(self.op, w), {**arrays, **constants}, **options)


@launches.register
def _moe(op: graph.Moe, target: Target) -> Sequence[ir.Value]:
    """Sort the (token, choice) pairs by expert, so that each expert's rows form one GEMM."""
    given, format = op.inputs, op.options.get("activation_format")
    tokens, top_k = op.input_types["ids"].shape
    pairs, experts = (tokens * top_k,), op.input_types["w_down"].extent(0)
    gemms, order = _sort(Gemms.of(op, target, *pairs, experts), reshaped(given["ids"], pairs), experts)
    x, weighs_input = quantize_rows(given["x"], format), op.options.get("weights_on_input")

    up = {
        "route_map": order["pair_of_row"],
        "bias": given.get("gate_up_bias"),
        "token_scales": reshaped(given["weights"], pairs) if weighs_input else None,
    }
    hidden = gemms.activate("experts_up", x, "w_gate_up", up, top_k=top_k, y_format=format)
    rows = gemms.multiply(
        "experts_down", hidden, Stored.argument(op, "w_down"), {"bias": given.get("down_bias")}
    )
    # Summing each token's rows in the order of its choices gives the same bits on every run.
    combine = {
        "rows": rows.values,
        "row_of_pair": reshaped(order["row_of_pair"], (tokens, top_k)),
        "weights": None if weighs_input else given["weights"],
    }
    if "shared_gate_up" in given:
        dense = Gemms.of(op, target, tokens, groups=1)
        hidden = dense.activate("shared_up", x, "shared_gate_up", {}, y_format=format)
        combine["shared"] = dense.multiply(
            "shared_down", hidden, Stored.argument(op, "shared_down"), {}
        ).values
        combine["shared_weights"] = given.get("shared_weights")
    return kernels.Combine.apply(combine).results


def _sort(gemms: Gemms, ids: ir.Value, experts: int) -> tuple[Gemms, dict[str, ir.Value]]:
    """The variants with their tile tables, and the maps between pairs and rows, which they share."""
    variants = []
    order: dict[str, ir.Value] = {}
    for variant in gemms.variants:
        sort = {
            "experts": experts,
            "expert_offset": gemms.op.options["expert_offset"],
            "block_pairs": BLOCK_PAIRS,
        }
        sort |= variant.guard
        if variant.suffix:
            *maps, tiles, live = kernels.SortPairs.apply(
                {"ids": ids} | order, row_tile=variant.row_tile, **sort
            ).results
        else:
            counts = kernels.CountPairs.apply({"ids": ids}, **sort).result
            earlier, group_sizes = kernels.SumCounts.apply({"counts": counts}, **variant.guard).results
            starts, tiles, live = _plan_tiles(variant, group_sizes, ids, covers_rest=False)
            maps = kernels.PlacePairs.apply(
                {"ids": ids, "earlier": earlier, "starts": starts}, **sort
            ).results
        order = dict(zip(("pair_of_row", "row_of_pair"), maps, strict=True))
        variants.append(replace(variant, tables={"tiles": tiles, "live": live}))
    return replace(gemms, variants=variants), order


def _plan_tiles(
    variant: Variant, group_sizes: ir.Value, rows: ir.Value, *, covers_rest: bool
) -> Sequence[ir.Value]:
    options = {
        "label": f"plan_tiles{variant.suffix}",
        "row_tile": variant.row_tile,
        "covers_rest": covers_rest,
    }
    return kernels.PlanTiles.apply(
        {"group_sizes": group_sizes, "rows": rows}, **options, **variant.guard
    ).results


@launches.register
def _gated_gemm(op: graph.GatedGemm, target: Target) -> Sequence[ir.Value]:
    given, x = op.inputs, Stored.argument(op, "x")
    rows = given.get("route_map", x.values)
    gemms = Gemms.of(op, target, ArrayType.of(rows).shape[0], op.input_types["w"].extent(0))
    variants = []
    for variant in gemms.variants:
        _, tiles, live = _plan_tiles(variant, given["group_sizes"], rows, covers_rest=True)
        variants.append(replace(variant, tables={"tiles": tiles, "live": live}))
    h = replace(gemms, variants=variants).activate(
        "grouped_gemm",
        x if x.format else quantize_rows(x.values, op.options.get("activation_format")),
        "w",
        {key: given.get(key) for key in ("route_map", "bias", "row_bias", "token_scales")},
        covers_rest=True,
        y_format=op.options.get("output_format"),
    )
    arrays = zip(h.inputs("h").values(), op.output_types.values(), strict=True)
    return [reshaped(array, kind.shape) for array, kind in arrays]


@launches.register
def _linear(op: graph.Linear, target: Target) -> Sequence[ir.Value]:
    x = as_matrix(op.inputs["x"])
    gemms = Gemms.of(op, target, ArrayType.of(x).shape[0], groups=1)
    y = gemms.multiply("linear", Stored(x), Stored.argument(op, "w"), {})
    return [reshaped(y.values, ArrayType.of(op.result).shape)]


@launches.register
def _route(op: graph.Route, target: Target) -> Sequence[ir.Value]:
    return kernels.Route.apply(op.inputs, **op.options).results


def _pinned(op: ArrayOp) -> dict[str, int]:
    return {
        key.removeprefix("tiling."): value for key, value in op.options.items() if key.startswith("tiling.")
    }
