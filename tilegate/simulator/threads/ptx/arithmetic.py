"""PTX's arithmetic, conversions and exchanges between lanes. Approximations are computed exactly."""

from collections.abc import Callable

import numpy as np
from ml_dtypes import finfo

from tilegate.simulator.threads.faults import require
from tilegate.simulator.threads.machine import Lanes
from tilegate.simulator.threads.ptx.instructions import RANK_SHIFT, Number, Opcode, instruction, word
from tilegate.simulator.threads.registers import ELEMENTS, Array, bytes_of

SPECIAL_REGISTERS: dict[str, Callable[[Lanes], Number]] = {
    "%tid.x": lambda lanes: lanes.threads,
    "%ntid.x": lambda lanes: lanes.block.grid.shape.threads,
    "%laneid": lambda lanes: lanes.lane_of,
    "%ctaid.x": lambda lanes: lanes.block.index,
    "%ctaid.y": lambda lanes: 0,
    "%nctaid.x": lambda lanes: lanes.block.grid.blocks,
    "%cluster_ctarank": lambda lanes: lanes.block.rank,
    "%cluster_ctaid.x": lambda lanes: lanes.block.rank,
    "%cluster_nctarank": lambda lanes: len(lanes.block.cluster.blocks),
    "%clusterid.x": lambda lanes: lanes.block.index // len(lanes.block.cluster.blocks),
    "%nclusterid.x": lambda lanes: lanes.block.grid.blocks // len(lanes.block.cluster.blocks),
}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    "div": np.divide,
}
_RELATIONS = {"eq": np.equal, "ne": np.not_equal, "gt": np.greater}
TF32_MASK = np.int32(-(1 << 13))
"""The bits of an f32 that a tf32 keeps."""


def _flushed(value: Array) -> Array:
    return np.where(np.abs(value) < np.finfo(np.float32).tiny, np.copysign(np.float32(0), value), value)


@instruction(r"(ex2|lg2|rcp|rsqrt|sqrt|tanh|div).(?:approx|full|rn)(.ftz)?.f32", is_pure=True)
def _float_function(lanes: Lanes, opcode: Opcode, *operands: Array) -> list[Array]:
    function = _FUNCTIONS[opcode[1]]
    return [_flushed(function(*map(_flushed, operands))) if opcode[2] else function(*operands)]


@instruction(r"cvt.rna.tf32.f32", is_pure=True)
def _round_to_tf32(lanes: Lanes, opcode: Opcode, value: Array) -> list[Array]:
    bits = value.view(np.int32)
    return [np.where(np.isnan(value), bits | 1 << 22, bits + (1 << 12)) & TF32_MASK]


@instruction(r"cvt.rn.(bf16|f16)(x2)?.f32", is_pure=True)
def _round_to_half(lanes: Lanes, opcode: Opcode, *high_then_low: Array) -> list[Array]:
    return [np.stack(high_then_low[::-1], axis=1).astype(ELEMENTS[opcode[1]])]


@instruction(r"cvt.rn.satfinite.(e4m3|e5m2)x2.f32", is_pure=True)
def _round_to_bytes(lanes: Lanes, opcode: Opcode, high: Array, low: Array) -> list[Array]:
    largest = float(finfo(ELEMENTS[opcode[1]]).max)
    return [np.stack([low, high], axis=1).clip(-largest, largest).astype(ELEMENTS[opcode[1]])]


@instruction(r"cvt.rn.f16x2.(e4m3|e5m2)x2", is_pure=True)
def _widen_bytes(lanes: Lanes, opcode: Opcode, pair: Array) -> list[Array]:
    return [bytes_of(pair).view(ELEMENTS[opcode[1]]).astype(np.float16)]


@instruction(r"mov.[bus](16|32|64)", is_pure=True)
def _move(lanes: Lanes, opcode: Opcode, value: Number | list[Number]) -> list[Array]:
    if isinstance(value, list):
        require(
            opcode[1] == "64" and len(value) == 2, "unsupported", "the simulator's mov packs two words only"
        )
        return [np.stack([word(lanes, half) for half in value], axis=1).view(np.int64)[:, 0]]
    return [np.full(lanes.size, value).astype(f"int{opcode[1]}") if isinstance(value, int) else value]


