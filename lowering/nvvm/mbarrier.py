"""The `mbarrier` instructions."""

from iree.compiler import ir
from iree.compiler.dialects import nvvm

from tilegate.dialect.ir.dtypes import i32
from tilegate.dialect.tile.values import Operand, Value, as_value
from tilegate.lowering.nvvm import inline_ptx
from tilegate.lowering.nvvm.inline_ptx import smem_address


def init(barrier: ir.Value, arrivals: int) -> None:
    nvvm.MBarrierInitOp(barrier, as_value(arrivals).ir)


def fence_init() -> None:
    nvvm.FenceMbarrierInitOp()


def arrive(barrier: ir.Value) -> None:
    inline_ptx.emit("mbarrier.arrive.shared::cta.b64 _, [$0];", [smem_address(barrier)])


def arrive_remote(barrier: ir.Value, rank: Value) -> None:
    """At the same barrier in another block of the cluster."""
    operands = [smem_address(barrier), rank.ir]
    remote = inline_ptx.emit(
        "mapa.shared::cluster.u32 $0, $1, $2;", operands, outputs=[i32.mlir], is_pure=True
    )
    inline_ptx.emit("mbarrier.arrive.shared::cluster.b64 _, [$0];", remote)


def arrive_expect_tx(barrier: ir.Value, byte_count: Operand) -> None:
    count, more = ("$1", [byte_count.ir]) if isinstance(byte_count, Value) else (byte_count, [])
    text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {count};"
    inline_ptx.emit(text, [smem_address(barrier), *more])


def arrive_after_cp_async(barrier: ir.Value) -> None:
    nvvm.CpAsyncMBarrierArriveOp(barrier, noinc=True)


def wait_for_phase(barrier: ir.Value, parity: Value) -> None:
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    inline_ptx.emit(
        f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", [smem_address(barrier), parity.ir]
    )
