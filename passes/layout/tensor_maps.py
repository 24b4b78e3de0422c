"""Finds a kernel's tensor maps, TMA's descriptors. Blocks need room for theirs, as IREE cannot pass one."""

from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i8
from tilegate.dialect.ir.ops import body_of, find, replace
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import MakeTensorMap, SmemView
from tilegate.dialect.tile.layout import ROWS
from tilegate.dialect.tile.values import Value
from tilegate.passes.manager import compiler_pass


class TensorMap(NamedTuple):
    buffer: ir.Value
    row_axis: int
    box: tuple[int, int]
    swizzle_bytes: int
    is_ragged: bool
    l2_promotion: bool | None
    packing: tile.PackedRing | None
    """If that cuts off the end of its box."""


@compiler_pass("describe-tensors")
def describe_tensors(module: ir.OpView, target: Target) -> None:
    """Start each kernel by writing the tensor maps of its copies into a workspace of its own."""
    for group in tile.launches_by_kernel(module).values():
        kernel = group[0].function
        maps: dict[TensorMap, int] = {}
        for copy in find(kernel, tile.Copy):
            if copy.engine == "tma":
                copy.tensor_map = maps.setdefault(_map_for(copy), len(maps))
        if not maps:
            continue
        # The spare map's worth of bytes lets a block align its share.
        workspace = _add_result(group, (len(maps) + 1) * MakeTensorMap.bytes)
        first = body_of(kernel).operations[0]
        for tensor_map, index in maps.items():
            fields = tensor_map._asdict()
            operands, packing = [workspace, fields.pop("buffer")], fields.pop("packing")
            with ir.InsertionPoint(packing or first), kernel.location:
                if packing:
                    operands.append((Value(packing.rows) - (packing.choices[-1] - tensor_map.box[ROWS])).ir)
                MakeTensorMap.build(operands, index=index, **fields)


def _map_for(copy: tile.Copy) -> TensorMap:
    window, view = copy.window, SmemView.of(copy.shared)
    layout = view.allocation.layout
    box = (
        view.shape[ROWS] // copy.multicast_blocks if window.gathered_rows is None else 1,
        layout.panel_columns,
    )
    is_ragged, packing = window.stop is not None, view.packing if view.loses_rows else None
    form = window.row_axis or 0, box, layout.swizzle_bytes, is_ragged
    return TensorMap(window.buffer, *form, copy.l2_promotion or None, packing)


def _add_result(launches: list[tile.Launch], block_bytes: int) -> ir.Value:
    kernel, facts = launches[0].function, tile.kernel_facts(launches[0].function)
    arrays = [ArrayType((launch.grid, block_bytes), i8) for launch in launches]
    argument = body_of(kernel).add_argument(arrays[0].buffer, kernel.location)
    signature = ir.FunctionType.get([value.type for value in body_of(kernel).arguments], [])
    kernel.attributes["function_type"] = ir.TypeAttr.get(signature)
    tile.record_facts(kernel, buffers=[*facts["buffers"], tile.TENSOR_MAPS], outputs=facts["outputs"] + 1)
    for launch, array in zip(launches, arrays, strict=True):
        with ir.InsertionPoint(launch), launch.location:
            replace(launch, list(launch.like(launch.operands, array.mlir).results)[:-1])
    return argument
