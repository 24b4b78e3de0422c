"""Kernels, their launches, and what a block knows of its place."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import (
    MAIN,
    Attribute,
    Op,
    body_of,
    find,
    from_attribute,
    name_of,
    parent_of,
    require,
    symbol,
    to_attribute,
)
from tilegate.dialect.ir.types import ArrayType, remembered
from tilegate.dialect.tile.types import MemoryType

KERNEL_ATTRIBUTE = "tile.kernel"
TENSOR_MAPS = "tensor_maps"
"""The name of the array that a kernel writes as it starts, while the one before it may still run."""


def kernels(module: ir.OpView) -> list[ir.OpView]:
    """The module's kernels, before or after they are lowered."""
    return [op for op in body_of(module).operations if KERNEL_ATTRIBUTE in op.attributes]


def kernel_facts(kernel: ir.OpView) -> dict[str, Any]:
    """What is known of a kernel; it stays on the function through lowering.

    From the schedule: `warps` of a block, blocks in a `cluster`, `buffers` (the arguments' names),
    `outputs` (how many of the last ones it writes), `schedule`, `tiling` and `why`. Derived: `threads`,
    `smem_bytes`, the places of the `settled` buffers that no launch writes,
    and notes on its `roles`, its `memory` and its `conversions` of layout. Once it is lowered: the formulas
    of its `host_scalars` and of the `passed_maps` that it can take by value, and `may_follow_anything`.
    """
    return dict(_facts_in(kernel.attributes[KERNEL_ATTRIBUTE]))


_facts_in = remembered(from_attribute)


def cluster_size(op: ir.OpView) -> int:
    """How many neighbouring blocks of the kernel around `op` run together."""
    return (
        int(kernel_facts(op).get("cluster", 1))
        if KERNEL_ATTRIBUTE in op.attributes
        else cluster_size(parent_of(op))
    )


def record_facts(kernel: ir.OpView, **facts: Any) -> None:
    known = kernel_facts(kernel) if KERNEL_ATTRIBUTE in kernel.attributes else {}
    kernel.attributes[KERNEL_ATTRIBUTE] = to_attribute(known | facts)


class Launch(Op, name="tile.launch"):
    """Runs `blocks` blocks of a kernel on the operands followed by the uninitialised results.

    The last `updates` operands are written in place, and come back as the first results.
    A lowered kernel takes one pointer per array, and then its `constants` and its host scalars as i32s.
    """

    kernel = Attribute[str]()
    blocks = Attribute[str]()
    updates = Attribute[int](0)
    # derived
    strides = Attribute[list[str]]([])
    """A symbol for each strided axis of the kernel's buffers, in order."""

    @property
    def is_pure(self) -> bool:  # type: ignore[override]
        return not self.updates

    @property
    def first_updated(self) -> int:
        return len(self.operands) - self.updates

    @property
    def updated(self) -> dict[ir.Value, ir.Value]:
        """For each result that is an operand's memory, that operand."""
        return dict(zip(self.results, list(self.operands)[self.first_updated :], strict=False))

    @property
    def fresh(self) -> list[ir.Value]:
        return list(self.results)[self.updates :]

    @property
    def grid(self) -> sizes.Size:
        return sizes.parse(self.blocks)

    @property
    def arrays(self) -> list[ir.Value]:
        return [*self.operands, *self.fresh]

    @property
    def constants(self) -> list[sizes.Size]:
        """Every dynamic extent of the arrays, and then every stride."""
        extents = [size for array in self.arrays for size in ArrayType.of(array).formulas]
        return [*extents, *map(sizes.parse, self.strides)]

    @property
    def function(self) -> ir.OpView:
        return symbol(parent_of(parent_of(self)), self.kernel)

    def like(self, operands: Sequence[ir.Value], *more_results: ir.Type) -> Launch:
        """Another launch of this kernel and grid, at the insertion point."""
        results = [*(result.type for result in self.results), *more_results]
        return Launch.build(operands, results, **{key: self.attributes[key] for key in self.attributes})

    def check(self) -> None:
        if name_of(function := self.function) == "func.func":
            given = (*(array.type for array in self.arrays),)
            needed = _count_strides(self.kernel, given, (*body_of(function).arguments.types,))
            require(len(self.strides) == needed, f"@{self.kernel} takes {needed} strides, not {self.strides}")


@remembered
def _count_strides(kernel: str, arrays: Sequence[ir.Type], parameters: Sequence[ir.Type]) -> int:
    """Of a kernel, which must take these arrays."""
    buffers = list(map(MemoryType.parse, parameters))
    given = [ArrayType.parse(array).buffer for array in arrays]
    taken = [replace(buffer, strides=None).mlir for buffer in buffers]
    require(given == taken, f"@{kernel} takes {taken}, but is given {given}")
    return sum(len(buffer.strided_axes) for buffer in buffers)


class BlockId(Op, name="tile.block_id"):
    is_pure = True


class BlockCount(Op, name="tile.block_count"):
    is_pure = True


def launches_by_kernel(module: ir.OpView) -> dict[str, list[Launch]]:
    launches: dict[str, list[Launch]] = {}
    for launch in find(symbol(module, MAIN), Launch):
        launches.setdefault(launch.kernel, []).append(launch)
    return launches


class LaunchDependents(Op, name="tile.launch_dependents"):
    """A hint that this block is about to end, so that the next launch should start and prefetch."""
