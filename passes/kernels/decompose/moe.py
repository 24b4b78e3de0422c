"""The mixture-of-experts layer and its GEMM as launches."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.moe import GatedGemm, Moe, mma_dtype
from tilegate.dialect.ir.dtypes import f16
from tilegate.dialect.ir.symbolic import element_count
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.routing import Combine, GroupRows, SortByExpert
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.gemms import Gemms
from tilegate.passes.kernels.decompose.quantization import Stored, quantize_rows
from tilegate.passes.kernels.decompose.rules import launches


@launches.register
def _moe(op: Moe, target: Target) -> Sequence[ir.Value]:
    """Sort the (token, choice) pairs by expert, so that each expert's rows form one GEMM."""
    given, format = op.inputs, op.options.get("activation_format")
    tokens, top_k = op.input_types["ids"].shape
    pair_of_row, row_of_pair, groups = SortByExpert.apply(
        {"ids": reshape(given["ids"], (tokens * top_k,))},
        experts=op.input_types["w_down"].extent(0),
        expert_offset=op.options["expert_offset"],
    ).results
    gemms, weighs_input = Gemms(op, op.input_types["x"].dtype), op.options.get("weights_on_input")
    x = quantize_rows(given["x"], format)
    # f16 could overflow between the products. A CPU multiplies in f32 anyway; a GPU has redo-overflows.
    wide: dict[str, Any] = {"y_dtype": "f32"} if gemms.dtype == f16 and not (target.is_gpu or format) else {}

    up = {
        "groups": groups,
        "route_map": pair_of_row,
        "bias": given.get("gate_up_bias"),
        "token_scales": reshape(given["weights"], (tokens * top_k,)) if weighs_input else None,
    }
    hidden = gemms.activate(
        "experts_up", x, "w_gate_up", up, top_k=top_k, y_format=format, written=row_of_pair, **wide
    )
    rows = gemms.multiply(
        "experts_down", hidden, "w_down", {"groups": groups, "bias": given.get("down_bias")}, **wide
    )
    # Summing each token's rows in the order of its choices gives the same bits on every run.
    combine = {
        "rows": rows.values,
        "row_of_pair": reshape(row_of_pair, (tokens, top_k)),
        "weights": None if weighs_input else given["weights"],
    }
    if "shared_gate_up" in given:
        hidden = gemms.activate("shared_up", x, "shared_gate_up", {}, y_format=format, **wide)
        combine["shared"] = gemms.multiply("shared_down", hidden, "shared_down", {}, **wide).values
        combine["shared_weights"] = given.get("shared_weights")
    return Combine.apply(combine, dtype=gemms.dtype.name if wide else None).results


@launches.register
def _gated_gemm(op: GatedGemm, target: Target) -> Sequence[ir.Value]:
    given, x = op.inputs, Stored.argument(op, "x")
    rows = {"group_sizes": given["group_sizes"], "rows": given.get("route_map", x.values)}
    arrays = {"groups": GroupRows.apply(rows).result}
    arrays |= {key: given.get(key) for key in ("route_map", "bias", "row_bias", "token_scales")}
    if scale := given.get("output_scale"):
        arrays["output_scale"] = reshape(scale, (element_count(ArrayType.of(scale).shape),))
    x = x if x.format else quantize_rows(x.values, op.options.get("activation_format"))
    h = Gemms(op, mma_dtype(op.input_types, op.options)).activate(
        "grouped_gemm", x, "w", arrays, covers_rest=True, y_format=op.options.get("output_format")
    )
    results = zip(h.inputs("h").values(), op.output_types.values(), strict=True)
    return [reshape(array, kind.shape) for array, kind in results]
