"""Turns one GEMM into the launches that its sizes and pins call for."""

from collections.abc import Iterable, Sequence
from itertools import chain

from iree.compiler import ir

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import BY_NAME
from tilegate.dialect.ir.ops import find, replace
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.kernels.gemm import Gemv, GroupedGemm
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.dense_variants import Variant, dense_variants, rows_of_gemv, split_k
from tilegate.passes.kernels.variants import results_of, under, within
from tilegate.passes.kernels.winners import keeps_old_launches
from tilegate.passes.manager import compiler_pass
from tilegate.passes.schedules.gemm.hopper_fp8 import HopperFp8Gemm
from tilegate.passes.schedules.gemm.tiling import FEW_ROWS, split_rule
from tilegate.passes.schedules.schedule import WGMMA_ROWS

MOST_FEW_ROWS = 8192
"""Of all groups together."""
SMALL, STREAMED, IN_FP8 = (FEW_ROWS, FEW_ROWS), (2 * FEW_ROWS, 24), (WGMMA_ROWS, 56)
"""The rows of a tile for few rows, and the most that groups may average. On Hopper, padding costs less than
a busy expert's second tile, and in FP8 less than decoding."""


@compiler_pass("specialize-gemms")
def specialize_gemms(module: ir.OpView, target: Target) -> None:
    """Give each GEMM variants for fewer rows than fill the SMs, or split K where that is pinned."""
    is_frozen = keeps_old_launches(module)
    for op in [op for op in find(module, GroupedGemm) if not isinstance(op, Gemv)]:
        with ir.InsertionPoint(op), op.location:
            if "splits" in op.tiling:
                replace(op, _split_k(op, target).results)
            elif not (op.tiling or op.schedule) and target.is_gpu and BY_NAME[op.dtype].bits == 16:
                variants = None if is_frozen else dense_variants(op, target)
                few = SMALL if is_frozen else _few_rows(op, target)
                replace(op, (_with_few_rows(op, *few) if variants is None else _dense(op, variants)).results)


def _dense(op: GroupedGemm, variants: Sequence[Variant]) -> GroupedGemm:
    """Each variant takes over the results of the one for more rows, and just one of them runs."""
    rows = op.output_types["y"].shape[0]
    ranges = [variant.ranges or [(0, variant.most_rows)] for variant in variants]
    edges = [0, *chain.from_iterable(sorted(chain.from_iterable(ranges))), None]
    last = under(op, _is_in(rows, zip(edges[::2], edges[1::2], strict=True)))
    for variant, own in reversed(list(zip(variants, ranges, strict=True))):
        last = variant.apply(op, results_of(last), only_if=within(op, _is_in(rows, own)))[-1]
    assert last is not None
    return last


def _is_in(rows: Size, ranges: Iterable[tuple[int | None, int | None]]) -> Size:
    guards = (
        (1 - sizes.at_most(rows, after) if after else 1) * (1 if upto is None else sizes.at_most(rows, upto))
        for after, upto in ranges
        if after != upto
    )
    return sizes.any_of(*guards)


def _few_rows(op: GroupedGemm, target: Target) -> tuple[int, int]:
    if "groups" not in op.names or not target.warpgroup_warps:
        return SMALL
    if "w_format" not in op.options:
        return STREAMED
    return SMALL if HopperFp8Gemm(op, target).why_it_cannot_run() else IN_FP8


def _with_few_rows(op: GroupedGemm, tile_rows: int, average: int) -> GroupedGemm:
    """Where groups average so few rows that reading the weights is the work, small tiles do it best.

    The second variant takes over the results of the first, and just one of them runs.
    """
    rows = op.output_types["y"].shape[0] if op.group_rows is None else sizes.parse(op.group_rows)
    is_routed = "groups" in op.names
    most = min(average * op.input_types["w"].extent(0), MOST_FEW_ROWS) if is_routed else average
    is_few = sizes.at_most(rows, most) if most > rows_of_gemv(op) else 0
    many = under(op, 1 - is_few)
    if many and is_few == 0:
        return many
    few = {
        "label": f"{op.label}_few",
        "tiling": {"rows": tile_rows},
        "most_rows": most if is_routed else None,
    }
    return op.like(op.inputs | results_of(many), only_if=within(op, is_few), **few)


def _split_k(op: GroupedGemm, target: Target) -> GroupedGemm:
    pins = op.tiling
    splits = pins.pop("splits")
    split_rule(BY_NAME[op.dtype], target).check(op, "splits", splits)
    options = op.options | {"tiling": pins}
    if splits == 1:
        return GroupedGemm.apply(op.inputs, **options)
    return split_k(op, splits, {}, options, {key: pins[key] for key in pins.keys() & {"rows"}})[-1]
