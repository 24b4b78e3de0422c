"""The launches of dense attention: one that takes all of a query's keys, and the two of split-KV."""

from tilegate.dialect.graph.arguments import Inputs, Options, Results
from tilegate.dialect.graph.attention import Attention
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.ir.ops import Attribute
from tilegate.dialect.ir.types import ArrayType
from tilegate.dialect.kernels.kernel import KernelOp

GPU_SPLIT_ROWS, CPU_SPLIT_ROWS = 64, 16
"""The queries that a block of split-KV is expected to take. Any other number is only slower."""
FEW_SPLITS = 8
WIDEST_PART = 256
"""The output that a warp has registers for. Blocks share a wider head's values, and each finds the scores."""


def most_rows(*head_widths: int) -> int:
    """Of a tile. Narrow heads gain by a third warpgroup, as a softmax takes twice as long as their MMAs."""
    return 192 if max(head_widths) <= 64 else 128


def equal_blocks(tiles: sizes.Size) -> sizes.Size:
    """For decoding: the fewest that need no more waves than a full device, and so end together."""
    return sizes.ceil_div(tiles, sizes.maximum(sizes.ceil_div(tiles, sizes.CORES), 1))


class AttentionKernel(KernelOp, name="kernel.attention"):
    """As `tg.attention`."""

    scale = Attribute[float | None](None)
    causal = Attribute[bool](False)
    window = Attribute[int | None](None)
    chunked = Attribute[bool](False)
    softcap = Attribute[float | None](None)
    is_decoding = Attribute[bool](False)
    """Whether a kv head is expected to have at most `GPU_SPLIT_ROWS` queries. More are only slower."""
    has_few_tiles = Attribute[bool](False)
    """Whether tall tiles of queries would leave SMs idle, or waiting for the one with the most keys."""
    shares_sms = Attribute[bool](False)
    """Whether two blocks of decoding should run on an SM, where each hides the other's waits."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return Attention.infer({name: inputs[name] for name in inputs if name != "out"}, options)


class SplitKvAttention(AttentionKernel, name="kernel.split_kv_attention"):
    """q, k, v, [key_mask] -> the online softmax's state after each split of each sequence's keys.

    The keys of all sequences, laid end to end, are cut into equal runs, and those into splits where a
    sequence ends. So there is room for `splits` in all: one for each run and each sequence, less one.
    """

    splits = Attribute[str]()

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        _, queries, heads, width = Attention.infer(inputs, options)["out"].shape
        states = queries * heads, sizes.parse(options["splits"])
        statistics = dict.fromkeys(("row_max", "row_sum"), ArrayType(states, f32))
        return {"partial_out": ArrayType((*states, width), f32), **statistics}


class CombineAttention(KernelOp, name="kernel.combine_attention"):
    """partial_out, row_max, row_sum, [sinks], out -> out, from the splits' states in their order."""

    has_few_splits = Attribute[bool](False)
    """Whether sequences of like lengths have about `FEW_SPLITS` at most. Any other number is only slower."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        return {"out": inputs["out"]}
