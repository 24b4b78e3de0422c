"""The launches of linear attention. All take their tokens packed along one axis.

A *segment* is a run of one sequence's tokens, and most sequences are a single one. Any segment maps
the state S on entry to M S + N. Where a sequence is split into several, M and N are found for all of
them at once and then chained, which gives each segment its entry state. Without the delta rule,
M is the diagonal matrix of the segment's decays.
"""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.linear_attention import STATE_AXES
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import BY_NAME, bf16, f32, i32
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.ir.symbolic import simplify
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp

SEGMENT_FIELDS = ("sequence", "start", "stop", "sequence_start", "sequence_stop")
PLANNED_TOGETHER = 64
"""Sequences are ordered in groups of this many."""
FEWEST_PARTS = {True: 3, False: 2}
"""By `delta`. Under that rule, summarising costs more than the tokens themselves, so halves gain nothing."""
SHORTEST_SPLIT_SEQUENCE = 1024
"""Below this, the two further launches take longer than they save. The fewest parts need twice as many."""
CHUNK_STEP, STACKED_CHUNK, LONGEST_CHUNK = 16, 32, 64
"""A stacked chunk's keys and queries are the rows of one wgmma, and its states need fewer registers."""
WIDEST_FUSED_KEY, WIDEST_HOPPER_KEY = 128, 256
"""What Hopper has registers for beside the work that `PrepareChunks` can take over, and without it."""
KEY_PANEL = 64
"""Hopper pads keys to a multiple of this."""
TMA_ELEMENTS = 8
"""TMA moves rows in units of 16 bytes."""
GATE_ROWS = 8
"""The numbers that a chunk keeps for each of its tokens."""
PREPARED = ("scores", "inverse", "gates", "decayed_q", "decayed_k", "keys_to_end", "chunk_decay")
"""What `PrepareChunks` may return."""


