"""Writes each kernel out as a tile program."""

from collections.abc import Hashable
from typing import Any

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import alike, find, likeness
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.tiling_space import TilingSpace
from tilegate.passes.manager import compiler_pass
from tilegate.passes.schedules.schedule import Schedule


@compiler_pass("apply-schedules", removes=[KernelOp])
def apply_schedules(module: ir.OpView, target: Target) -> None:
    """Turn each kernel op into a function on tiles and a launch of it. Equal functions are shared."""
    launches: dict[Hashable, tile.Launch] = {}
    kernels: dict[Hashable, ir.Attribute] = {}
    schedules: dict[KernelOp, Schedule[Any]] = {}
    for like in alike(ops := find(module, KernelOp)):
        schedules |= dict.fromkeys(like, _tiled_schedule(like, target))
    for op, schedule in [(op, schedules[op]) for op in ops]:
        key = likeness(op, but="why")
        with ir.InsertionPoint(op), op.location:
            inputs = {
                name: reshape(op.inputs[array], view.shape, view.dtype)
                for name, (array, view) in schedule.reads().items()
            }
            if key in launches:
                results = _launch_again(launches[key], inputs)
            else:
                facts = {"schedule": op.schedule, "tiling": op.tiling, "why": op.why}
                results = schedule.launch(
                    module, inputs, schedule.blocks() * sizes.parse(op.only_if), **facts
                )
                launches[key] = next(iter(results.values())).owner.opview
                _share_kernel(launches[key], kernels)
            outputs = [reshape(results[name], y.shape, y.dtype) for name, y in op.output_types.items()]
        for result, output in zip(op.results, outputs, strict=True):
            result.replace_all_uses_with(output)
    for op in ops:  # only now, as schedules read the first of their kind
        op.erase()


def _tiled_schedule(like: list[KernelOp], target: Target) -> Schedule[Any]:
    """An edit may have left the tiling illegal, or incomplete."""
    space = TilingSpace(like[0], target)
    tiling = space.best(like[0].tiling)
    for op in like:
        op.tiling = tiling
    return space.schedule.tiled(tiling)


def _share_kernel(launch: tile.Launch, kernels: dict[Hashable, ir.Attribute]) -> None:
    """A function knows no symbol, so ops that differ only in the names of their sizes get equal ones."""
    function, own = launch.function, launch.attributes["kernel"]
    _, body = function.get_asm(use_local_scope=True, assume_verified=True).split("\n", 1)
    key = body, function.attributes["function_type"], str(tile.kernel_facts(function) | {"why": None})
    if (first := kernels.setdefault(key, own)) != own:
        launch.attributes["kernel"] = first
        function.erase()


def _launch_again(first: tile.Launch, inputs: dict[str, ir.Value]) -> dict[str, ir.Value]:
    names = tile.kernel_facts(first.function)["buffers"]
    launch = first.like([inputs[name] for name in names[: len(first.operands)]])
    return dict(zip(names[-len(launch.results) :], launch.results, strict=True))
