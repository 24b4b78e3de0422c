"""The short causal convolution as a launch."""

from collections.abc import Sequence

from iree.compiler import ir

from tilegate.dialect.graph.builders import reshape, shape_of
from tilegate.dialect.graph.convolution import CausalConv
from tilegate.dialect.graph.terms import COLUMNS, TOKENS, Term
from tilegate.dialect.ir.symbolic import are_equal, element_count
from tilegate.dialect.ir.types import dtype_of
from tilegate.dialect.kernels.convolution import CausalConvKernel
from tilegate.dialect.targets import Target
from tilegate.passes.kernels.decompose.rules import launches


@launches.register
def _causal_conv(op: CausalConv, target: Target) -> Sequence[ir.Value]:
    """Some columns of a wider matrix are read where they lie."""
    x, (tokens, channels), first = op.inputs["x"], op.input_types["x"].shape, None
    term = Term.of(reshape(x, (tokens, 1, channels)))
    pitch, is_verbatim = (
        term.strides[TOKENS],
        term.strides[COLUMNS] == 1 and dtype_of(term.array) == dtype_of(x),
    )
    is_slice = is_verbatim and term.lies_within(pitch)
    if is_slice and are_equal(tokens * pitch, element_count(shape_of(term.array))):
        x, first = reshape(term.array, (tokens, pitch)), term.offset
    return CausalConvKernel.apply(op.inputs | {"x": x}, **op.options, first_column=first).results
