"""`cp.async`: each thread copies a few bytes asynchronously.

The data moves at once, but under an agent that nobody has caught up with until a wait says so.
"""

import numpy as np

from tilegate.simulator.threads.clocks import Activity
from tilegate.simulator.threads.faults import require
from tilegate.simulator.threads.global_memory import check_alignment
from tilegate.simulator.threads.machine import Lanes
from tilegate.simulator.threads.ptx.instructions import Number, Opcode, instruction
from tilegate.simulator.threads.registers import Array


@instruction(r"cp.async.(ca|cg).shared(?:::cta)?.global(.L2::cache_hint)?(?:.L2::\d+B)?")
def _copy(
    lanes: Lanes, opcode: Opcode, destinations: Array, sources: Array, width: int, *more: Number
) -> None:
    allowed = (4, 8, 16) if opcode[1] == "ca" else (16,)
    require(width in allowed, "illegal", f"copies {width} bytes; it can copy {allowed}")
    sizes = lanes.spread(more[0] if len(more) > bool(opcode[2]) else width)
    if sizes.dtype == bool:  # the operand is "ignore-src"
        sizes = np.where(sizes, 0, width)
    memory, is_whole = lanes.memory, sizes == width
    data = np.zeros((lanes.size, width), np.uint8)
    data[is_whole] = memory.read(sources[is_whole], width)
    if (is_partial := ~is_whole & (sizes != 0)).any():
        require(((sizes >= 0) & (sizes <= width)).all(), "illegal", f"the source size is not within {width}")
        check_alignment(sources[is_partial], width, "global memory")
        wanted = is_partial[:, None] & (np.arange(width) < sizes[:, None])
        data[wanted] = memory.read((sources[:, None] + np.arange(width))[wanted], 1)[:, 0]
    lanes.block.smem.write(destinations, data, lanes.accessors(Activity.CP_ASYNC))
    lanes.count_bank_conflicts(destinations, width)


@instruction(r"cp.async.commit_group")
def _commit(lanes: Lanes, opcode: Opcode) -> None:
    for warp in lanes.warps.tolist():
        lanes.block.groups[Activity.CP_ASYNC][warp].committed.append(lanes.clocks.now)


@instruction(r"cp.async.wait_group")
def _wait(lanes: Lanes, opcode: Opcode, pending: int) -> None:
    for warp in lanes.warps.tolist():
        time = lanes.block.groups[Activity.CP_ASYNC][warp].wait(pending)
        lanes.clocks.learn(warp, lanes.clocks.agent(Activity.CP_ASYNC, warp), time)


@instruction(r"cp.async.wait_all")
def _wait_for_all(lanes: Lanes, opcode: Opcode) -> None:
    _commit(lanes, opcode)
    _wait(lanes, opcode, 0)


@instruction(r"prefetch.global.L2")
def _prefetch(lanes: Lanes, opcode: Opcode, addresses: Number) -> None:
    """A hint has no effect, and cannot fault."""


@instruction(r"ld.global.cs.v4.b32", has_result=True)
def _load_streamed(lanes: Lanes, opcode: Opcode, addresses: Array) -> list[Array]:
    return list(lanes.memory.read(addresses, 16).view(np.int32).T)


@instruction(r"ld.volatile.global.b(32|64)", has_result=True)
def _peek(lanes: Lanes, opcode: Opcode, addresses: Array) -> list[Array]:
    """It may race with the kernel before, so a result that depends on it should be wrong."""
    return [np.zeros(lanes.size, f"i{int(opcode[1]) // 8}")]
