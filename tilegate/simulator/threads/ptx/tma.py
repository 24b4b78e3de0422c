"""TMA: tensor maps, and the copies of the boxes that they describe."""

from typing import TypeAlias

import numpy as np

from tilegate.simulator.threads.clocks import ASYNC_PROXY, Accessors, Activity
from tilegate.simulator.threads.faults import require
from tilegate.simulator.threads.global_memory import check_alignment
from tilegate.simulator.threads.machine import Lanes
from tilegate.simulator.threads.ptx.instructions import BLACKWELL, Number, Opcode, instruction, resolve
from tilegate.simulator.threads.ptx.synchronization import mbarrier_in
from tilegate.simulator.threads.registers import Array

Place: TypeAlias = tuple[Array, list[Number]]
"""A map's address and a box's coordinates."""

CHUNK_BYTES = 16
_MAP_BYTES, _MAP_ALIGNMENT, _BOX_ALIGNMENT = 128, 64, 128
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)  # by elemtype; tf32, which rounds, is left out
_SWIZZLE_SPANS = (CHUNK_BYTES, 32, 64, 128)
_TILE = r"(?:.tile)?"
_GATHER, _GATHERED_ROWS = ".tile::gather4", 4
_HINT = r"(?:.L2::cache_hint)?"
_TO_SHARED, _REPORTING = r"shared::(?:cta|cluster).global", ".mbarrier::complete_tx::bytes"
_LOAD_OPTIONS = rf"(.multicast::cluster)?(?:.cta_group::1)?{_HINT}"

# The hardware's encoding is not published; any will do that fits, and leaves room for L2 promotion.
_FIELDS = np.dtype([
    ("global_address", "i8"), ("l2_promotion", "u8"), ("global_stride", "i8", 4), ("global_dim", "u4", 5),
    ("box_dim", "u4", 5), ("element_stride", "u4", 5), ("rank", "u4"), ("elemtype", "u4"),
    ("interleave_layout", "u4"), ("swizzle_mode", "u4"), ("fill_mode", "u4"),
])  # fmt: skip


