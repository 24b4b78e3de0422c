"""What every launch has."""

from collections.abc import Iterable, Mapping
from inspect import getmembers
from types import new_class
from typing import Any, ClassVar, Self, cast

from iree.compiler import ir

from tilegate.dialect.ir.ops import OP_CLASSES, ArrayOp, Attribute


class KernelOp(ArrayOp):
    """Passes fill in the attributes. IR that already has a schedule, or entries of a tiling, keeps them."""

    takes_slices: ClassVar[tuple[str, ...]] = ()
    """The inputs whose first axis every schedule can follow at any aligned stride."""
    schedule = Attribute[str]("")
    tiling = Attribute[dict[str, int]]({})
    why = Attribute[list[str]]([])
    only_if = Attribute[str]("1")
    """The guard under which this launch runs, and not another variant of it."""
    split_choices = Attribute[dict[str, list[int]]]({})
    """For autotuning: the values that the constant of its split could take, the present one first."""

    @property
    def label(self) -> str:
        given = self.attributes.get("label")
        return self.OPERATION_NAME.removeprefix("kernel.") if given is None else str(given.value)

    def share_choices(self, others: Iterable[Self]) -> None:
        """Gives them what passes have filled in here."""
        attributes = self.attributes.items()
        for op in others:
            for key, attribute in attributes:
                op.attributes[key] = attribute

    def like(self, inputs: Mapping[str, ir.Value], **changes: Any) -> Self:
        """This op on other inputs and with some other options, at the insertion point."""
        return self.apply(inputs, **self.options | changes)


def kernel_of(primitive: type[ArrayOp]) -> type[KernelOp]:
    """`kernel.NAME` for the operator `tg.NAME` that is one launch. It takes and returns the same."""
    name = primitive.OPERATION_NAME.replace("tg.", "kernel.", 1)
    if name not in OP_CLASSES:
        attributes = dict(getmembers(primitive, lambda member: isinstance(member, Attribute)))
        body = attributes | {"infer": primitive.infer}
        new_class(
            f"{primitive.__name__}Kernel", (KernelOp,), {"name": name}, lambda fields: fields.update(body)
        )
    return cast(type[KernelOp], OP_CLASSES[name])
