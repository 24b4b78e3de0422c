"""Gives every tile a layout.

MMAs, reductions and scans anchor layouts, which propagate through element-wise work, loops and
conditions. A tile that comes only from memory, iotas and broadcasts is rematerialized in each
layout that a user wants. What still disagrees gets a `tile.convert`.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, error_at, name_of, parent_of, producer, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.layout import Layout
from tilegate.dialect.tile.types import TileType, is_tile, space_of
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.layout.mma import accumulator_layout
from tilegate.passes.layout.rules import Rules
from tilegate.passes.layout.scopes import roles_in, scopes
from tilegate.passes.manager import compiler_pass

LOOP_BOUNDS = 3
_REARRANGING = (tile.Transpose, tile.Slice, tile.Concatenate, tile.Interleave, tile.Deinterleave, tile.Repack)


@compiler_pass("infer-layouts")
def infer_layouts(module: ir.OpView, target: Target) -> None:
    """Decide which thread holds which element of every tile."""
    for kernel in tile.kernels(module):
        if roles_in(kernel):
            _refuse_tiles_outside_roles(kernel)
    for scope in scopes(module):
        Inference(Rules(scope, target)).run()


def _refuse_tiles_outside_roles(kernel: ir.OpView) -> None:
    shared = [op for op in body_of(kernel).operations if not isinstance(op, tile.Role)]
    for op in (inner for outer in shared for inner in (outer, *walk(outer))):
        if any(map(is_tile, op.results)):
            raise error_at(op, "this tile belongs to no role", help="make it inside the role that uses it")


class Carried(NamedTuple):
    """A tile that stays in the same registers through a loop, a condition or an MMA wait."""

    names: list[ir.Value]
    """The op's result, and a loop's `iter_arg`."""
    sources: list[ir.Value]
    """What it may hold. Converting the first would cost most: in every iteration, or without any change."""


def _carried_by(op: ir.OpView) -> list[Carried]:
    if isinstance(op, tile.MmaWait):
        names, sources = [op.results], [op.operands]
    elif name_of(op) == "scf.for":
        names = [op.results, list(body_of(op).arguments)[1:]]
        sources = [body_of(op).operations[-1].operands, list(op.operands)[LOOP_BOUNDS:]]
    else:
        names = [op.results]
        sources = [block.operations[-1].operands for region in op.regions for block in region.blocks][::-1]
    return [
        Carried([values[index] for values in names], [values[index] for values in sources])
        for index, result in enumerate(op.results)
        if is_tile(result)
    ]


class Inference:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.rematerializable: set[ir.Value] = set()
        self.layouts: dict[ir.Value, Layout] = {}
        self.working: dict[ir.Value, Layout] = {}
        """The layout in which each anchored op computes, by its result."""
        self.provided: dict[tuple[ir.Value, Layout, ir.Block | None], ir.Value] = {}
        self.anchored: list[ir.OpView] = []
        self.carried: list[Carried] = []
        """Inner ones first."""
        for op in walk(rules.scope.op):
            if self._is_rematerializable(op):
                self.rematerializable.add(op.result)
            elif isinstance(op, tile.MmaWait):
                self.carried += _carried_by(op)
            elif name_of(op) == "scf.yield" and op.operation.block == body_of(parent_of(op)):
                self.carried += _carried_by(parent_of(op))
            elif any(map(is_tile, op.results)) and not len(op.regions):
                self.anchored.append(op)

    def run(self) -> None:
        ops = walk(self.rules.scope.op)
        self._pin_async_results()
        while (
            self._propagate_forwards()
            or self._follow_sources()
            or self._follow_users()
            or self._choose_freely()
        ):
            pass
        for value, layout in self.layouts.items():
            value.set_type(replace(TileType.of(value), layout=layout).mlir)
        for op in ops:
            self._provide_operands(op, self._demands(op))
        erase_unused(self.rules.scope.op)

    def _is_rematerializable(self, op: ir.OpView) -> bool:
        if isinstance(op, tile.Load):
            return not op.run
        if isinstance(op, tile.Iota | tile.Broadcast) or name_of(op) == "tensor.splat":
            return True
        follows = tile.is_elementwise(op) or isinstance(op, _REARRANGING)
        return (
            follows
            and is_tile(op.result)
            and all(v in self.rematerializable for v in op.operands if is_tile(v))
        )

    def _pin_async_results(self) -> None:
        """They cannot be converted before their wait, so whatever carries them there takes their layout."""
        for op in self.anchored:
            if isinstance(op, tile.Mma) and op.is_async:
                self._settle(op, accumulator_layout(op, self.rules.scope, self.rules.target))
        while self._follow_sources():
            pass

    def _propagate_forwards(self) -> bool:
        known = len(self.layouts)
        for op in self.anchored:
            if op.result in self.working:
                continue
            offered = next((self.layouts[v] for v in op.operands if v in self.layouts), None)
            is_waiting = (
                isinstance(op, tile.Reduce | tile.Dot)
                and not offered
                and op.source not in self.rematerializable
            )
            if not is_waiting and (working := self.rules.working_layout(op, offered)):
                self._settle(op, working)
        for names, sources in self.carried:
            self._adopt(names, sources[:1])
        return len(self.layouts) > known

    def _follow_sources(self) -> bool:
        return any(self._adopt(names, sources) for names, sources in self.carried)

    def _adopt(self, names: list[ir.Value], sources: list[ir.Value]) -> bool:
        """Gives all `names` the first layout that any of them has, or else any of `sources`."""
        layout = next((self.layouts[value] for value in (*names, *sources) if value in self.layouts), None)
        if layout is None or all(name in self.layouts for name in names):
            return False
        self.layouts.update(dict.fromkeys(names, layout))
        return True

    def _follow_users(self) -> bool:
        """A carried tile that nothing has anchored takes the layout that its first settled user wants."""
        unsettled = {name for names, _ in self.carried for name in names if name not in self.layouts}
        wanted = [
            (operand, layout)
            for op in self.anchored
            if op.result in self.working
            for operand, layout in zip(op.operands, self._demands(op), strict=True)
            if layout
            and is_tile(operand)
            and operand not in self.layouts
            and operand not in self.rematerializable
        ]
        for operand, layout in wanted:
            if operand in unsettled:
                self.layouts[operand] = layout
                return True
        for (result, *_), sources in self.carried:
            if result in self.layouts and (earlier := unsettled.intersection(sources)):
                self.layouts.update(dict.fromkeys(earlier, self.layouts[result]))
                return True
        return self._follow_broadcasts(unsettled) or self._propagate_backwards(wanted)

    def _follow_broadcasts(self, unsettled: set[ir.Value]) -> bool:
        """A carried vector that scales a settled tile is held as that tile's rows or columns need it."""

        @cache
        def carried_behind(value: ir.Value) -> ir.Value | None:
            op = producer(value)
            if value in self.layouts or not (op and is_tile(value) and tile.is_elementwise(op)):
                return value if value in unsettled else None
            return next(filter(None, map(carried_behind, op.operands)), None)

        for op in (op for op in self.anchored if op.result in self.working and tile.is_elementwise(op)):
            for broadcast in map(producer, op.operands):
                if isinstance(broadcast, tile.Broadcast) and (vector := carried_behind(broadcast.source)):
                    (layout,) = filter(None, self.rules.operand_layouts(broadcast, self.working[op.result]))
                    self.layouts[vector] = layout
                    return True
        return False

    def _propagate_backwards(self, wanted: list[tuple[ir.Value, Layout]]) -> bool:
        for operand, layout in wanted:
            definition = producer(operand)
            if definition and (tile.is_elementwise(definition) or isinstance(definition, tile.Transpose)):
                self._settle(definition, self.rules.layout_to_yield(definition, layout))
                return True
        return False

    def _choose_freely(self) -> bool:
        for (result, *_), _ in self.carried:
            if result not in self.layouts:
                self.layouts[result] = self.rules.coalesced(result)
                return True
        return False

    def _settle(self, op: ir.OpView, working: Layout) -> None:
        self.working[op.result] = working
        self.layouts[op.result] = self.rules.result_layout(op, working)

    def _demands(self, op: ir.OpView) -> list[Layout | None]:
        if len(op.results) == 1 and op.result in self.working:
            return list(self.rules.operand_layouts(op, self.working[op.result]))
        if isinstance(op, tile.Scalar):
            return [self.rules.coalesced(op.source)]
        if isinstance(op, tile.Store):
            free = (
                self.rules.coalesced_bytes(op.source)
                if _widens_bytes(op)
                else self.rules.coalesced(op.destination)
            )
            return [self.layouts.get(op.source) or free] * 2
        if isinstance(op, tile.Copy | tile.Prefetch) and op.threads:
            return [Layout.parse(op.threads)]
        if name_of(op) == "scf.for":
            return [None] * LOOP_BOUNDS + [self.layouts.get(result) for result in op.results]
        if isinstance(op, tile.MmaWait) or name_of(op) == "scf.yield":
            results = op.results if isinstance(op, tile.MmaWait) else parent_of(op).results
            return [self.layouts.get(result) for result in results]
        return []

    def _provide_operands(self, op: ir.OpView, layouts: list[Layout | None]) -> None:
        for index, layout in enumerate(layouts):
            operand = op.operands[index]
            gathers = space_of(operand) == "window" and tile.window_of(operand).gathered_rows is not None
            if layout and gathers:
                op.operands[index] = self._rematerialize(producer(operand), layout).result
            elif layout and is_tile(operand):
                op.operands[index] = self._provide(operand, layout, op)

    def _provide(self, value: ir.Value, layout: Layout, user: ir.OpView) -> ir.Value:
        """`value` in `layout`, ready before `user`."""
        if value in self.rematerializable:
            if (value, layout, None) not in self.provided:
                op = producer(value)
                working = self.rules.layout_to_yield(op, layout)
                copy = self._rematerialize(op, working).result
                copy.set_type(replace(TileType.of(value), layout=self.rules.result_layout(op, working)).mlir)
                self.provided[value, layout, None] = copy
            value = self.provided[value, layout, None]
        if TileType.of(value).layout == layout:
            return value
        key = (value, layout, user.operation.block)
        if key not in self.provided or not producer(self.provided[key]).is_before_in_block(user):  # type: ignore[union-attr]
            with ir.InsertionPoint(user), user.location:
                converted = replace(TileType.of(value), layout=layout).mlir
                self.provided[key] = tile.Convert.build([value], [converted]).result
        return self.provided[key]

    def _rematerialize(self, op: ir.OpView, working: Layout) -> ir.OpView:
        """A copy of `op` in its place, so that a load still reads at the same moment."""
        copy = op.clone(ip=ir.InsertionPoint(op))
        self._provide_operands(copy, list(self.rules.operand_layouts(op, working)))
        return copy


def _widens_bytes(store: tile.Store) -> bool:
    """Whether it stores into shared memory what it loads as bytes."""
    op = producer(store.source)
    while op is not None and tile.is_elementwise(op):
        op = producer(op.operands[0])
    reads_bytes = (
        isinstance(op, tile.Load) and space_of(op.source) == "window" and dtype_of(op.source).bits == 8
    )
    return reads_bytes and space_of(store.destination) == "smem"
