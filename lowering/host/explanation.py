"""The text of `Module.explain()`: each launch, and the decisions behind it."""

from collections.abc import Iterator, Sequence

from tilegate.dialect import graph, tile
from tilegate.dialect.ir.locations import layer_of, source_lines
from tilegate.runtime.plan import Array, Dispatch, Plan
from tilegate.runtime.spec import describe


def explain(plan: Plan, steps: Sequence[tile.Launch | graph.Call], left: Sequence[str]) -> str:
    buffers, dispatches, calls = plan.buffers, iter(plan.dispatches), iter(plan.calls)
    outputs = [describe(output.shape, buffers[output.buffer].dtype) for output in plan.outputs]
    lines = [f"target: {plan.target}", f"inputs: {_arrays(plan.inputs)}", f"outputs: {', '.join(outputs)}"]
    if plan.weights:
        lines += [f"weights: {len(plan.weights)} arrays of {sum(int(w.bytes) for w in plan.weights)} bytes"]
    if functions := dict.fromkeys(call.function for call in plan.calls):
        lines += [f"left to IREE's code generator: {', '.join(functions)}"]
    lines += [f"stays as it is: {layers}" for layers in left]
    lines += [f"only where: {condition.text}" for condition in plan.conditions]
    lines += [f"checks: the indices at {check.place.rpartition('/')[2]}" for check in plan.checks]
    first_uses: dict[str, int] = {}
    for number, step in enumerate(steps, start=1):
        facts: list[tuple[str, object]]
        if isinstance(step, graph.Call):
            name, used, facts = step.callee, next(calls).buffers, [("compiled by", "IREE's code generator")]
        else:
            dispatch = next(dispatches)
            name, used, facts = step.kernel, dispatch.buffers, list(_decisions(dispatch, step))
        if first_uses.setdefault(name, number) != number:
            facts = [("code", f"that of launch {first_uses[name]}")]
        if layer := layer_of(step.location):
            facts.insert(0, ("layer", layer))
        names = [buffers[buffer].name for buffer in used]
        facts += [("reads", ", ".join(names[: len(step.operands)]) or "nothing")]
        facts += [("writes", ", ".join(names[-len(step.results) :]))]
        place = "".join(f" ({line})" for line in source_lines(step.location)[-1:])
        lines += ["", f"launch {number}: {name}{place}", *(f"  {label}: {text}" for label, text in facts)]
    lines += ["", "workspace:" if plan.slots else "workspace: none"]
    for slot in plan.slots:
        lines += ["  " + ", or ".join(dict.fromkeys(_arrays([buffers[buffer]]) for buffer in slot))]
    return "\n".join(lines)


def _decisions(dispatch: Dispatch, launch: tile.Launch) -> Iterator[tuple[str, object]]:
    facts = tile.kernel_facts(launch.function)
    if "schedule" in facts:
        yield "schedule", facts["schedule"]
    yield from (("why", reason) for reason in facts.get("why", ()))
    if facts.get("tiling"):
        yield "tiling", ", ".join(f"{key} = {value}" for key, value in facts["tiling"].items())
    yield "blocks", launch.grid
    if "threads" in facts:
        yield "threads", dispatch.threads
    yield from (("role", role) for role in facts.get("roles", ()))
    if "smem_bytes" in facts:
        yield "shared memory", f"{dispatch.shared_bytes} bytes"
    yield from (("  holds", part) for part in facts.get("memory", ()))
    yield from (("through shared memory", change) for change in facts.get("conversions", ()))


def _arrays(arrays: Sequence[Array]) -> str:
    return ", ".join(f"{array.name} {describe(array.shape, array.dtype)}" for array in arrays)
