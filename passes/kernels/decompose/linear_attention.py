"""Linear attention as launches."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.linear_attention import RECURRENCE_DEFAULTS, LinearAttention, LinearAttentionStep
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import bf16, f32
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import element_count, simplify
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels import KernelOp
from tilegate.dialect.kernels.linear_attention import (
    CHUNK_STEP,
    FEWEST_PARTS,
    KEY_PANEL,
    LONGEST_CHUNK,
    PREPARED,
    SHORTEST_SPLIT_SEQUENCE,
    STACKED_CHUNK,
    WIDEST_FUSED_KEY,
    WIDEST_HOPPER_KEY,
    ChainDecays,
    ChainSegments,
    LinearAttentionKernel,
    LinearAttentionStepKernel,
    PlanSegments,
    PrepareChunks,
    SummarizeSegments,
    has_channel_gates,
    why_heads_miss_hopper,
    why_not_fused_kda,
)
from tilegate.dialect.targets import Chip, Target
from tilegate.passes.kernels.decompose.rules import launches
from tilegate.passes.kernels.splits import Split, best_split
from tilegate.passes.kernels.variants import results_of
from tilegate.passes.work import Work

PER_TOKEN = ("q", "k", "v", "log_gate", "beta")
GATES = ("log_gate", "beta", "A_log", "dt_bias")
FEWEST_PREPARED_PARTS = 8
"""Unless there are SMs for so many parts, whole sequences of prepared chunks already keep memory busy."""
MOST_SPLIT_SEQUENCES = 1024
"""In a batch that may be split, every block of the plan looks at all sequences."""
MOST_UNORDERED_TOKENS = 256
"""No order of so few saves as much as the launch that finds it takes."""
LEAST_FUSED_SHARE = 512
"""Tokens for each SM. With fewer, a launch that may find nothing to do costs more than it could save."""
SEGMENT_STEPS, PROMPTS = (512, 256, 1024, 2048), (1024, 2048, 4096, 8192, 32768)
BLOCK_COLUMNS = 128
"""The most value channels that one block takes."""
SHORTEST_BF16_KDA_KEY = 64
"""Shorter keys overlap so much that KDA needs operands in f32 to keep its accuracy."""
WIDEST_SPLIT_KEY = 128
"""Under the delta rule, chaining segments keeps a dk x dk matrix in registers."""


@launches.register
def _linear_attention(op: LinearAttention, target: Target) -> Sequence[ir.Value]:
    given, types = _packed(op, PER_TOKEN), op.input_types
    options = RECURRENCE_DEFAULTS | op.options
    sequences: Size = types["q"].shape[0] if len(types["q"].shape) == 4 else 1
    if "cu_seqlens" in types:
        sequences = simplify(types["cu_seqlens"].shape[0] - 1)
    heads = ArrayType.of(op.results[0]).extent(-2)
    is_decoding = _is_decoding(op, sequences)
    if is_decoding == 1:
        return LinearAttentionStepKernel.apply(given, **options, drafts=1).results
    is_prefill = 1 - is_decoding
    packed = {name: ArrayType.of(value) for name, value in given.items()}
    preparation = _preparation(packed, bool(options["delta"]), target)
    blocks = heads * sizes.ceil_div(types["v"].extent(-1), BLOCK_COLUMNS)
    fewest_parts = FEWEST_PREPARED_PARTS if preparation else FEWEST_PARTS[bool(options["delta"])]
    can_split = target.is_gpu and not (options["delta"] and types["k"].extent(-1) > WIDEST_SPLIT_KEY)
    may_split = _may_split(given, sequences, blocks, fewest_parts) if can_split else 0
    spare_rows = 0 if may_split == 0 else may_split * (sizes.CORES // blocks)

    common = {"sequences": str(sequences), "only_if": str(is_prefill)}
    filling = sizes.maximum(sizes.CORES // blocks, 1)
    can_fuse = target.warpgroup_warps and options["delta"] and not why_not_fused_kda(packed)
    may_fuse = _may_fuse(packed["k"].shape[0], sequences, filling) if can_fuse else 0
    is_planned: Size = 1
    if target.warpgroup_warps:  # elsewhere the recurrence has no registers to spare for going without
        is_planned = sizes.any_of(may_split, may_fuse, _gains_by_order(packed, sequences, blocks))
    planning = common | {"spare_rows": str(spare_rows), "delta": options["delta"]}
    planning |= {"is_needed": str(is_planned), "only_if": str(is_planned * is_prefill)}
    if may_split != 0:
        step = _segment_step(blocks, bool(options["delta"]), target).tuned()
        planning |= {"step": step.best, **step.options}
    if may_fuse != 0:
        planning["filling"] = str(may_fuse * filling)
    plan = PlanSegments.apply(_some(given, "q", "cu_seqlens"), **planning)
    raw = dict(given)
    given |= _some(results_of(plan), "segments", "segment_count")
    if preparation:
        read = _some(given, "q", "k", *GATES, "cu_seqlens")
        read |= _some(results_of(plan), "segments", "segment_count", "first_rows") if may_fuse != 0 else {}
        given |= results_of(PrepareChunks.apply(read, **options | preparation | common, heads=heads))
    if may_split != 0:
        summary = options | {"heads": heads, "rows": str(spare_rows), "only_if": str(may_split)}
        given["entry_states"] = _entry_states(given | results_of(plan), summary)
    launch: KernelOp = LinearAttentionKernel.apply(given, **options | common, exits=planning.get("filling"))
    if may_fuse != 0:
        tables, started = results_of(plan), results_of(launch)
        raw |= {"segments": tables["fused_segments"], "segment_count": tables["fused_rows"]}
        raw |= {"entry_states": started.pop("exit_states")} | started
        guard = {"only_if": str(may_fuse * is_prefill)}
        launch = LinearAttentionKernel.apply(raw, **options | common | guard)
    if is_decoding != 0:
        given = op.inputs | results_of(launch)
        launch = LinearAttentionStepKernel.apply(given, **options, drafts=1, only_if=str(is_decoding))
    return _shaped_like(op, launch)


@launches.register
def _linear_attention_step(op: LinearAttentionStep, target: Target) -> Sequence[ir.Value]:
    q, options = op.input_types["q"], RECURRENCE_DEFAULTS | op.options
    given, drafts = _packed(op, (*PER_TOKEN, "checkpoints")), q.extent(1) if len(q.shape) == 4 else 1
    return _shaped_like(op, LinearAttentionStepKernel.apply(given, **options, drafts=drafts))


def _entry_states(given: Mapping[str, ir.Value], options: Mapping[str, Any]) -> ir.Value:
    """Of the segments of split sequences, which lead the plan's table."""
    prepared = (name for name in PREPARED if name not in ("scores", "decayed_q"))
    read = _some(given, "k", "v", *GATES, "segments", *prepared) | {"segment_count": given["split_counts"]}
    summaries = results_of(SummarizeSegments.apply(read, **options))
    chain = ChainSegments if options["delta"] else ChainDecays
    read = summaries | _some(given, "splits", "split_counts", "initial_state", "pool", "slots")
    return chain.apply(read, state_layout=options["state_layout"], only_if=options["only_if"]).result