class PlanSegments(KernelOp, name="kernel.plan_segments"):
    """q, [cu_seqlens] -> a table of segments, and how many of its rows are used.

    Those of split sequences come first, and then the others, the longest first. `splits` has each
    split sequence's number, first row and number of rows, and `split_counts` counts those rows and
    those sequences. Without cu_seqlens, the `sequences` are equally long. `spare_rows` is the number
    of segments that would fill the device, or 0 to split nothing. Unless the guard `is_needed` holds,
    `segment_count` is empty, and that tells later ones to take the sequences as they are.

    With a `filling` above 0, which is that number too, a second launch may take part of the work, from the
    table `fused_segments`. `fused_rows` starts with the count of its rows there and the first of them, and
    `first_rows` has each sequence's row. One that it takes over part-way ends there in `segments`.
    """

    takes_slices = ("q",)
    delta = Attribute[bool]()
    step = Attribute[int](512)
    """A sequence has at most two segments, and one more for so many tokens."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        sequences, spare = (sizes.parse(options[name]) for name in ("sequences", "spare_rows"))
        results = {
            "segments": ArrayType((sequences + spare, len(SEGMENT_FIELDS)), i32),
            "segment_count": ArrayType((sizes.parse(options.get("is_needed", 1)),), i32),
            "splits": ArrayType((spare + 1, 3), i32),
            "split_counts": ArrayType((2,), i32),
        }
        if "filling" in options:
            results["fused_rows"] = ArrayType((sizes.parse(options["filling"]) + 2,), i32)
            results["fused_segments"] = results["segments"]
            results["first_rows"] = ArrayType((sequences,), i32)
        return results


class Recurrence(KernelOp):
    """A launch that runs over tokens."""

    takes_slices = ("q", "k", "v")
    delta = Attribute[bool]()
    scale = Attribute[float]()
    l2norm = Attribute[bool]()
    gate = Attribute[str]()
    gate_bound = Attribute[float](0.0)
    beta_activation = Attribute[str]("")
    state_layout = Attribute[str]()
    checkpoint_every = Attribute[int](0)


class PrepareChunks(Recurrence, name="kernel.prepare_chunks"):
    """The work of every chunk that needs no state, where it is too much to do beside the recurrence.

    Matrices are [H, T, columns], with a row for each token. The chunk at token t of sequence i has
    row `t // chunk + i` of `gates` and `chunk_decay`, which no other chunk has.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        heads, chunk, width = options["heads"], options["chunk"], options["key_width"]
        tokens, dtype = inputs["k"].shape[0], BY_NAME[options["operand_dtype"]]
        rows = simplify(tokens // chunk + sizes.parse(options["sequences"]))
        results = {"gates": ArrayType((rows, heads, GATE_ROWS, chunk), f32)}
        columns = {"scores": chunk, "inverse": chunk}
        if has_channel_gates(inputs):
            results["chunk_decay"] = ArrayType((rows, heads, width), f32)
            columns |= dict.fromkeys(("decayed_q", "decayed_k", "keys_to_end"), width)
        unused = () if options["delta"] else ("inverse", "decayed_k")
        return results | {
            name: ArrayType((heads, tokens, count), dtype)
            for name, count in columns.items()
            if name not in unused
        }


class SummarizeSegments(Recurrence, name="kernel.summarize_segments"):
    """N and M side by side, for each segment that has a successor: the final state from [0, I].

    Without the delta rule, that is N alone, and `decays` has M's diagonal.
    """

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        shape = (sizes.parse(options["rows"]), options["heads"], keys := inputs["k"].extent(2))
        if options["delta"]:
            return {"summaries": ArrayType((*shape, inputs["v"].extent(2) + keys), f32)}
        return {"summaries": ArrayType((*shape, inputs["v"].extent(2)), f32), "decays": ArrayType(shape, f32)}


class ChainSegments(KernelOp, name="kernel.chain_segments"):
    """summaries, splits, split_counts, [initial_state, pool, slots] -> split sequences' entry states."""

    state_layout = Attribute[str]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        summaries = inputs["summaries"]
        values = summaries.extent(3) - (0 if "decays" in inputs else summaries.extent(2))
        return {"entry_states": ArrayType((*summaries.shape[:3], values), f32)}


class ChainDecays(ChainSegments, name="kernel.chain_decays"):
    """The same with `decays`."""


class LinearAttentionKernel(Recurrence, name="kernel.linear_attention"):
    """With the option `exits`, it also returns the states at the ends of so many first segments, in f32."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        results = {"o": _output(inputs)}
        if "pool" not in inputs:
            extents = {"H": results["o"].extent(1), "dk": inputs["k"].extent(2), "dv": inputs["v"].extent(2)}
            state = map(extents.__getitem__, STATE_AXES[options["state_layout"]].split())
            results["state"] = ArrayType(
                (sizes.parse(options["sequences"]), *state), BY_NAME[options["state_dtype"]]
            )
        if "exits" in options:
            shape = results["o"].extent(1), inputs["k"].extent(2), inputs["v"].extent(2)
            results["exit_states"] = ArrayType((sizes.parse(options["exits"]), *shape), f32)
        return results | _updated(inputs)


class LinearAttentionStepKernel(Recurrence, name="kernel.linear_attention_step"):
    drafts = Attribute[int]()
    """Tokens of each sequence, unless there are `cu_seqlens`. Those need as many sequences as tokens."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"o": _output(inputs)} | _updated(inputs)


def has_channel_gates(inputs: Inputs) -> bool:
    return "log_gate" in inputs and len(inputs["log_gate"].shape) == 3


def _output(inputs: Inputs) -> ArrayType:
    q, v = inputs["q"], inputs["v"]
    return ArrayType((q.shape[0], max(q.extent(1), v.extent(1)), v.extent(2)), q.dtype)


def _updated(inputs: Inputs) -> Results:
    return {name: inputs[name] for name in ("pool", "checkpoints") if name in inputs}


def why_heads_miss_hopper(types: Inputs, widest_key: int) -> str | None:
    dk, dv = types["k"].extent(2), types["v"].extent(2)
    if dk > widest_key or dk % TMA_ELEMENTS or dv % TMA_ELEMENTS:
        return f"it needs dk up to {widest_key}, and dk and dv multiples of {TMA_ELEMENTS}, not {dk} and {dv}"
    return None


def why_not_fused_kda(types: Inputs) -> str | None:
    """Whether Hopper can decay a chunk's keys and queries beside the recurrence."""
    if not has_channel_gates(types) or types["k"].dtype != bf16 or types["k"].extent(2) != WIDEST_FUSED_KEY:
        return f"it is for gates on each channel, and keys of {WIDEST_FUSED_KEY} in bf16"
    return why_heads_miss_hopper(types, WIDEST_FUSED_KEY)