def swizzled(addresses: Array, span: int) -> Array:
    """The chunk's number within its span is XORed with the address bits from 7 up."""
    return addresses ^ (addresses >> 7) % (span // CHUNK_BYTES) * CHUNK_BYTES


class _Map:
    """A tensor map in global memory, or a draft of one in shared memory, as `warp` sees it."""

    def __init__(self, lanes: Lanes, warp: int, address: int, *, is_draft: bool = False) -> None:
        self.block, self.memory, self.is_draft = lanes.block, lanes.memory, is_draft
        check_alignment(np.array([address]), _MAP_BYTES if is_draft else _MAP_ALIGNMENT, "its address space")
        self.chunks = address + np.arange(0, _MAP_BYTES, CHUNK_BYTES)
        self.by = lanes.clocks.accessors(Activity.ACCESSES, np.array([warp]), np.zeros_like(self.chunks))

    def read(self) -> Array:
        if self.is_draft:
            return self.block.smem.read(self.chunks, CHUNK_BYTES, self.by).reshape(-1).view(_FIELDS)
        return self.memory.read(self.chunks, CHUNK_BYTES).reshape(-1).view(_FIELDS)

    def write(self, fields: Array) -> None:
        data = fields.view(np.uint8).reshape(-1, CHUNK_BYTES)
        if self.is_draft:
            self.block.smem.write(self.chunks, data, self.by)
        else:
            self.memory.write(self.chunks, data)
            self.block.acquired_maps.discard(int(self.chunks[0]))


@instruction(rf"tensormap.replace.tile.({'|'.join(_FIELDS.names or ())}).(global|shared::cta).b1024.b(32|64)")
def _replace(lanes: Lanes, opcode: Opcode, addresses: Array, *ordinal_and_value: Number) -> None:
    name, field = opcode[1], _FIELDS[opcode[1]]
    is_well_formed = len(ordinal_and_value) == 1 + field.ndim and int(opcode[3]) == 8 * field.base.itemsize
    require(is_well_formed, "illegal", f"the operands do not suit {name}")
    for warp, address, *ordinal, value in lanes.tally(addresses, *ordinal_and_value):
        require(not ordinal or 0 <= ordinal[0] < field.shape[0], "illegal", f"{name} has no entry {ordinal}")
        tensor_map = _Map(lanes, warp, address, is_draft=opcode[2] != "global")
        fields = tensor_map.read()
        fields[name][(0, *ordinal)] = np.array(value).astype(field.base)
        tensor_map.write(fields)


@instruction(r"tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.\w+.sync.aligned")
def _publish(lanes: Lanes, opcode: Opcode, maps: Array, drafts: Array, size: int) -> None:
    lanes.whole_warps()
    require(size == _MAP_BYTES, "illegal", f"the size is {size}; it must be {_MAP_BYTES}")
    for warp, address, draft in lanes.by_warp(maps, drafts):
        _Map(lanes, warp, address).write(_Map(lanes, warp, draft, is_draft=True).read())


@instruction(r"fence.proxy.tensormap::generic.acquire.(?:cta|cluster|gpu|sys)")
def _acquire(lanes: Lanes, opcode: Opcode, addresses: Array, size: int) -> None:
    require(size == _MAP_BYTES, "illegal", f"the size is {size}; it must be {_MAP_BYTES}")
    lanes.block.acquired_maps.update(addresses.tolist())


@instruction(r"fence.proxy.tensormap::generic.release.(?:cta|cluster|gpu|sys)|prefetch(?:.global)?.tensormap")
def _no_visible_effect(lanes: Lanes, opcode: Opcode, addresses: Array | None = None) -> None:
    pass


class _Box:
    """Where a box's elements lie in global memory, in the order in which shared memory holds them."""

    def __init__(self, lanes: Lanes, warp: int, opcode: Opcode, map_address: int, origin: list[int]) -> None:
        rank, fields = int(opcode[1]), _Map(lanes, warp, map_address).read()[0]
        is_acquired = map_address in lanes.block.acquired_maps
        require(is_acquired, "race", "uses a tensor map that the block has not acquired with a proxy fence")
        _check_map(fields, rank)
        along = _gathered(fields, origin) if _GATHER in opcode.string else _tiled(fields, origin, rank)
        self.width, self.span = _ELEMENT_BYTES[fields["elemtype"]], _SWIZZLE_SPANS[fields["swizzle_mode"]]
        message = f"the box starts at element {origin[0]}, which is not at a multiple of {CHUNK_BYTES} bytes"
        require(origin[0] * self.width % CHUNK_BYTES == 0, "misaligned", message)
        addresses, is_inside = np.array([fields["global_address"]]), np.array([True])
        strides = [self.width, *fields["global_stride"]]
        for axis in reversed(range(rank)):  # 64-bit sums wrap around, as the hardware's do
            positions = along[axis]
            addresses = np.add.outer(addresses, positions * strides[axis])
            is_inside = np.logical_and.outer(
                is_inside, (positions >= 0) & (positions < fields["global_dim"][axis])
            )
        self.is_inside = is_inside.reshape(-1)
        self.addresses = addresses.reshape(-1)[self.is_inside]
        self.bytes = self.is_inside.size * self.width

    def chunks(self, lanes: Lanes, start: int) -> Array:
        check_alignment(np.array([start]), _BOX_ALIGNMENT, "shared memory", lanes.block.smem.start)
        return swizzled(start + np.arange(0, self.bytes, CHUNK_BYTES), self.span)


def _tiled(fields: np.void, origin: list[int], rank: int) -> list[Array]:
    """A box's positions along each axis."""
    require(len(origin) == rank, "illegal", f"needs {rank} coordinates")
    return [start + np.arange(fields["box_dim"][axis], dtype=np.int64) for axis, start in enumerate(origin)]


def _gathered(fields: np.void, origin: list[int]) -> list[Array]:
    (column, *rows), (width, height, *_) = origin, fields["box_dim"]
    require(len(rows) == _GATHERED_ROWS, "illegal", f"needs a column and {_GATHERED_ROWS} rows")
    require(height == 1, "illegal", f"the tensor map's box has {height} rows; a gather needs 1")
    return [column + np.arange(width, dtype=np.int64), np.array(rows, np.int64)]


def _check_map(fields: np.void, rank: int) -> None:
    """The conditions that `cuTensorMapEncodeTiled` sets."""

    def demand(condition: Array | bool, name: str, rule: str) -> None:
        require(np.all(condition), "illegal", f"the tensor map's {name} is {fields[name]}; {rule}")

    demand(fields["rank"] == rank - 1, "rank", f"a {rank}d copy needs {rank - 1}")
    demand(fields["global_address"] % 16 == 0, "global_address", "it must be a multiple of 16")
    strides, box = fields["global_stride"][: rank - 1], fields["box_dim"][:rank]
    is_valid = (strides % 16 == 0) & (strides >= 0) & (strides < 2**40)
    demand(is_valid, "global_stride", "each must be a multiple of 16 below 2^40")
    demand(fields["global_dim"][:rank] > 0, "global_dim", "each must be positive")
    demand((box > 0) & (box <= 256), "box_dim", "each must be from 1 to 256")
    demand(fields["element_stride"][:rank] == 1, "element_stride", "the simulator needs each to be 1")
    for name, known in (
        ("elemtype", len(_ELEMENT_BYTES)),
        ("swizzle_mode", 4),
        ("interleave_layout", 1),
        ("fill_mode", 1),
    ):
        require(fields[name] < known, "unsupported", f"the simulator does not know the {name} {fields[name]}")
    row_bytes, span = box[0] * _ELEMENT_BYTES[fields["elemtype"]], _SWIZZLE_SPANS[fields["swizzle_mode"]]
    demand(row_bytes % CHUNK_BYTES == 0, "box_dim", f"a row must be a multiple of {CHUNK_BYTES} bytes")
    demand(span in (CHUNK_BYTES, row_bytes), "box_dim", f"a row must fill the swizzle's {span} bytes")


@instruction(rf"cp.async.bulk.tensor.([1-5])d.{_TO_SHARED}{_TILE}{_REPORTING}{_TILE}{_LOAD_OPTIONS}")
@instruction(rf"cp.async.bulk.tensor.(2)d.{_TO_SHARED}{_GATHER}{_REPORTING}{_LOAD_OPTIONS}", chips=BLACKWELL)
def _load(lanes: Lanes, opcode: Opcode, starts: Array, place: Place, barriers: Array, *more: Number) -> None:
    clocks, (maps, coordinates), masks = lanes.clocks, place, more[0] if opcode[2] else 0
    for warp, start, barrier_address, mask, map_address, *origin in lanes.by_thread(
        starts, barriers, masks, maps, *coordinates
    ):
        box = _Box(lanes, warp, opcode, map_address, origin)
        data = np.zeros((box.is_inside.size, box.width), np.uint8)
        data[box.is_inside] = lanes.memory.read(box.addresses, box.width)
        (owner, start), (reporter, barrier_address) = (
            resolve(lanes, a, opcode) for a in (start, barrier_address)
        )
        require(owner is reporter, "illegal", "the box and its mbarrier lie in different blocks")
        chunks = box.chunks(lanes, start)
        for block in lanes.block.cluster.named_by(mask) if opcode[2] else [owner]:
            barrier, agent = mbarrier_in(block, barrier_address)
            by = Accessors(np.array([agent]), clocks.known[[warp]], np.zeros(len(chunks), int))
            block.smem.write(chunks, data.reshape(-1, CHUNK_BYTES), by)
            barrier.deliver_bytes(warp, box.bytes, clocks.release_async(warp, agent))
            block.must_outlive[agent] = clocks.now


@instruction(rf"cp.async.bulk.tensor.([1-5])d.global.shared::cta{_TILE}.bulk_group{_TILE}{_HINT}")
def _store(lanes: Lanes, opcode: Opcode, place: Place, starts: Array, policy: Number = 0) -> None:
    block, clocks, (maps, coordinates) = lanes.block, lanes.clocks, place
    for warp, thread, start, map_address, *origin in lanes.by_thread(
        lanes.threads, starts, maps, *coordinates
    ):
        require(min(origin) >= 0, "illegal", f"a store cannot start at the negative coordinates {origin}")
        box = _Box(lanes, warp, opcode, map_address, origin)
        is_needed = np.logical_or.reduce(box.is_inside.reshape(-1, CHUNK_BYTES // box.width), axis=1)
        chunks = box.chunks(lanes, start)[is_needed]
        block.groups[Activity.TMA_STORES][thread].latest = clocks.now
        if len(chunks):
            by = clocks.accessors(Activity.TMA_STORES, np.array([warp]), np.zeros(len(chunks), int))
            data = np.zeros((len(is_needed), CHUNK_BYTES), np.uint8)
            data[is_needed] = block.smem.read(chunks, CHUNK_BYTES, by, ASYNC_PROXY)
            lanes.memory.write(box.addresses, data.reshape(-1, box.width)[box.is_inside])
            block.must_outlive[int(by.agents[0])] = clocks.now


@instruction(r"cp.async.bulk.commit_group")
def _commit(lanes: Lanes, opcode: Opcode) -> None:
    groups = lanes.block.groups[Activity.TMA_STORES]
    for thread in groups.keys() & lanes.threads.tolist():
        groups[thread].commit()


@instruction(r"cp.async.bulk.wait_group(?:.read)?")
def _wait(lanes: Lanes, opcode: Opcode, pending: int) -> None:
    groups, clocks = lanes.block.groups[Activity.TMA_STORES], lanes.clocks
    for thread in groups.keys() & lanes.threads.tolist():
        warp = lanes.block.warps[thread // lanes.warp_size]
        clocks.learn(warp, clocks.agent(Activity.TMA_STORES, warp), groups[thread].wait(pending))
