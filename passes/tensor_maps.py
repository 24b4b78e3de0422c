"""Has each block write the tensor copy engine's descriptors, as IREE cannot pass one by value."""

from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.core import body_of, find, replace
from tilegate.dialect.dtypes import i8
from tilegate.dialect.layout import ROWS
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import DescribeTensor, SharedView
from tilegate.dialect.types import ArrayType
from tilegate.passes.manager import compiler_pass


class TensorMap(NamedTuple):
    buffer: ir.Value
    row_axis: int
    box: tuple[int, int]
    swizzle_bytes: int
    is_ragged: bool


@compiler_pass("describe-tensors")
def describe_tensors(module: ir.OpView, target: Target) -> None:
    """Start each kernel by writing the tensor maps of its copies into a workspace of its own."""
    for launch in find(module, tile.Launch):
        maps: list[TensorMap] = []
        for copy in find(launch.function, tile.Copy):
            if copy.engine == "tensor":
                needed = _map_for(copy)
                maps += [] if needed in maps else [needed]
                copy.tensor_map = maps.index(needed)
        if not maps:
            continue
        kernel = launch.function
        # The spare map's worth of bytes lets a block align its share.
        workspace = _add_result(launch, ArrayType((launch.grid, (len(maps) + 1) * DescribeTensor.bytes), i8))
        with ir.InsertionPoint.at_block_begin(body_of(kernel)), kernel.location:
            for index, tensor_map in enumerate(maps):
                fields = tensor_map._asdict()
                DescribeTensor.build([workspace, fields.pop("buffer")], index=index, **fields)


def _map_for(copy: tile.Copy) -> TensorMap:
    window, view = copy.window, SharedView.of(copy.shared)
    layout = view.allocation.layout
    box = (view.shape[ROWS] // copy.sharers if window.gathered_rows is None else 1, layout.panel_columns)
    return TensorMap(window.buffer, window.row_axis or 0, box, layout.swizzle_bytes, window.stop is not None)


def _add_result(launch: tile.Launch, array: ArrayType) -> ir.Value:
    kernel, facts = launch.function, tile.kernel_facts(launch.function)
    argument = body_of(kernel).add_argument(array.buffer, kernel.location)
    signature = ir.FunctionType.get([value.type for value in body_of(kernel).arguments], [])
    kernel.attributes["function_type"] = ir.TypeAttr.get(signature)
    tile.record_facts(kernel, buffers=[*facts["buffers"], "tensor_maps"], outputs=facts["outputs"] + 1)
    with ir.InsertionPoint(launch), launch.location:
        results = [*(result.type for result in launch.results), array.mlir]
        wider = tile.Launch.build(
            launch.operands,
            results,
            kernel=launch.attributes["kernel"],
            blocks=launch.blocks,
            updates=launch.updates or None,
        )
    replace(launch, list(wider.results)[:-1])
    return argument