def _is_decoding(op: LinearAttention, sequences: Size) -> Size:
    """1 where a server's batch has a token to a sequence, so that chunks would be all padding."""
    types = op.input_types
    if not {"cu_seqlens", "pool"} <= types.keys() or {"checkpoints", "initial_state"} & types.keys():
        return 0
    return sizes.at_most(types["q"].shape[0], sequences)


def _preparation(types: Mapping[str, ArrayType], delta: bool, target: Target) -> dict[str, int | str]:
    """The options of `PrepareChunks`, if the launch that holds the states has no room for that work."""
    dtype, width = target.operand_dtype(types["k"].dtype), types["k"].extent(2)
    if delta and has_channel_gates(types) and dtype == bf16 and width < SHORTEST_BF16_KDA_KEY:
        dtype = f32
    has_wgmma = bool(target.warpgroup_warps) and dtype.bits == 16
    if has_channel_gates(types):
        chunk = STACKED_CHUNK
    elif has_wgmma and width > WIDEST_FUSED_KEY and not why_heads_miss_hopper(types, WIDEST_HOPPER_KEY):
        chunk = LONGEST_CHUNK
    else:
        return {}
    width = sizes.round_up(width, KEY_PANEL if has_wgmma else CHUNK_STEP)
    # Three matrices of keys and queries should leave a third of shared memory to the rest.
    while chunk > CHUNK_STEP and 3 * chunk * width * dtype.bytes > target.smem_bytes * 2 // 3:
        chunk //= 2
    return {"chunk": chunk, "key_width": width, "operand_dtype": dtype.name}


