"""Asks the memory planner whether a tiling fits, by writing the kernel out in a scratch module."""

from typing import Any

from iree.compiler import ir

from tilegate.dialect.ir.ops import MAIN, body_of, create
from tilegate.dialect.kernels import KernelOp
from tilegate.passes.layout.footprint import Footprint, footprint
from tilegate.passes.schedules.schedule import Schedule

_MOST_ANSWERS = 4096
_NO_BEARING = ("label", "only_if", "tiling", "why", "most_rows", "groups", "tiles", "live")
"""Options and routing tables that take no memory in an SM."""
_answers: dict[tuple[object, ...], Footprint] = {}


def footprint_of(op: KernelOp, schedule: Schedule[Any]) -> Footprint:
    """What `schedule`, which has its tiling, would take. Like layers and later passes ask the same again."""
    facts = {name: fact for name, fact in (op.options | schedule.types).items() if name not in _NO_BEARING}
    key = type(schedule), schedule.target.name, repr((facts, schedule.tiling))
    if (answer := _answers.get(key)) is None:
        if len(_answers) >= _MOST_ANSWERS:
            _answers.clear()
        answer = _answers[key] = _plan(op, schedule)
    return answer


def _plan(op: KernelOp, schedule: Schedule[Any]) -> Footprint:
    with op.location:
        module = ir.Module.create().operation.opview
        inputs, outputs = (
            [schedule.types[name].mlir for name in names] for names in (op.names, op.output_types)
        )
        with ir.InsertionPoint(body_of(module)):
            signature = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
            main = create("func.func", regions=1, sym_name=MAIN, function_type=signature)
        with ir.InsertionPoint(body := main.regions[0].blocks.append(*inputs)):
            results = schedule.launch(module, dict(zip(op.names, body.arguments, strict=True)), blocks=1)
            create("func.return", list(results.values()))
        return footprint(module, schedule.target)
