"""The launches of an MoE layer, and GEMVs that do the same work pair by pair."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.ir.dtypes import f16
from tilegate.dialect.ir.ops import producer
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.kernels.gemm import CombiningGemv, Gemv, GroupedGemm, RoutingGemv
from tilegate.dialect.kernels.kernel import KernelOp
from tilegate.dialect.kernels.routing import Combine, SortByExpert
from tilegate.passes.kernels.decompose.quantization import quantize_rows
from tilegate.passes.kernels.variants import results_of


class Experts(NamedTuple):
    sort: SortByExpert
    up: GroupedGemm
    down: GroupedGemm
    shared: list[GroupedGemm]
    """The two GEMMs of the shared expert, if there is one."""
    combine: Combine

    @staticmethod
    def of(combine: Combine) -> Experts | None:
        """None if a launch lies between the two GEMMs, as one that finds the scales of whole rows does."""
        routed = _gemms_behind(combine.inputs["rows"])
        shared = _gemms_behind(combine.inputs["shared"]) if "shared" in combine.names else []
        if routed is None or shared is None:
            return None
        up, down = routed
        return Experts(cast(SortByExpert, producer(up.inputs["groups"])), up, down, shared, combine)

    @property
    def gemms(self) -> list[GroupedGemm]:
        return [self.up, self.down, *self.shared]

    @property
    def tokens(self) -> Size:
        return self.combine.input_types["row_of_pair"].shape[0]


def _gemms_behind(y: ir.Value) -> list[GroupedGemm] | None:
    down = producer(y)
    up = producer(down.inputs["x"]) if isinstance(down, GroupedGemm) else None
    return [up, down] if isinstance(up, GroupedGemm) and isinstance(down, GroupedGemm) else None


class ExpertGemvs:
    """Emits them at the insertion point: `activate`, and later `combine`. What f16 cannot hold is in f32."""

    def __init__(
        self,
        experts: Experts,
        suffix: str,
        why: str,
        only_if: str | None,
        most_tokens: int | None = None,
        overflows: ir.Value | None = None,
    ) -> None:
        self.experts, self.suffix, self.why, self.most_tokens = experts, suffix, why, most_tokens
        self.options = {"only_if": only_if, "tiling": None}
        self.inputs = {"overflows": overflows} if overflows else {}
        self.offset = {"expert_offset": experts.sort.options["expert_offset"]}

    def activate(self, route: KernelOp | None = None) -> dict[str, ir.Value]:
        """The inputs of `combine` that it makes. It does the work of `route` too."""
        sort, up = self.experts.sort, self.experts.up
        inputs, options = self._inputs(up), self._options(up) | self.offset
        if route is None:
            ids = reshape(sort.inputs["ids"], (self.experts.tokens, up.top_k))
            return self._hidden(up, Gemv.apply(inputs | sort.inputs, **options).result) | {"ids": ids}
        ranked = {"logits": route.inputs["logits"], "router_bias": route.inputs.get("bias")}
        options["why"] += ["it also chooses the experts, which saves that launch"]
        results = results_of(RoutingGemv.apply({**inputs, **ranked}, **route.options | options))
        return self._hidden(up, results.pop("y")) | results

    def shared(self) -> dict[str, ir.Value]:
        """The same for the shared expert."""
        if not self.experts.shared:
            return {}
        up, down = self.experts.shared
        hidden = self._hidden(up, Gemv.apply(self._inputs(up), **self._options(up)).result)
        return {"shared": Gemv.apply(self._inputs(down) | hidden, **self._options(down)).result}

    def combine(self, inputs: Mapping[str, ir.Value]) -> CombiningGemv:
        down, combine = self.experts.down, self.experts.combine
        given = {name: array for name, array in combine.inputs.items() if name not in ("rows", "row_of_pair")}
        options = self._options(down) | self.offset
        options |= {"epilogue": combine.epilogue, "y_dtype": None}
        options["why"] += ["it also sums each token's experts", *combine.why]
        return CombiningGemv.apply({**self._inputs(down), **given, **inputs}, **options)

    def _hidden(self, up: GroupedGemm, y: ir.Value) -> dict[str, ir.Value]:
        """As the next GEMV's x. No block has all columns that share a scale, so quantising is a launch."""
        return quantize_rows(y, up.y_format, only_if=self.options["only_if"]).inputs("x")

    def _inputs(self, op: GroupedGemm) -> dict[str, ir.Value]:
        return {k: array for k, array in op.inputs.items() if k not in ("groups", "route_map")} | self.inputs

    def _options(self, op: GroupedGemm) -> dict[str, Any]:
        return op.options | self.options | {
            "label": f"{op.label}_{self.suffix}",
            "most_rows": self.most_tokens and self.most_tokens * op.top_k,
            "y_format": None,
            "y_dtype": "f32" if op.dtype == f16.name or op.y_format else None,
            "why": [self.why, *op.why],
        }  # fmt: skip
