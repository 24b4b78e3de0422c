"""Ordinary ops that a kernel does on the side: a prologue on the rows that it reads, and an epilogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from iree.compiler import ir

from tilegate.dialect.graph.arrays import Reshape
from tilegate.dialect.graph.ordinary import Constant, Elementwise, Reduce
from tilegate.dialect.ir.ops import ArrayOp, create, producer, require
from tilegate.dialect.ir.symbolic import element_count
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.fused import Yield
from tilegate.dialect.kernels.kernel import KernelOp

REGIONS = ("prologue", "epilogue")
PRODUCT = "product"
"""What an epilogue calls the kernel's sums."""


def as_matrix(array: ir.Value) -> ArrayType:
    """Its type, with all axes but the last as rows."""
    kind = ArrayType.of(array)
    *rows, columns = kind.shape or (1,)
    return ArrayType((element_count(rows), columns), kind.dtype)


@dataclass(frozen=True, repr=False)
class Region:
    """The elementwise ops and row sums that lead from `arguments` to `result`, wherever they lie.

    Each value is seen `as_matrix`. It has all of the kernel's rows or one, and all columns or one.
    """

    arguments: Mapping[str, ir.Value]
    """By the name of the kernel's input, or of its product, that each stands for."""
    result: ir.Value

    @property
    def ops(self) -> list[ArrayOp]:
        """Each after those that it reads."""
        given, ops = set(self.arguments.values()), dict[ArrayOp, None]()

        def add(value: ir.Value) -> None:
            if value not in given and (op := value.owner.opview) not in ops:
                for operand in op.operands:
                    add(operand)
                ops[op] = None

        add(self.result)
        return list(ops)

    def write_into(self, region: ir.Region) -> None:
        block = region.blocks.append(*(as_matrix(value).mlir for value in self.arguments.values()))
        inner = dict(zip(self.arguments.values(), block.arguments, strict=True))
        with ir.InsertionPoint(block):
            for op in self.ops:
                if isinstance(op, Reshape):
                    inner[op.result] = inner[op.source]
                    continue
                options = op.options | ({"axis": 1} if isinstance(op, Reduce) else {})
                with op.location:
                    inner[op.result] = op.apply({k: inner[v] for k, v in op.inputs.items()}, **options).result
            Yield.build([inner[self.result]])

    def __repr__(self) -> str:
        """The same for regions that compute the same."""
        ops = self.ops
        number = {v: place for place, v in enumerate([*self.arguments.values(), *(op.result for op in ops)])}
        steps = [(op.OPERATION_NAME, op.options, [number[v] for v in op.operands]) for op in ops]
        return repr((list(self.arguments), steps))


class KernelWithRegions(KernelOp):
    """Its options `prologue` and `epilogue` are regions. In the IR, those attributes name their arguments."""

    @property
    def prologue(self) -> Region | None:
        return self._regions().get("prologue")

    @property
    def epilogue(self) -> Region | None:
        return self._regions().get("epilogue")

    @property
    def options(self) -> dict[str, Any]:
        return super().options | self._regions()

    def _regions(self) -> dict[str, Region]:
        regions = {}
        for key, region in zip((key for key in REGIONS if key in self.attributes), self.regions, strict=True):
            block, names = region.blocks[0], [name.value for name in self.attributes[key]]
            arguments = dict(zip(names, block.arguments, strict=True))
            regions[key] = Region(arguments, block.operations[-1].operands[0])
        return regions

    @classmethod
    def apply(cls, inputs: Mapping[str, ir.Value | None], **options: Any) -> Self:
        if not (regions := {key: options[key] for key in REGIONS if options.get(key)}):
            return super().apply(inputs, **options)
        given = {name: value for name, value in inputs.items() if value is not None}
        options = {name: value for name, value in options.items() if value is not None}
        results = cls.infer({name: ArrayType.of(value) for name, value in given.items()}, options)
        options |= {key: list(region.arguments) for key, region in regions.items()}
        types = [result.mlir for result in results.values()]
        op = create(cls.OPERATION_NAME, [*given.values()], types, len(regions), names=[*given], **options)
        for region, place in zip(regions.values(), op.regions, strict=True):
            region.write_into(place)
        op.validate()
        return op

    def check(self) -> None:
        super().check()
        for key, region in self._regions().items():
            for name, value in region.arguments.items():
                is_given = name.startswith(PRODUCT) or self.input_types.get(name) == ArrayType.of(value)
                require(
                    is_given, f"its {key} takes {name} as {ArrayType.of(value)}, but it has no such input"
                )
            is_simple = all(is_elementwise(op) or (key == "prologue" and is_row_sum(op)) for op in region.ops)
            require(is_simple and producer(region.result), f"its {key} holds ops that it cannot do")


def is_elementwise(op: ir.OpView | None) -> bool:
    return isinstance(op, Elementwise) or (isinstance(op, Constant) and not isinstance(op.value, str))


def is_row_sum(op: ir.OpView | None) -> bool:
    is_sum = isinstance(op, Reduce) and op.kind == "sum" and op.type.dtype.is_float
    return is_sum and op.axis == len(op.type.shape) - 1  # type: ignore[union-attr]
