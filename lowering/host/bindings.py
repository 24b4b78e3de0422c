"""IREE binds few buffers to a GPU kernel, so views of one array count once, and the rest come by address."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from iree.compiler import ir

from tilegate.dialect import tile
from tilegate.dialect.ir.dtypes import i32, i64
from tilegate.dialect.ir.ops import body_of, create, error_at, symbol
from tilegate.lowering.gpu import llvm
from tilegate.lowering.gpu.kernel import MOST_BINDINGS, MOST_CONSTANTS
from tilegate.runtime.plan import Dispatch, Plan


def merge_bindings(module: ir.OpView, plan: Plan) -> Plan:
    dispatches = list(plan.dispatches)
    for name in dict.fromkeys(dispatch.kernel for dispatch in dispatches):
        kernel = symbol(module, name)
        own = _merge_repeated(kernel, [dispatch for dispatch in dispatches if dispatch.kernel == name])
        if len(own[0].buffers) > MOST_BINDINGS or len(own[0].constants) > MOST_CONSTANTS:
            own = _pass_by_address(kernel, _merge_constants(kernel, own))
        llvm.retype(kernel)
        dispatches = [own.pop(0) if dispatch.kernel == name else dispatch for dispatch in dispatches]
    return replace(plan, dispatches=dispatches)


def _merge_repeated(kernel: ir.OpView, dispatches: list[Dispatch]) -> list[Dispatch]:
    """Of the pointers that the kernel reads through."""
    outputs = tile.kernel_facts(kernel)["outputs"]
    kept = _drop_repeats(body_of(kernel), 0, [d.buffers[: len(d.buffers) - outputs] for d in dispatches])
    return [
        replace(d, buffers=[*read, *d.buffers[len(d.buffers) - outputs :]])
        for d, read in zip(dispatches, kept, strict=True)
    ]


def _merge_constants(kernel: ir.OpView, dispatches: list[Dispatch]) -> list[Dispatch]:
    kept = _drop_repeats(body_of(kernel), len(dispatches[0].buffers), [d.constants for d in dispatches])
    return [replace(d, constants=constants) for d, constants in zip(dispatches, kept, strict=True)]


def _drop_repeats(body: ir.Block, start: int, passed: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """`passed` has each dispatch's arguments from `start` on. Those that always repeat another go."""
    given = list(zip(*passed, strict=True))
    kept = list(range(len(given)))
    for place in reversed(range(len(given))):
        if (first := given.index(given[place])) < place:
            body.arguments[start + place].replace_all_uses_with(body.arguments[start + first])
            body.erase_argument(start + place)
            kept.remove(place)
    return [[arguments[place] for place in kept] for arguments in passed]


def _pass_by_address(kernel: ir.OpView, dispatches: list[Dispatch]) -> list[Dispatch]:
    """Replaces the first pointers by two more constants each."""
    body, count = body_of(kernel), len(dispatches[0].buffers)
    excess, sizes = max(count - MOST_BINDINGS, 0), len(dispatches[0].constants)
    if sizes + 2 * excess > MOST_CONSTANTS:
        message = f"this kernel takes {count} arrays and {sizes} sizes, more than IREE passes on a GPU"
        note = f"beyond {MOST_BINDINGS} arrays, each counts as two of at most {MOST_CONSTANTS} sizes"
        raise error_at(kernel, message, note=note, help="split it, or join some of its arrays")
    with ir.InsertionPoint.at_block_begin(body), kernel.location:
        for _ in range(excess):
            halves = [body.add_argument(i32.mlir, kernel.location) for _ in range(2)]
            pointer, address = body.arguments[0], llvm.bitcast(llvm.vector(halves), i64.mlir)
            pointer.replace_all_uses_with(create("llvm.inttoptr", [address], [pointer.type]).result)
            body.erase_argument(0)
    tile.record_facts(kernel, outputs=min(tile.kernel_facts(kernel)["outputs"], MOST_BINDINGS))
    return [replace(d, buffers=d.buffers[excess:], addressed=d.buffers[:excess]) for d in dispatches]
