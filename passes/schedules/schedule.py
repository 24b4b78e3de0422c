"""What every schedule answers, and the table of each kernel's schedules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar, cast

from iree.compiler import ir

from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels import KernelOp, kernel_of
from tilegate.dialect.targets import Target
from tilegate.dialect.tile import language as tl
from tilegate.passes.schedules.tiling import Rules, Tiling
from tilegate.passes.work import Work

Buffers: TypeAlias = Mapping[str, tl.Buffer]
OpT = TypeVar("OpT", bound=ArrayOp)

LOG2_E = 1.4426950408889634
MMA_STEP = 16
"""Every extent of an MMA is a multiple of this."""
WGMMA_ROWS = 64


class Schedule(ABC, Generic[OpT]):
    """One way to compute a kernel. The entries of its tiling become attributes of the object."""

    name: ClassVar[str] = "portable"
    program: Callable[..., None]
    """Emits the kernel. It takes a `Buffer` for each of the op's inputs and results, by name."""
    warps: int = 4
    cluster: int = 1
    """Neighbouring blocks that run together and can share loads. It must divide `blocks`."""
    per_sm: int | None = None
    """Blocks that an SM runs at once. They get their share of its registers, and a lone one has it alone."""
    may_not_fit: ClassVar[bool] = False
    """Whether its rules allow tilings that are too large for some GPUs, so that the planner must be asked."""
    occupancy: ClassVar[int] = 1
    """Blocks that should fit into an SM's shared memory together."""

    ranked: ClassVar[tuple[str, ...]] = ()
    """The entries of its tiling that the cost model may choose. The rules' order decides the others."""

    def __init__(self, op: KernelOp, target: Target) -> None:
        self.op, self.target, self._kernel = cast(OpT, op), target, op
        self.tiling: Tiling = {}
        self.types = op.input_types | op.output_types
        self.types |= {name: ArrayType(shape, self.types[name].dtype) for name, shape in self.views().items()}

    def views(self) -> Mapping[str, tuple[Size, ...]]:
        """The arrays that the program sees under another shape than the op does."""
        return {}

    def reads(self) -> Mapping[str, tuple[str, ArrayType]]:
        """For each buffer that the program reads, the op's input and how it is seen."""
        return {name: (name, self.types[name]) for name in self._kernel.names}

    def writes(self) -> Mapping[str, ArrayType]:
        return {name: self.types[name] for name in self._kernel.output_types}

    def why_it_cannot_run(self) -> str | None:
        return None

    def why_it_should_not_run(self) -> str | None:
        """Asked only if it can: a reason why the next schedule would be faster."""
        return None

    def rules(self) -> Rules:
        """The entries of its tiling. The program must be right for every value that they allow."""
        return {}

    @property
    def cores(self) -> int:
        """Of the chip that the cost model takes the target for."""
        return self.target.chip.cores if self.target.chip else 1

    def work(self) -> Work | None:
        """What its tiling has it do, if it can tell the cost model."""
        return None

    def workloads(self) -> list[Work]:
        """Its work at the sizes over which its tilings are ranked."""
        return [work] if (work := self.work()) else []

    @abstractmethod
    def blocks(self) -> Size: ...

    def tiled(self, tiling: Tiling) -> Self:
        tiled = copy(self)
        vars(tiled).update(tiling, tiling=tiling)
        return tiled

    def launch(
        self, module: ir.OpView, inputs: Mapping[str, ir.Value], blocks: Size, **facts: Any
    ) -> dict[str, ir.Value]:
        """Adds the kernel to `module`, and launches it at the insertion point."""
        outputs = self.writes()
        facts |= {"warps": self.warps, "cluster": self.cluster if self.cluster > 1 else None}
        facts |= {"per_sm": self.per_sm}
        results = tl.launch(module, self._kernel.label, self.program, inputs, outputs, blocks=blocks, **facts)
        return dict(zip(outputs, results, strict=True))


_SCHEDULES: dict[type[ArrayOp], tuple[type[Schedule[Any]], ...]] = {}


def register_schedules(op: type[ArrayOp], *schedules: type[Schedule[Any]]) -> None:
    """For a kernel op or a primitive operator, the fastest first. The last takes every legal input."""
    _SCHEDULES[op if issubclass(op, KernelOp) else kernel_of(op)] = schedules


def schedules_for(op: KernelOp) -> tuple[type[Schedule[Any]], ...]:
    return _SCHEDULES.get(type(op), ())


def why_not_hopper(target: Target, operand_bits: int) -> str | None:
    if not (target.warpgroup_warps and target.has_tma):
        return f"{target.name} has no wgmma"
    if operand_bits != 16:
        return "wgmma would round f32 operands"
    return None


def table_row(table: tl.Buffer, row: tl.Operand) -> list[tl.Value]:
    """The counts and positions in one row of a table that an earlier launch has written."""
    return [tl.unsigned(table.read(row, column)) for column in range(table.extent(1))]


def uniform(column: tl.Value) -> tl.Value:
    """Its first element, by way of one address, so that ptxas knows it to be the same in all lanes.

    Otherwise a branch on it would push the scalars of the loops around it out of the uniform registers.
    """
    shared = tl.smem("uniform", column.shape[::-1], column.dtype)
    shared.T.store(column)
    return tl.scalar(shared[:, :1].load())
