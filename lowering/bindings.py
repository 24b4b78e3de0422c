"""IREE binds few buffers to a GPU kernel, so views of one array must not count more than once."""

from dataclasses import replace

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.core import body_of, symbol
from tilegate.lowering.gpu.llvm import function_type
from tilegate.runtime.plan import Plan


def merge_repeated_buffers(module: ir.OpView, plan: Plan) -> Plan:
    """Drop each pointer that a kernel reads through if, in all its dispatches, it repeats an earlier one."""
    kept: dict[str, list[int]] = {}
    for name in {dispatch.kernel for dispatch in plan.dispatches}:
        kernel = symbol(module, name)
        body = body_of(kernel)
        given = list(zip(*(d.buffers for d in plan.dispatches if d.kernel == name), strict=True))
        kept[name] = list(range(len(given)))
        for place in reversed(range(len(given) - tile.kernel_facts(kernel)["outputs"])):
            if (first := given.index(given[place])) < place:
                body.arguments[place].replace_all_uses_with(body.arguments[first])
                body.erase_argument(place)
                kept[name].remove(place)
        kernel.attributes["function_type"] = function_type([argument.type for argument in body.arguments])
    dispatches = [replace(d, buffers=[d.buffers[place] for place in kept[d.kernel]]) for d in plan.dispatches]
    return replace(plan, dispatches=dispatches)
