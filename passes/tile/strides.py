"""Carries the strides of @main's arguments and of slices to their kernels. No schedule knows of strides."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from math import gcd
from typing import NamedTuple, TypeAlias

from iree.compiler import ir

from tilegate.dialect import graph, tile
from tilegate.dialect.ir.ops import (
    MAIN,
    body_of,
    error_at,
    find,
    name_of,
    symbol,
    symbol_name,
    to_attribute,
    users,
)
from tilegate.dialect.ir.types import ArrayType, dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.alignment import aligned_run
from tilegate.dialect.tile.layout import SmemLayout
from tilegate.dialect.tile.strides import Strides, stride_symbol, strided_arguments
from tilegate.dialect.tile.types import MemoryType
from tilegate.passes.manager import compiler_pass

Layouts: TypeAlias = tuple[tuple[int, Strides], ...]
"""A kernel's strided buffers, by their places among its arguments."""


class Use(NamedTuple):
    op: ir.OpView
    place: int


class View(NamedTuple):
    """How a kernel sees a strided argument."""

    strides: Strides
    symbols: list[str]
    """Or numbers, for a slice."""


@compiler_pass("propagate-strides")
def propagate_strides(module: ir.OpView, target: Target) -> None:
    """Let kernels address strided arguments in place. One that some kernel cannot follow is copied."""
    main = symbol(module, MAIN)
    arguments, slices = strided_arguments(main), find(main, graph.Columns)
    if not (arguments or slices):
        return
    views: dict[tile.Launch, dict[int, View]] = {launch: {} for launch in find(main, tile.Launch)}
    for argument, strides in arguments.items():
        seen = {use: _as_seen_by(use, ArrayType.of(argument), strides) for use in _uses(argument)}
        obstacles = [use for use, view in seen.items() if view is None]
        for use, view in seen.items():
            if view and not obstacles:
                views[use.op][use.place] = View(view, [stride_symbol(argument, a) for a in strides.axes])
        for launch, place in (use for use in obstacles if isinstance(use.op, tile.Launch)):
            _explain(launch.function, place, "is copied if it is strided, as this kernel needs it row-major")
    for op in slices:
        whole, strides = ArrayType.of(op.source), Strides((0,), op.ALIGNMENT, start=op.first)
        pitch = whole.extent(1) * whole.dtype.bytes // op.ALIGNMENT
        for use in _uses(op.result):
            if (view := _as_seen_by(use, ArrayType.of(op.result), strides)) is None:
                raise error_at(use.op, f"operand {use.place} is a slice, but is needed row-major")
            views[use.op][use.place] = View(view, [str(pitch)])

    variants: dict[str, dict[Layouts, list[tile.Launch]]] = {}
    for launch, own in views.items():
        layouts = tuple((place, own[place].strides) for place in sorted(own))
        variants.setdefault(launch.kernel, {}).setdefault(layouts, []).append(launch)
        if own:
            launch.strides = [name for place in sorted(own) for name in own[place].symbols]
    for name, launches in variants.items():
        original = symbol(module, name)
        kernels = [original, *(_copy_of(original, module) for _ in range(len(launches) - 1))]
        for kernel, (layouts, group) in zip(kernels, launches.items(), strict=True):
            _retype(kernel, layouts)
            for launch in group:
                launch.kernel = ir.FlatSymbolRefAttr.get(symbol_name(kernel))


def _uses(array: ir.Value) -> Iterator[Use]:
    """Whatever touches this memory, under any shape and after any update."""
    for use in array.uses:
        op = use.owner.opview
        if isinstance(op, graph.Reshape):
            yield from _uses(op.result)
        elif name_of(op) != "func.return":
            yield Use(op, use.operand_number)
            if isinstance(op, tile.Launch) and (result := use.operand_number - op.first_updated) >= 0:
                yield from _uses(op.results[result])


def _as_seen_by(use: Use, argument: ArrayType, strides: Strides) -> Strides | None:
    if not isinstance(use.op, tile.Launch):
        return None
    seen = strides.reshaped(argument, ArrayType.of(use.op.operands[use.place]))
    buffer = body_of(use.op.function).arguments[use.place]
    return seen if seen and all(_can_follow(access, seen) for access in users(buffer)) else None


def _can_follow(access: ir.OpView, strides: Strides) -> bool:
    if not isinstance(access, tile.Window):
        return isinstance(access, tile.Read | tile.Extent)
    if access.runs_along(strides.paged_axis):
        return False
    if not any(isinstance(op, tile.Copy) and op.channel is not None for op in users(access.result)):
        return True
    # A producer has no registers to spare for narrower copies, or for doing TMA's work.
    vector = gcd(aligned_run(access) * dtype_of(access.buffer).bytes, SmemLayout.VECTOR_BYTES)
    return strides.alignment >= vector and (strides.paged_axis is None or access.gathered_rows is not None)


def _copy_of(kernel: ir.OpView, module: ir.OpView) -> ir.OpView:
    taken = set(map(symbol_name, tile.kernels(module)))
    names = (f"{symbol_name(kernel)}_{number}" for number in count(1))
    copy = kernel.clone(ip=ir.InsertionPoint(symbol(module, MAIN)))
    copy.attributes["sym_name"] = to_attribute(next(name for name in names if name not in taken))
    return copy


def _retype(kernel: ir.OpView, layouts: Layouts) -> None:
    buffers = body_of(kernel).arguments
    for place, strides in layouts:
        buffers[place].set_type(replace(MemoryType.of(buffers[place]), strides=strides).mlir)
        _explain(kernel, place, f"is strided, and used in place at an alignment of {strides.alignment} bytes")
    kernel.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get([b.type for b in buffers], []))


def _explain(kernel: ir.OpView, place: int, verdict: str) -> None:
    facts = tile.kernel_facts(kernel)
    reasons = [*facts.get("why", ()), f"{facts['buffers'][place]} {verdict}"]
    tile.record_facts(kernel, why=list(dict.fromkeys(reasons)))
