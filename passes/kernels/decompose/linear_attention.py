"""Linear attention as launches."""

from collections.abc import Mapping, Sequence

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.linear_attention import RECURRENCE_DEFAULTS, LinearAttention, LinearAttentionStep
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import ArrayOp
from tilegate.dialect.ir.sizes import Size
from tilegate.dialect.ir.symbolic import element_count, simplify
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.linear_attention import (
    PLANNED_TOGETHER,
    SHORTEST_SPLIT_SEQUENCE,
    ChainSegments,
    LinearAttentionKernel,
    LinearAttentionStepKernel,
    PlanSegments,
    SummarizeSegments,
)
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches

PER_TOKEN = ("q", "k", "v", "log_gate", "beta")
WIDEST_SPLIT_KEY = 128
"""Chaining segments keeps a dk x dk matrix in registers."""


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
    may_split = _may_split(ArrayType.of(given["k"]), sequences, heads, target)
    spare_rows = 0 if may_split == 0 else may_split * (sizes.CORES // heads)

    plan = PlanSegments.apply(
        _some(given, "q", "cu_seqlens"),
        sequences=str(sequences),
        spare_rows=str(spare_rows),
        only_if=str(is_prefill),
    )
    given["segments"], given["segment_count"], sequence_segments = plan.results
    if may_split != 0:
        names = ("k", "v", "log_gate", "beta", "A_log", "dt_bias", "segments", "segment_count")
        rows = may_split * (sequences + spare_rows)
        summarize = SummarizeSegments.apply(
            _some(given, *names), **options, heads=heads, rows=str(rows), only_if=str(may_split)
        )
        states = _some(given, "initial_state", "pool", "slots")
        given["entry_states"] = ChainSegments.apply(
            {"summaries": summarize.result, "sequence_segments": sequence_segments, **states},
            state_layout=options["state_layout"],
            only_if=str(may_split),
        ).result
    launch: ArrayOp = LinearAttentionKernel.apply(
        given, **options, sequences=str(sequences), only_if=str(is_prefill)
    )
    if is_decoding != 0:
        given = op.inputs | dict(zip(launch.output_types, launch.results, strict=True))
        launch = LinearAttentionStepKernel.apply(given, **options, drafts=1, only_if=str(is_decoding))
    return _shaped_like(op, launch)


@launches.register
def _linear_attention_step(op: LinearAttentionStep, target: Target) -> Sequence[ir.Value]:
    q, options = op.input_types["q"], RECURRENCE_DEFAULTS | op.options
    given, drafts = _packed(op, (*PER_TOKEN, "checkpoints")), q.extent(1) if len(q.shape) == 4 else 1
    return _shaped_like(op, LinearAttentionStepKernel.apply(given, **options, drafts=drafts))


def _is_decoding(op: LinearAttention, sequences: Size) -> Size:
    """1 where a server's batch has a token to a sequence, so that chunks would be all padding."""
    types = op.input_types
    if not {"cu_seqlens", "pool"} <= types.keys() or {"checkpoints", "initial_state"} & types.keys():
        return 0
    return sizes.at_most(types["q"].shape[0], sequences)


def _may_split(k: ArrayType, sequences: Size, heads: int, target: Target) -> Size:
    """1 if whole sequences could leave much of the device idle. Their lengths then decide, on the device."""
    if not target.is_gpu or k.extent(2) > WIDEST_SPLIT_KEY:
        return 0
    conditions = [
        sizes.at_most(SHORTEST_SPLIT_SEQUENCE, k.shape[0]),
        sizes.at_most(sequences, PLANNED_TOGETHER),
        sizes.at_most(sizes.maximum(sequences, 3) * heads, sizes.CORES),
    ]
    return 0 if 0 in conditions else element_count(conditions)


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
