"""What a thread of an NVIDIA kernel knows beyond what those of all GPUs do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect.tile.control import when
from tilegate.dialect.tile.values import Value
from tilegate.lowering.gpu.thread import Thread
from tilegate.lowering.nvvm.host_scalars import HostScalars


@dataclass(eq=False, kw_only=True)
class NvidiaThread(Thread):
    launch_registers: int
    """What it has before any role trades some."""
    host: HostScalars
    passed_maps: list[dict[str, Any]] = field(default_factory=list)
    """What the host needs to encode the tensor maps that it can."""
    tensor_maps: dict[int, ir.Value] = field(default_factory=dict)
    tmem: Value | None = None
    """The address of the block's tensor memory, inside a role."""

    @contextmanager
    def elected(self) -> Iterator[None]:
        """Only one thread of the role, always the same, runs the body."""
        with when(self.warp == 0), when(Value(nvvm.ElectSyncOp().result)):
            yield
