"""Gives GEMMs and MoE layers a variant for the handful of tokens of a decoding step."""

from iree.compiler import ir

from tilegate.dialect.formats import FORMATS
from tilegate.dialect.graph.arrays import storage_of
from tilegate.dialect.graph.moe import Route
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import find, producer, replace
from tilegate.dialect.kernels.fused import Fused
from tilegate.dialect.kernels.gemm import Gemv, GroupedGemm, count_products, numbered
from tilegate.dialect.kernels.kernel import KernelOp, kernel_of
from tilegate.dialect.kernels.quantization import decoded_depth
from tilegate.dialect.kernels.routing import Combine
from tilegate.dialect.targets import Target
from tilegate.passes.dead_code import erase_unused
from tilegate.passes.graph.tracing import is_updated_before, readers
from tilegate.passes.kernels.experts import ExpertGemvs, Experts
from tilegate.passes.kernels.variants import guard_of, results_of, under
from tilegate.passes.kernels.winners import keeps_old_launches
from tilegate.passes.manager import compiler_pass

REREAD_BYTES = 16 * 2**20
"""What the rows of a GEMV may read together, from L2, in the time that a GEMM would take."""
FUSED_REREAD_BYTES = 24 * 2**20
"""The same, where a prologue can save a launch."""
LEAST_ROW_BYTES = 4096
"""A warp takes no less time for a shorter row of weights."""
EXPERTS_TO_A_PAIR = 2
"""With so many, few pairs choose the same, and those find its weights in L2."""
PAIR_BYTES = 256 * 2**20
"""With fewer experts, what all pairs may read in the time that sorting them would take."""
STREAMING_LEAD = 2
"""Weights that need no decoding stream so well in tiles that sorting pays at so many times fewer pairs."""
MOST_STAGED = 24 * 1024
"""The elements of x that a GEMV of quantised weights keeps in shared memory; half as many, if quantised."""
DECODED_PAIRS = {1: 24, 2: 16}
"""By the weights in a byte. Each pair decodes its own, so with more, sorting them pays."""
DECODED_ROWS = 256
"""Unless the sorted tiles would leave each SM fewer rows of weights, which are too few warps to decode."""
WIDENED_PAIRS, WIDENED_BYTES = 32, 56 * 2**20
"""The limits beside quantised activations, where GEMVs decode to f32 and tiles need not decode."""
MOST_ROWS = 16
MOST_RANKED = 512
"""The logits of a token that every block of a GEMV can afford to rank."""
LEAST_BYTES = 8192
"""A smaller matrix is not worth a kernel more."""
LEAST_CPU_BYTES, CPU_EXPERTS_TO_A_PAIR = 2**18, 4


@compiler_pass("split-off-gemvs")
def split_off_gemvs(module: ir.OpView, target: Target) -> None:
    """Multiply one token, or a few, as vectors: with no tiles to fill, and no sort by expert."""
    if keeps_old_launches(module):
        return
    layers = [experts for combine in find(module, Combine) if (experts := Experts.of(combine))]
    taken = {op for experts in layers for op in experts.gemms}
    gemms = [op for op in find(module, GroupedGemm) if not (op in taken or op.x_format)]
    dense = [op for op in gemms if not ("groups" in op.names or op.group_rows)]
    if not target.chip:
        return _split_for_cpu(module, layers, dense)
    for experts in layers:
        if all(map(_suits_gemv, experts.gemms)) and _can_stage(experts.down, experts.up.top_k):
            _split_experts(experts, _most_tokens(experts, target.chip.cores), _router_of(experts))
    for op in filter(_suits_gemv, dense):
        _split_dense(op, _most_rows(op))
    erase_unused(module)


def _split_for_cpu(module: ir.OpView, layers: list[Experts], dense: list[GroupedGemm]) -> None:
    """Rereading weights is slow there. A launch costs little, so the router keeps its own."""

    def suits(op: GroupedGemm) -> bool:
        return _suits_gemv(op) and _weight_bytes(op) >= LEAST_CPU_BYTES

    for experts in layers:
        if all(map(_suits_gemv, experts.gemms)) and suits(experts.up):
            tokens = experts.sort.options["experts"] // (CPU_EXPERTS_TO_A_PAIR * experts.up.top_k)
            _split_experts(experts, min(max(tokens, 1), MOST_ROWS), None)
    for op in filter(suits, dense):
        _split_dense(op, 1)
    erase_unused(module)


