"""Each kernel: its decisions, and what the pictures of its roles and its memory show."""

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from tilegate.compiler.report.history import History
from tilegate.compiler.report.layouts import describe_layouts
from tilegate.compiler.report.lineage import line_of
from tilegate.compiler.report.resources import resources_of
from tilegate.dialect import tile
from tilegate.dialect.ir.ops import body_of, find, name_of, producer, symbol_name, walk
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile.layout import COLUMNS
from tilegate.dialect.tile.types import shape_of, space_of
from tilegate.passes.layout.scopes import scopes_in
from tilegate.runtime.plan import Plan
from tilegate.runtime.spec import describe

Facts = dict[str, Any]

_PLAIN_STEPS = (tile.MmaWait, tile.Barrier, tile.Reduce, tile.Dot, tile.Scan, tile.TmemMma, tile.TmemLoad)


def describe_kernels(plan: Plan, history: History, target: Target) -> list[Facts]:
    """Ours, and then the functions that IREE compiles."""
    dispatches = {dispatch.kernel: dispatch for dispatch in plan.dispatches}
    resources = resources_of({name: history.listings[name] for name in dispatches}, target)
    finished = history.module_at("hal")
    decisions = {
        symbol_name(op): tile.kernel_facts(op)
        for op in walk(finished)
        if tile.KERNEL_ATTRIBUTE in op.attributes
    }
    pictures = _pictures(history.module_at("layout"), target) if "layout" in history.stages else {}
    ours = [
        {key: decisions[name].get(key) for key in ("schedule", "why", "tiling", "conversions")}
        | {"name": name, "threads": dispatch.threads, "smemBytes": dispatch.shared_bytes}
        | {"resources": resources[name], **pictures.get(name, {})}
        for name, dispatch in dispatches.items()
    ]
    functions = dict.fromkeys(call.function for call in plan.calls)
    return ours + [{"name": name, "isCall": True} for name in functions]


def _pictures(module: ir.OpView, target: Target) -> dict[str, Facts]:
    with module.context:
        return {
            symbol_name(kernel): {
                "memory": list(_memory(kernel)),
                "channels": [{"label": op.label, "slots": op.slots} for op in find(kernel, tile.Channel)],
                "operandBits": sorted(set(_operand_bits(kernel))),
                **_roles(kernel, target.lanes),
            }
            for kernel in tile.kernels(module)
            if target.is_gpu
        }


def _roles(kernel: ir.OpView, lanes: int) -> Facts:
    """Roles take a block's threads in their order, and each warpgroup has tiles of its own."""
    roles, layouts, first = [], [], 0
    for scope in scopes_in(kernel):
        label, threads = scope.op.label if scope.is_role else "all warps", scope.warps * lanes
        starts = [first + warpgroup * threads for warpgroup in range(scope.warpgroups)]
        roles.append(
            {"label": label, "threads": [first, starts[-1] + threads - 1], "steps": _steps(body_of(scope.op))}
            | {"warps": scope.warpgroups * scope.warps, "registers": scope.is_role and scope.op.registers}
        )
        layouts += [layout | {"role": label, "starts": starts} for layout in describe_layouts(scope.op)]
        first = starts[-1] + threads
    return {"roles": roles, "layouts": sorted(layouts, key=lambda layout: not layout["isMma"])}


def _operand_bits(kernel: ir.OpView) -> Iterator[int]:
    """Of each MMA. An operand of integers holds two FP4 numbers to a byte."""
    for op in [*find(kernel, tile.Mma), *find(kernel, tile.TmemMma)]:
        yield dtype_of(op.lhs).bits if dtype_of(op.lhs).is_float else 4


def _memory(kernel: ir.OpView) -> Iterator[Facts]:
    for op in walk(kernel):
        if isinstance(op, tile.SmemAlloc):
            swizzle = f", {op.swizzle_bytes}-byte swizzle" if op.swizzle_bytes else ""
            label, slots, holds = op.label, op.slots, _type_of(op.result) + swizzle
        elif isinstance(op, tile.Channel):
            label, slots, holds = op.label, 1, f"{2 * op.slots} barriers"
        elif isinstance(op, tile.MakeTensorMap):
            label, slots, holds = f"tensor map {op.index}", 1, f"boxes of {op.box}"
        elif isinstance(op, tile.TmemReserve):
            label, slots, holds = "tmem", 1, "its address"
        else:
            continue
        place = {"offset": op.offset, "bytes": op.bytes, "line": line_of(op)}
        yield {"label": label, "slots": slots, "holds": holds, **place}


def _steps(block: ir.Block) -> list[Facts]:
    """The ops that move data, multiply or wait, within their loops and conditions. Repeats are counted."""
    steps: list[Facts] = []
    for op in block.operations:
        if op.regions:
            for kind, region in zip((name_of(op).removeprefix("scf."), "else"), op.regions, strict=False):
                if inner := [step for body in region.blocks for step in _steps(body)]:
                    steps.append({"kind": kind, "line": line_of(op), "steps": inner})
        elif described := _step(op):
            kind, subject = described
            if steps and (steps[-1]["kind"], steps[-1].get("subject")) == described:
                steps[-1]["count"] += 1
            else:
                steps.append({"kind": kind, "subject": subject, "count": 1, "line": line_of(op)})
    return steps


def _step(op: ir.OpView) -> tuple[str, str] | None:
    kind = name_of(op).removeprefix("tile.")
    if isinstance(op, tile.ChannelOp):
        return kind, producer(op.channel).label  # type: ignore[union-attr]
    if isinstance(op, tile.Copy):
        return kind, f"{_label(op.source)} → {_label(op.destination)}"
    if isinstance(op, tile.Load | tile.Store):
        return kind, _label(op.source if isinstance(op, tile.Load) else op.destination)
    if isinstance(op, tile.Mma):
        return kind, "×".join(map(str, (*shape_of(op.result), shape_of(op.lhs)[COLUMNS])))  # noqa: RUF001
    return (kind, "") if isinstance(op, _PLAIN_STEPS) else None


def _label(memory: ir.Value) -> str:
    if space_of(memory) == "smem":
        return tile.SmemView.of(memory).allocation.label
    buffer = ir.BlockArgument(tile.window_of(memory).buffer)
    return tile.kernel_facts(buffer.owner.owner)["buffers"][buffer.arg_number]


def _type_of(value: ir.Value) -> str:
    return describe(shape_of(value), dtype_of(value).name)