def _gains_by_order(types: Mapping[str, ArrayType], sequences: Size, blocks: int) -> Size:
    """1 if taking the longest sequences first could repay the plan's launch.

    Not if all start at once, even in tiles of half the channels.
    """
    if "cu_seqlens" not in types:
        return 0
    fit_at_once = sizes.at_most(sequences, sizes.maximum(sizes.CORES // (2 * blocks), 1))
    is_brief = sizes.at_most(types["k"].shape[0], MOST_UNORDERED_TOKENS)
    return 1 - sizes.any_of(fit_at_once, is_brief)


def _may_fuse(tokens: Size, sequences: Size, filling: Size) -> Size:
    """1 if the batch could be even enough for `HopperKda`, so that the lengths decide on the device.

    It saves the prepared chunks' trip through memory, but takes three times as long over one sequence.
    """
    conditions = [
        sizes.at_most(2 * filling, 3 * sequences),
        sizes.at_most(LEAST_FUSED_SHARE * filling, tokens),
    ]
    return 0 if 0 in conditions else element_count(conditions)


def _may_split(given: Mapping[str, ir.Value], sequences: Size, blocks: int, fewest_parts: int) -> Size:
    """1 if a whole sequence's `blocks` could leave much of the device idle.

    The lengths then decide, on the device. Sequences that are equally long are all split, or none is.
    """
    parts = fewest_parts if "cu_seqlens" in given else sizes.maximum(sequences, fewest_parts)
    tokens, room = ArrayType.of(given["k"]).shape[0], sizes.CORES // (fewest_parts * blocks)
    conditions = [
        sizes.at_most(SHORTEST_SPLIT_SEQUENCE, tokens),
        sizes.at_most(2 * SHORTEST_SPLIT_SEQUENCE, tokens * sizes.minimum(room, 2)),
        sizes.at_most(sequences, MOST_SPLIT_SEQUENCES),
        sizes.at_most(parts * blocks, sizes.CORES),
    ]
    return 0 if 0 in conditions else element_count(conditions)


@cache
def _segment_step(blocks: int, delta: bool, target: Target) -> Split:
    """Each further segment shortens two passes over the tokens, and lengthens the chain between them."""

    def passes(step: int, sequences: int, length: int, chip: Chip) -> list[Work]:
        tiles = sequences * blocks
        parts = max(min(chip.cores // (tiles * (1 + delta)) + delta, length // step + 2), 1)
        chunks = sizes.ceil_div(length, parts * STACKED_CHUNK)
        tokens, chain = (
            Work("", tiles, 0, 0, 0, round_trips=trips) for trips in (chunks, parts * (1 + delta))
        )
        return [tokens, chain, tokens]

    return best_split("tokens for each further segment", SEGMENT_STEPS, PROMPTS, passes, target)


def _packed(op: ArrayOp, names: Sequence[str]) -> dict[str, ir.Value]:
    """The op's inputs, with the batch axis of those named merged into their tokens."""
    given, types = op.inputs, op.input_types
    for name in names if len(types["q"].shape) == 4 else ():
        if name in given and len(shape := types[name].shape) > 1:
            given[name] = reshape(given[name], (element_count(shape[:2]), *shape[2:]))
    return given


def _shaped_like(op: ArrayOp, launch: ArrayOp) -> list[ir.Value]:
    pairs = zip(launch.results, op.results, strict=True)
    return [reshape(result, ArrayType.of(wanted).shape) for result, wanted in pairs]


def _some(given: Mapping[str, ir.Value], *names: str) -> dict[str, ir.Value]:
    return {name: given[name] for name in names if name in given}
