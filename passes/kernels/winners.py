"""The attribute `tg.tuned`, which lists the tilings that autotuning found."""

from collections import Counter
from typing import NotRequired, TypedDict

from iree.compiler import ir

from tilegate.dialect.ir.ops import TUNED_ATTRIBUTE, find, from_attribute
from tilegate.dialect.kernels import KernelOp

Launch = tuple[str, int]
"""A label, and how many launches before this one have it. Launches of other kinds may come and go."""
SPLIT = "split_constant"
"""The entry of a winner that holds for no launch, but for all splits of the kind that its label names."""


class Winner(TypedDict):
    label: str
    occurrence: int
    tiling: dict[str, int]
    why: str
    kernel: NotRequired[int]
    """The launch's number, in a graph of release 0.1."""


def winners_of(module: ir.OpView) -> list[Winner]:
    return from_attribute(module.attributes[TUNED_ATTRIBUTE]) if TUNED_ATTRIBUTE in module.attributes else []


def keeps_old_launches(module: ir.OpView) -> bool:
    """Whether release 0.1 tuned it. A later variant would run in the place of a tuned one."""
    return any("kernel" in winner for winner in winners_of(module))


def launches_of(module: ir.OpView) -> dict[Launch, KernelOp]:
    launches, earlier = {}, Counter[str]()
    for op in find(module, KernelOp):
        launches[op.label, earlier[op.label]] = op
        earlier[op.label] += 1
    return launches