def _suits_gemv(op: GroupedGemm) -> bool:
    is_fixed = all(isinstance(size, int) for size in op.input_types["w"].shape)
    return is_fixed and not op.tiling and _weight_bytes(op) >= LEAST_BYTES and _can_stage(op, 1)


def _can_stage(op: GroupedGemm, rows: int) -> bool:
    elements = rows * decoded_depth("x", op.input_types, op.options)
    return "w_format" not in op.options or elements * (2 if op.x_format else 1) <= MOST_STAGED


def _weight_bytes(op: GroupedGemm) -> int:
    """Of one matrix for each of its products."""
    matrices = [op.input_types[numbered("w", n)] for n in range(count_products(op.input_types))]
    return sum(w.extent(1) * w.extent(2) * w.dtype.bytes for w in matrices)


def _read_bytes(op: GroupedGemm) -> int:
    """What could be read in the time that a GEMV takes for one row."""
    w = op.input_types["w"]
    return _weight_bytes(op) * max(1, LEAST_ROW_BYTES // (w.extent(2) * w.dtype.bytes))


def _most_rows(op: GroupedGemm) -> int:
    """Of a dense GEMV. Decoding steps are padded to powers of two."""
    reread = FUSED_REREAD_BYTES if isinstance(producer(storage_of(op.inputs["x"])), Fused) else REREAD_BYTES
    rows = min(max(reread // _read_bytes(op), 1), MOST_ROWS)
    return 1 << rows.bit_length() - 1


def _most_tokens(experts: Experts, cores: int) -> int:
    """Each pair needs an SM."""
    sort, up, down, shared, _ = experts
    format = FORMATS.get(up.options.get("w_format", ""))
    read = sum(map(_weight_bytes if format else _read_bytes, (up, down)))
    pairs = max(sort.options["experts"] // EXPERTS_TO_A_PAIR, PAIR_BYTES // read)
    filling = cores * DECODED_ROWS // up.input_types["w"].extent(1)
    if up.x_format:
        pairs = min(pairs, WIDENED_PAIRS, WIDENED_BYTES // read)
    elif format:
        pairs = min(pairs, max(DECODED_PAIRS[format.per_byte], filling))
    else:
        pairs //= STREAMING_LEAD
    pairs = max(pairs, up.top_k)
    return min([min(pairs, cores) // up.top_k, MOST_ROWS, *map(_most_rows, shared)])


def _split_dense(op: GroupedGemm, most: int) -> None:
    if (is_few := sizes.at_most(op.output_types["y"].shape[0], most)) == 0:
        return
    with ir.InsertionPoint(op), op.location:
        options = {"label": f"{op.label}_gemv", "most_rows": most, "only_if": guard_of(is_few)}
        options = op.options | options | {"why": [_why(most), *op.why]}
        replace(op, Gemv.apply(op.inputs | results_of(under(op, 1 - is_few)), **options).results)


def _split_experts(experts: Experts, most: int, route: KernelOp | None) -> None:
    _, up, _, shared, combine = experts
    if not most or (is_few := sizes.at_most(experts.tokens, most)) == 0:
        return
    gemvs = ExpertGemvs(experts, "gemv", _why(most), guard_of(is_few), most)
    with ir.InsertionPoint(up), up.location:
        inputs = gemvs.activate(route)
    with ir.InsertionPoint(shared[-1] if shared else combine), combine.location:
        inputs |= gemvs.shared()
    with ir.InsertionPoint(combine), combine.location:
        replace(combine, gemvs.combine(inputs | results_of(under(combine, 1 - is_few))).results)
    for op in [*experts.gemms, *filter(None, [route])] if is_few != 1 else ():
        op.only_if = str(1 - is_few)


def _router_of(experts: Experts) -> KernelOp | None:
    """The launch that chooses the experts, if it does so for them alone and a warp holds its logits."""
    sort, up, _, _, combine = experts
    route = producer(storage_of(sort.inputs["ids"]))
    if not isinstance(route, kernel_of(Route)) or route.input_types["logits"].extent(1) > MOST_RANKED:
        return None
    ids, weights = route.results
    is_own = list(readers(ids)) == [sort] and list(readers(weights)) == [combine]
    is_whole = "weights" in combine.inputs and combine.inputs["weights"] == weights
    is_whole = is_whole and not is_updated_before(route.operands, up)
    return route if is_own and is_whole and not route.tiling else None


def _why(most: int) -> str:
    return f"up to {most} tokens are multiplied as vectors, as reading the weights is all the work"
