"""Dense attention as launches."""

from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler import ir

from tilegate.dialect.graph.attention import Attention
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import parent_of
from tilegate.dialect.ir.sizes import Size, ceil_div
from tilegate.dialect.kernels.attention import (
    CPU_SPLIT_ROWS,
    FEW_SPLITS,
    GPU_SPLIT_ROWS,
    WIDEST_PART,
    AttentionKernel,
    CombineAttention,
    SplitKvAttention,
    equal_blocks,
)
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches
from tilegate.passes.kernels.variants import results_of
from tilegate.passes.kernels.winners import keeps_old_launches

SHORTEST_SPLIT = 128
FEWEST_KEYS = 512
"""Only so many pay for a tile's start, and for the combine kernel where that has many queries."""
KEYS_PER_QUERY = 16
"""With fewer, the states' trip through memory costs more than equal runs could save."""
MOST_SEQUENCES = 2**15
"""The plan multiplies them by the runs."""
WIDEST_SHARING = 128
"""Two blocks with such heads fit into an SM."""
BRIEF_BYTES = 384 * 1024
"""With more keys and values for each SM, memory is the limit, and a second block's loads only hinder."""


class _Plan(NamedTuple):
    runs: Size
    """How many equal ones the keys of all sequences are cut into, under the guard `splits`."""
    splits: Size
    is_decoding: Size = 0
    """The guard under which whole sequences too gain by the small tiles of split-KV."""
    shares_sms: Size = 0
    has_few_tiles: Size = 0


@launches.register
def _attention(op: Attention, target: Target) -> Sequence[ir.Value]:
    """A few queries cannot fill the device, so split-KV shares out their keys. The sizes of a call decide."""
    if keeps_old_launches(parent_of(parent_of(op))):
        return AttentionKernel.apply(op.inputs, **op.options).results
    runs, gains, is_decoding, shares_sms, has_few_tiles = _plan(op, target)
    sequences = op.input_types["q"].shape[0]
    is_split, out = gains * sizes.at_most(sequences, MOST_SEQUENCES), None
    for guard, kind in (
        ((1 - is_decoding) * (1 - has_few_tiles), {}),
        ((1 - is_decoding) * has_few_tiles, {"has_few_tiles": True}),
        (is_decoding * (1 - shares_sms), {"is_decoding": True}),
        (is_decoding * shares_sms, {"is_decoding": True, "shares_sms": True}),
    ):
        if guard != 0:
            options = {"only_if": str(guard * (1 - is_split)), **kind}
            out = AttentionKernel.apply(op.inputs | {"out": out}, **op.options, **options).result
    if is_split == 0:
        return [out]
    given = op.inputs
    sinks, splits = given.pop("sinks", None), (runs + sequences - 1) * is_split
    split = SplitKvAttention.apply(given, **op.options, splits=str(splits), only_if=str(is_split))
    for guard, are_few in combine_variants(runs, sequences, target):
        inputs = results_of(split) | {"sinks": sinks, "out": out}
        out = CombineAttention.apply(inputs, only_if=str(is_split * guard), has_few_splits=are_few).result
    return [out]


def combine_variants(runs: Size, sequences: Size, target: Target) -> list[tuple[Size, bool | None]]:
    """Each one's guard, and its option `has_few_splits`."""
    are_few = sizes.at_most(runs // (FEW_SPLITS + 1) + 1, sequences) if target.is_gpu else 1
    return [(guard, kind) for guard, kind in ((1 - are_few, None), (are_few, True)) if guard != 0]


def _plan(op: Attention, target: Target) -> _Plan:
    q, k, v = (op.input_types[name] for name in "qkv")
    rows = q.shape[1] * (q.extent(2) // k.extent(2))
    tile_rows = GPU_SPLIT_ROWS if target.is_gpu else CPU_SPLIT_ROWS
    tiles = sizes.maximum(ceil_div(rows, tile_rows), 1) * (k.extent(2) * ceil_div(v.extent(3), WIDEST_PART))
    sequences, is_decoding = sizes.maximum(q.shape[0], 1), sizes.at_most(rows, tile_rows)
    keys = sizes.minimum(k.shape[1], op.window) if op.window else k.shape[1]
    runs = sizes.minimum(sizes.CORES // tiles, sequences * ceil_div(keys, SHORTEST_SPLIT))
    each = runs // sequences
    if not target.is_gpu:
        # A core multiplies a tile's padding too, so short tiles gain even if they get just one split.
        return _Plan(sizes.maximum(each, 1) * sequences, is_decoding)
    may_split = 0 if isinstance(bound := op.window or keys, int) and bound < FEWEST_KEYS else 1
    fills = may_split * sizes.at_most((1 - is_decoding) * FEWEST_KEYS, keys) * sizes.at_most(2, each)
    if not (target.warpgroup_warps and k.dtype.bits == 16):  # other blocks share SMs, which evens out waves
        return _Plan(each * sequences, fills)
    # Blocks take equally many tiles, and keep memory busy unless they are only about half of the SMs.
    are_few = sizes.at_most(15 * equal_blocks(sequences * tiles), 8 * sizes.CORES)
    shares_sms: Size = 0
    if max(widths := (k.extent(3), v.extent(3))) <= WIDEST_SHARING:
        head_bytes = keys * (sum(widths) * k.dtype.bytes)
        is_brief = sizes.at_most(sequences * tiles * head_bytes, BRIEF_BYTES * sizes.CORES)
        shares_sms = sizes.at_most(sizes.CORES + 1, sequences * tiles) * sizes.any_of(is_brief, are_few)
    evens = may_split * is_decoding * are_few * (1 - shares_sms) * sizes.at_most(2, runs)
    evens *= sizes.at_most(sizes.maximum(rows * KEYS_PER_QUERY, FEWEST_KEYS), keys)
    # A causal prompt's tiles grow from nothing, so a long and a short one take no longer than the longest.
    is_prompt = sizes.at_most(k.shape[1], q.shape[1]) if op.causal and not op.window else 0
    one_wave, two_waves = (sizes.at_most(sequences * tiles, n * sizes.CORES) for n in (1, 2))
    has_few_tiles = sizes.any_of(one_wave, is_prompt * two_waves)
    return _Plan(runs, sizes.any_of(fills, evens), is_decoding, shares_sms, has_few_tiles)
