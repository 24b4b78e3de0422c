"""One launch for a region of ordinary ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Reshape, storage_of
from tilegate.dialect.graph.ordinary import OrdinaryOp, Update
from tilegate.dialect.ir.ops import ArrayOp, Attribute, Op, body_of, create, producer, require
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp


class Yield(Op, name="kernel.yield"):
    """The results of a fused region."""


class Fused(KernelOp, name="kernel.fused"):
    """Its region computes the results from its arguments, which are the operands, with ordinary ops.

    The last result sets the kernel's shape. Each other has as many elements, or one for each row.
    The result of an update is the operand that is its target. The region may have several such parts,
    which depend on no other and each take a share of the blocks.
    """

    later_parts = Attribute[list[int]]([])
    """The number of the first result of each part after the first."""

    @property
    def ops(self) -> list[ArrayOp]:
        return list(body_of(self).operations)[:-1]

    @property
    def yielded(self) -> list[ir.Value]:
        return list(body_of(self).operations[-1].operands)

    @property
    def yielded_by_part(self) -> list[list[ir.Value]]:
        return [self.yielded[first:end] for first, end in pairwise([0, *self.later_parts, None])]

    @property
    def output_types(self) -> dict[str, ArrayType]:
        def name(number: int, value: ir.Value) -> str:
            if isinstance(op := producer(value), Update):
                return self.names[ir.BlockArgument(storage_of(op.target)).arg_number]
            return f"y{number or ''}"

        return {name(number, value): ArrayType.of(value) for number, value in enumerate(self.yielded)}

    @staticmethod
    def around(
        ops: Sequence[ArrayOp],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        label: str,
        aliases: Mapping[ir.Value, ir.Value] = {},
    ) -> Fused:
        """With copies of `ops` as its region, at the insertion point. They may know an input by an alias."""
        names = [f"x{number or ''}" for number in range(len(inputs))]
        fused = create(
            Fused.OPERATION_NAME, inputs, [v.type for v in outputs], regions=1, names=names, label=label
        )
        body = fused.regions[0].blocks.append(*(value.type for value in inputs))
        inner = dict(zip(inputs, body.arguments, strict=True))
        inner |= {alias: inner[value] for alias, value in aliases.items()}
        with ir.InsertionPoint(body):
            for op in ops:
                copy = op.clone()
                for place, operand in enumerate(op.operands):
                    copy.operands[place] = inner[operand]
                inner[op.result] = copy.result
            Yield.build([inner[value] for value in outputs])
        return fused

    @staticmethod
    def side_by_side(first: Fused, second: Fused) -> Fused:
        """With the parts of both, at the insertion point. It is named after the first."""
        aliases = {
            argument: operand
            for op in (first, second)
            for argument, operand in zip(body_of(op).arguments, op.operands, strict=True)
        }
        inputs, outputs = list(dict.fromkeys(aliases.values())), first.yielded + second.yielded
        both = Fused.around(first.ops + second.ops, inputs, outputs, first.label, aliases)
        both.later_parts = [*first.later_parts, *(len(first.results) + n for n in (0, *second.later_parts))]
        return both

    def check(self) -> None:
        body = body_of(self)
        require(isinstance(body.operations[-1], Yield), "must end in kernel.yield")
        require(all(isinstance(op, OrdinaryOp | Reshape) for op in self.ops), "holds only ordinary ops")
        for inner, outer in ((body.arguments, self.operands), (self.yielded, self.results)):
            require(
                [v.type for v in inner] == [v.type for v in outer], "must agree with its region in all types"
            )
        known = {*body.arguments, *(op.result for op in self.ops)}
        require(all(v in known for op in body.operations for v in op.operands), "reads only its arguments")
