"""The text of `Module.explain()`: each launch, and the decisions behind it."""

from collections.abc import Iterator, Sequence

from tilegate.dialect import tile
from tilegate.dialect.locations import source_lines
from tilegate.runtime.plan import Array, Dispatch, Plan
from tilegate.runtime.spec import describe


def explain(plan: Plan, launches: Sequence[tile.Launch]) -> str:
    outputs = [describe(output.shape, plan.buffers[output.buffer].dtype) for output in plan.outputs]
    lines = [f"target: {plan.target}", f"inputs: {_arrays(plan.inputs)}", f"outputs: {', '.join(outputs)}"]
    for number, (dispatch, launch) in enumerate(zip(plan.dispatches, launches, strict=True), start=1):
        place = "".join(f" ({line})" for line in source_lines(launch.location)[-1:])
        lines += ["", f"launch {number}: {dispatch.kernel}{place}"]
        lines += [f"  {label}: {text}" for label, text in _decisions(plan, dispatch, launch)]
    lines += ["", "workspace:" if plan.temporaries else "workspace: none"]
    lines += [f"  {_arrays([temporary])}" for temporary in plan.temporaries]
    return "\n".join(lines)


def _decisions(plan: Plan, dispatch: Dispatch, launch: tile.Launch) -> Iterator[tuple[str, object]]:
    facts = tile.kernel_facts(launch.function)
    if "schedule" in facts:
        yield "schedule", facts["schedule"]
    yield from (("why", reason) for reason in facts.get("why", ()))
    if facts.get("tiling"):
        yield "tiling", ", ".join(f"{key} = {value}" for key, value in facts["tiling"].items())
    yield "blocks", dispatch.blocks
    if "threads" in facts:
        yield "threads", dispatch.threads
    yield from (("role", role) for role in facts.get("roles", ()))
    if "shared_bytes" in facts:
        yield "shared memory", f"{dispatch.shared_bytes} bytes"
    yield from (("  holds", part) for part in facts.get("memory", ()))
    yield from (("through shared memory", change) for change in facts.get("conversions", ()))
    names = [plan.buffers[number].name for number in dispatch.buffers]
    yield "reads", ", ".join(names[: len(launch.operands)]) or "nothing"
    yield "writes", ", ".join(names[-len(launch.results) :])


def _arrays(arrays: Sequence[Array]) -> str:
    return ", ".join(f"{array.name} {describe(array.shape, array.dtype)}" for array in arrays)