@instruction(r"add.s32", is_pure=True)
def _add(lanes: Lanes, opcode: Opcode, a: Number, b: Number) -> list[Array]:
    return [word(lanes, a) + word(lanes, b)]


@instruction(r"mad.lo.s32", is_pure=True)
def _multiply_add(lanes: Lanes, opcode: Opcode, a: Number, b: Number, c: Number) -> list[Array]:
    return [word(lanes, a) * word(lanes, b) + word(lanes, c)]


@instruction(r"xor.b32", is_pure=True)
def _exclusive_or(lanes: Lanes, opcode: Opcode, a: Number, b: Number) -> list[Array]:
    return [word(lanes, a) ^ word(lanes, b)]


@instruction(r"setp.(eq|ne|gt(?=.s)).[bus]32", is_pure=True)
def _set_predicate(lanes: Lanes, opcode: Opcode, a: Number, b: Number) -> list[Array]:
    return [_RELATIONS[opcode[1]](word(lanes, a), word(lanes, b))]


@instruction(r"selp.[busf]32", is_pure=True)
def _select(lanes: Lanes, opcode: Opcode, a: Number, b: Number, predicate: Array) -> list[Array]:
    return [np.where(predicate, word(lanes, a), word(lanes, b))]


@instruction(r"prmt.b32", is_pure=True)
def _permute_bytes(lanes: Lanes, opcode: Opcode, a: Number, b: Number, selector: Number) -> list[Array]:
    source = np.stack([word(lanes, a), word(lanes, b)], axis=1).view(np.int8)
    nibbles = word(lanes, selector)[:, None] >> np.arange(0, 16, 4)
    chosen = np.take_along_axis(source, nibbles & 7, axis=1)
    return [np.where(nibbles & 8, chosen >> 7, chosen)]


@instruction(r"lop3.b32", is_pure=True)
def _look_up_bits(lanes: Lanes, opcode: Opcode, a: Number, b: Number, c: Number, table: int) -> list[Array]:
    x, y, z = ((~word(lanes, operand), word(lanes, operand)) for operand in (a, b, c))
    terms = (x[row >> 2] & y[row >> 1 & 1] & z[row & 1] for row in range(8) if table >> row & 1)
    return [sum(terms, word(lanes, 0))]


@instruction(r"mapa.shared::cluster.u32", is_pure=True)
def _map_address(lanes: Lanes, opcode: Opcode, address: Number, rank: Number) -> list[Array]:
    return [word(lanes, address) % (1 << RANK_SHIFT) | word(lanes, rank) + 1 << RANK_SHIFT]


def require_full_mask(lanes: Lanes, mask: Number) -> None:
    lanes.whole_warps()
    require((word(lanes, mask) == -1).all(), "unsupported", "the simulator knows full member masks only")


@instruction(r"shfl.sync.(up|down|bfly|idx).b32", is_pure=True)
def _shuffle(lanes: Lanes, opcode: Opcode, value: Number, b: Number, c: Number, mask: Number) -> list[Array]:
    require_full_mask(lanes, mask)
    lane, operand, limits = lanes.lane_of, word(lanes, b) & 31, word(lanes, c)
    segment = limits >> 8 & 31
    first = lane & segment
    limit = first | limits & 31 & ~segment
    match opcode[1]:
        case "up":
            source = lane - operand
        case "down":
            source = lane + operand
        case "bfly":
            source = lane ^ operand
        case _:
            source = first | operand & ~segment
    is_valid = source >= limit if opcode[1] == "up" else source <= limit
    return [word(lanes, value)[np.arange(lanes.size) + (source - lane) * is_valid], is_valid]


@instruction(r"redux.sync.(add|max|min).s32", has_result=True)
def _reduce_warps(lanes: Lanes, opcode: Opcode, value: Number, mask: Number) -> list[Array]:
    require_full_mask(lanes, mask)
    combine = {"add": np.add, "max": np.maximum, "min": np.minimum}[opcode[1]]
    totals = combine.reduce(word(lanes, value).reshape(-1, lanes.warp_size), axis=1, dtype=np.int32)
    return [np.repeat(totals, lanes.warp_size)]


@instruction(r"elect.sync", has_result=True)
def _elect(lanes: Lanes, opcode: Opcode, mask: Number) -> list[Array]:
    require_full_mask(lanes, mask)
    return [np.zeros(lanes.size, np.int32), lanes.lane_of == 0]
