"""The launches of linear attention. All take their tokens packed along one axis.

A *segment* is a run of one sequence's tokens, and most sequences are a single one. Any segment maps
the state S on entry to M S + N. Where a sequence is split into several, M and N are found for all of
them at once and then chained, which gives each segment its entry state.
"""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.linear_attention import STATE_AXES
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import BY_NAME, f32, i32
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp

SEGMENT_FIELDS = ("sequence", "start", "stop", "sequence_start", "sequence_stop")
PLANNED_TOGETHER = 64
"""Sequences are ordered in groups of this many, and split only if they are all in one."""
SHORTEST_SPLIT_SEQUENCE = 2048
"""Below this, the two further launches take longer than they save."""


class PlanSegments(KernelOp, name="kernel.plan_segments"):
    """q, [cu_seqlens] -> a table of segments, the longest first, and how many of its rows are used.

    `sequence_segments` has each sequence's first row and number of rows. Without cu_seqlens, the
    `sequences` are equally long. `spare_rows` is the number of segments that would fill the device,
    or 0 to split nothing.
    """

    takes_slices = ("q",)

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        sequences, spare = (sizes.parse(options[name]) for name in ("sequences", "spare_rows"))
        return {
            "segments": ArrayType((sequences + spare, len(SEGMENT_FIELDS)), i32),
            "segment_count": ArrayType((1,), i32),
            "sequence_segments": ArrayType((sequences, 2), i32),
        }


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


class SummarizeSegments(Recurrence, name="kernel.summarize_segments"):
    """N and M side by side, for each segment that has a successor: the final state from [0, I]."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        keys, values = inputs["k"].extent(2), inputs["v"].extent(2)
        shape = (sizes.parse(options["rows"]), options["heads"], keys, values + keys)
        return {"summaries": ArrayType(shape, f32)}


class ChainSegments(KernelOp, name="kernel.chain_segments"):
    """summaries, sequence_segments, [initial_state, pool, slots] -> split sequences' entry states."""

    state_layout = Attribute[str]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        summaries = inputs["summaries"]
        return {
            "entry_states": ArrayType((*summaries.shape[:3], summaries.extent(3) - summaries.extent(2)), f32)
        }


class LinearAttentionKernel(Recurrence, name="kernel.linear_attention"):
    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        results = {"o": _output(inputs)}
        if "pool" not in inputs:
            extents = {"H": results["o"].extent(1), "dk": inputs["k"].extent(2), "dv": inputs["v"].extent(2)}
            state = map(extents.__getitem__, STATE_AXES[options["state_layout"]].split())
            results["state"] = ArrayType(
                (sizes.parse(options["sequences"]), *state), BY_NAME[options["state_dtype"]]
            )
        return results | _updated(inputs)


class LinearAttentionStepKernel(Recurrence, name="kernel.linear_attention_step"):
    drafts = Attribute[int]()
    """Tokens of each sequence, unless there are `cu_seqlens`. Those need as many sequences as tokens."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"o": _output(inputs)} | _updated(inputs)


def _output(inputs: Inputs) -> ArrayType:
    q, v = inputs["q"], inputs["v"]
    return ArrayType((q.shape[0], max(q.extent(1), v.extent(1)), v.extent(2)), q.dtype)


def _updated(inputs: Inputs) -> Results:
    return {name: inputs[name] for name in ("pool", "checkpoints") if name in inputs}
