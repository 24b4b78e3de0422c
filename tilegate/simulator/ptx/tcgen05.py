"""Blackwell's tensor cores: one thread starts a product, which sums into tensor memory."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tilegate.simulator.clocks import Activity
from tilegate.simulator.faults import require
from tilegate.simulator.machine import Lanes
from tilegate.simulator.ptx.descriptors import blackwell_span, read_factor
from tilegate.simulator.ptx.instructions import BLACKWELL, Number, Opcode, instruction, resolve
from tilegate.simulator.ptx.synchronization import mbarrier_in
from tilegate.simulator.registers import ELEMENTS, Array, bytes_of
from tilegate.simulator.tensor_memory import LANES

_GROUP = "cta_group::1"
_ELEMENTS = {"f16": ("f16", "bf16"), "f8f6f4": ("e4m3", "e5m2")}
_RESERVED_BITS = 1 << 3 | 1 << 6 | 1 << 23 | 1 << 29  # bit 3 saturates, which only integers can


@instruction(rf"tcgen05.alloc.{_GROUP}.sync.aligned.shared::cta.b32", chips=BLACKWELL)
def _allocate(lanes: Lanes, opcode: Opcode, destinations: Array, sizes: Number) -> None:
    require(lanes.whole_warps() == 1, "illegal", "only one warp may allocate")
    [(_, destination, size)] = lanes.by_warp(destinations, sizes)
    address = np.array([lanes.block.tensor_memory.allocate(size)], np.int32)
    lanes.block.shared.write(np.array([destination]), bytes_of(address), lanes.accessors(which=np.array([0])))


@instruction(rf"tcgen05.relinquish_alloc_permit.{_GROUP}.sync.aligned", chips=BLACKWELL)
def _relinquish(lanes: Lanes, opcode: Opcode) -> None:
    lanes.whole_warps()
    lanes.block.tensor_memory.largest_request = 0


@instruction(rf"tcgen05.dealloc.{_GROUP}.sync.aligned.b32", chips=BLACKWELL)
def _free(lanes: Lanes, opcode: Opcode, addresses: Number, sizes: Number) -> None:
    lanes.whole_warps()
    for warp, address, size in lanes.by_warp(addresses, sizes):
        lanes.block.tensor_memory.free(warp, address, size)


@dataclass(frozen=True)
class _Factor:
    extent: int
    element: np.dtype[Any]
    is_negated: bool
    is_transposed: bool

    def read(self, lanes: Lanes, warp: int, descriptor: int) -> Array:
        matrix = read_factor(
            lanes.block.shared,
            int(lanes.clocks.agent(Activity.PRODUCTS, warp)),
            lanes.clocks.known[[warp]],
            descriptor,
            span=blackwell_span(descriptor),
            extent=self.extent,
            element=self.element,
            is_transposed=self.is_transposed,
        )
        return -matrix if self.is_negated else matrix


@cache
def _factors(kind: str, descriptor: int) -> tuple[_Factor, _Factor]:
    """A and B, as an instruction descriptor gives them."""

    def field(first: int, bits: int = 1) -> int:
        return descriptor >> first & (1 << bits) - 1

    rows, columns, types, names = (
        field(24, 5) << 4,
        field(17, 6) << 3,
        (field(7, 3), field(10, 3)),
        _ELEMENTS[kind],
    )
    require(not descriptor & _RESERVED_BITS, "illegal", "the instruction descriptor sets a reserved bit")
    require(not field(2), "illegal", "the instruction descriptor is that of a sparse product")
    require(field(4, 2) == 1, "unsupported", "the simulator knows sums in f32 only")
    require(max(types) < len(names), "unsupported", f"the simulator knows kind::{kind} for {names} only")
    require(kind != "f16" or types[0] == types[1], "unsupported", "the simulator knows no f16 by bf16")
    require(rows == LANES, "unsupported", f"M is {rows}; the simulator knows M = {LANES} only")
    a = _Factor(rows, ELEMENTS[names[types[0]]], bool(field(13)), bool(field(15)))
    b = _Factor(columns, ELEMENTS[names[types[1]]], bool(field(14)), bool(field(16)))
    step = 16 if b.is_transposed and b.element.itemsize == 1 else 8
    message = f"N is {columns}; it must be a multiple of {step} up to 256"
    require(columns in range(step, 257, step), "illegal", message)
    return a, b


@instruction(rf"tcgen05.mma.{_GROUP}.kind::(f16|f8f6f4)", chips=BLACKWELL)
def _multiply(
    lanes: Lanes, opcode: Opcode, d: Array, a: Number, b: Number, shape: Number, *more: Any
) -> None:
    has_masks = bool(more) and isinstance(more[0], list)
    masks, flags = (more[0], more[1:]) if has_masks else ([], more)
    require(flags, "illegal", "lacks the operand enable-input-d")
    is_plain = not any(map(np.any, [*masks, *flags[1:]]))
    require(is_plain, "unsupported", "the simulator knows no disabled lanes and no scale-input-d")
    block = lanes.block
    for warp, thread, address, a_bits, b_bits, shape_bits, keeps in lanes.by_thread(
        lanes.threads, d, a, b, shape, flags[0]
    ):
        left, right = _factors(opcode[1], shape_bits)
        product = left.read(lanes, warp, a_bits) @ right.read(lanes, warp, b_bits).T
        block.tensor_memory.accumulate(warp, thread, address, product, keeps=bool(keeps))
        block.groups[Activity.PRODUCTS][thread].latest = lanes.clocks.now


@instruction(
    rf"tcgen05.commit.{_GROUP}.mbarrier::arrive::one.shared::cluster(.multicast::cluster)?.b64",
    chips=BLACKWELL,
)
def _commit(lanes: Lanes, opcode: Opcode, addresses: Array, masks: Number = 0) -> None:
    """Arrives once the products that this very thread has started are over."""
    clocks = lanes.clocks
    for warp, thread, address, mask in lanes.by_thread(lanes.threads, addresses, masks):
        agent, (owner, address) = clocks.agent(Activity.PRODUCTS, warp), resolve(lanes, address, opcode)
        clock = clocks.release_in_background(warp, agent)
        latest = lanes.block.groups[Activity.PRODUCTS][thread].latest
        clock[:, agent] = np.maximum(clocks.known[warp, :, agent], latest)
        for block in lanes.block.cluster.named_by(mask) if opcode[1] else [owner]:
            mbarrier_in(block, address)[0].arrive(warp, 1, clock)
            if block is not lanes.block:
                block.must_outlive[int(clocks.agent(Activity.PROGRESS, warp))] = clocks.now


@instruction(r"tcgen05.ld.sync.aligned.32x32b.x(1|2|4|8|16|32|64|128).b32", has_result=True, chips=BLACKWELL)
def _load(lanes: Lanes, opcode: Opcode, addresses: Array) -> list[Array]:
    """The registers are usable at once, as the hardware tracks them. The wait protects the memory."""
    lanes.whole_warps()
    memory, width = lanes.block.tensor_memory, int(opcode[1])
    rows = np.vstack([memory.load(warp, address, width) for warp, address in lanes.by_warp(addresses)])
    return list(np.ascontiguousarray(rows.T))


@instruction(r"tcgen05.wait::ld.sync.aligned", chips=BLACKWELL)
def _wait_for_loads(lanes: Lanes, opcode: Opcode) -> None:
    lanes.whole_warps()
    for warp in lanes.warps.tolist():
        lanes.block.tensor_memory.wait_for_loads(warp)


@instruction(r"tcgen05.fence::(before|after)_thread_sync", chips=BLACKWELL)
def _fence(lanes: Lanes, opcode: Opcode) -> None:
    memory = lanes.block.tensor_memory
    fence = memory.fence_before_sync if opcode[1] == "before" else memory.fence_after_sync
    for warp in lanes.warps.tolist():
        fence(warp)
