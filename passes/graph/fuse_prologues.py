"""Lets a GEMV compute its own row of x, so that a decoding step launches no kernel for a norm."""

from iree.compiler import ir

from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.builders import reshape
from tilegate.dialect.graph.ordinary import Elementwise, Reduce
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import body_of, find, producer, replace
from tilegate.dialect.kernels.fused import Fused
from tilegate.dialect.kernels.gemm import Gemv, numbered
from tilegate.dialect.kernels.regions import Region, as_matrix, is_row_sum
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.graph import tracing
from tilegate.passes.graph.tracing import has_shape, is_updated_before, keeps_matrix
from tilegate.passes.manager import compiler_pass

LONGEST_ROW = 8192
"""Every block computes the row anew, and keeps it in shared memory."""


@compiler_pass("fuse-prologues")
def fuse_prologues(module: ir.OpView, target: Target) -> None:
    """Skip a fused kernel at the sizes at which only GEMVs read its result, and they can do its work."""
    for fused in find(module, Fused) if target.is_gpu else ():
        readers = list(tracing.readers(fused.results[0]))
        if not (gemvs := [op for op in readers if isinstance(op, Gemv)]):
            continue
        beyond = {str(1 - sizes.parse(op.only_if)) for op in gemvs}
        guards = {getattr(op, "only_if", "1") for op in readers if not isinstance(op, Gemv)}
        region = _as_prologue(fused, gemvs[0])
        if not guards <= beyond:
            fused.why = [*fused.why, "it is no GEMV's prologue, as another kernel needs its result as well"]
        elif region is None or not all(_has_room(op, fused, region) for op in gemvs):
            fused.why = [
                *fused.why,
                "it is no GEMV's prologue, as that does only a norm's work on a short row",
            ]
        else:
            for op in gemvs:
                _take_over(op, fused, region)
            if guards:
                fused.only_if = " or ".join(sorted(guards))
    erase_unused(module)


def _as_prologue(fused: Fused, gemv: Gemv) -> Region | None:
    """The first argument has the shape of x, and takes its name."""
    matrix = gemv.input_types["x"]
    is_plain = fused.is_pure and len(fused.results) == 1
    if not (is_plain and has_shape(fused.result, matrix) and matrix.extent(1) <= LONGEST_ROW):
        return None

    def is_followed(array: ir.Value) -> bool:
        op = producer(array)
        return keeps_matrix(op) or (is_row_sum(op) and has_shape(array.owner.operands[0], matrix))

    leaves = tracing.leaves_of(fused.yielded, matrix, is_followed) or []
    leaves.sort(key=lambda leaf: not has_shape(leaf, matrix))
    if not leaves or not has_shape(leaves[0], matrix) or any(producer(storage_of(v)) for v in leaves):
        return None
    named = {numbered("before", number): leaf for number, leaf in enumerate(leaves[1:])}
    region = Region({"x": leaves[0]} | named, fused.yielded[0])
    return region if any(isinstance(op, Elementwise) for op in region.ops) else None


def _has_room(op: Gemv, fused: Fused, region: Region) -> bool:
    read = [name for name, array in op.inputs.items() if storage_of(array) == fused.result]
    is_small = len(op.operands) + len(region.arguments) <= tracing.MOST_INPUTS + len(op.results)
    is_whole_row = read == ["x"] and has_shape(op.inputs["x"], as_matrix(fused.result))
    return is_whole_row and is_small and not is_updated_before(fused.operands, op)


def _take_over(op: Gemv, fused: Fused, region: Region) -> None:
    outer = dict(zip(body_of(fused).arguments, fused.operands, strict=True))
    work = "the norm" if any(isinstance(each, Reduce) for each in region.ops) else "the elementwise work"
    why = [*op.why, f"its prologue does {work} of {fused.label}, which saves that launch"]
    with ir.InsertionPoint(op), op.location:
        arrays = {
            name: reshape(outer[storage_of(leaf)], as_matrix(leaf).shape)
            for name, leaf in region.arguments.items()
        }
        replace(op, op.like(op.inputs | arrays, prologue=region, why=why).results)
