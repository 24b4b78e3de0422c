"""PyTorch's own catalogue of operators, `OpInfo`, as models with their inputs."""

import random
import re
from contextlib import suppress
from functools import cache
from math import inf, nan

import pytest
import torch
from torch.utils import _pytree as pytree

import tilegate as tg

LINEAR_ALGEBRA = """linalg. cholesky geqrf logdet lu matrix_exp norm.nuc ormqr pca_lowrank pinverse qr svd
triangular_solve"""
FFT = "fft. stft istft"
SPARSE = "sparse. to_sparse"
SPECIAL = "special. digamma erfinv i0 igamma lgamma mvlgamma polygamma signal.windows.kaiser"
RANDOM = """bernoulli cauchy exponential geometric log_normal multinomial normal rand uniform
nn.functional.alpha_dropout nn.functional.dropout nn.functional.feature_alpha_dropout.with_train
nn.functional.fractional_max_pool nn.functional.rrelu"""
UNDEFINED = "empty new_empty resize_"
"""Their results are whatever memory held."""
LEFT_OUT = (*" ".join([LINEAR_ALGEBRA, FFT, SPARSE, SPECIAL, RANDOM, UNDEFINED]).split(), "jiterator")

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool]
TOLERANCES = {torch.float32: (1e-5, 1e-5), torch.float16: (1e-3, 1e-3), torch.bfloat16: (1.6e-2, 1e-3)}
"""Relative and absolute."""
EDGES = [nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-6, 100.0, -100.0, 1e5]
ORDERING = "sort argsort msort topk kthvalue median nanmedian max. min. aminmax cum logcumsumexp logsumexp"
"""Besides elementwise ops and reductions, these are also given special values."""
ANY_OF_EQUALS = {"topk", "sort", "kthvalue", "median", "nanmedian", "mode"}
"""Which of equal elements they point to is not defined."""


@cache
def catalogue():
    pytest.importorskip("expecttest", reason="torch's test helpers import it")
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db if not op.full_name.startswith(LEFT_OUT) and dtypes_of(op)}


def dtypes_of(op):
    return [dtype for dtype in DTYPES if dtype in op.supported_dtypes("cpu")]


class Sample(torch.nn.Module):
    """One call of an operator. Its tensors are the arguments, after one that is always there."""

    def __init__(self, op, call):
        super().__init__()
        self.op = op
        self.leaves, self.structure = pytree.tree_flatten((call.input, call.args, call.kwargs))
        self.tensors = [torch.zeros(1), *(x.detach() for x in self.leaves if torch.is_tensor(x))]

    def forward(self, *tensors):
        given = iter(tensors[1:])
        leaves = [next(given) if torch.is_tensor(x) else x for x in self.leaves]
        first, arguments, keywords = pytree.tree_unflatten(leaves, self.structure)
        return pytree.tree_leaves(self.op(first, *arguments, **keywords))

    @property
    def is_out_of_scope(self):
        """Whether it asks for float64, complex or random numbers."""
        dtypes = [getattr(x, "dtype", x) for x in self.leaves if isinstance(x, torch.dtype | torch.Tensor)]
        is_wide = any(dtype == torch.float64 or dtype.is_complex for dtype in dtypes)
        return is_wide or bool(pytree.tree_unflatten(self.leaves, self.structure)[2].get("dropout_p"))

    def __repr__(self):
        shown = [f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in self.leaves]
        return f"{self.op.full_name}{pytree.tree_unflatten(shown, self.structure)}"


def samples(op, seed):
    """The largest in the operator's first type, one more in another, and one with special values."""
    draw, (first, *others) = random.Random(f"{op.full_name} {seed}"), dtypes_of(op)

    def all_of(dtype):
        torch.manual_seed(seed)
        calls = [Sample(op, call) for call in op.sample_inputs("cpu", dtype)]
        calls = [call for call in calls if not call.is_out_of_scope] or calls
        return draw.sample(calls, len(calls))

    def size(sample):
        return min(sample.tensors[:2][-1].numel(), 20)

    chosen = [max(all_of(first), key=size), *all_of(draw.choice(others or [first]))[:1]]
    if first.is_floating_point and _takes_any_values(op):
        chosen.append(special := max(all_of(first), key=size))
        special.tensors[1:] = [_with_edges(x, draw) for x in special.tensors[1:]]
    return chosen


def _takes_any_values(op):
    kinds = ("UnaryUfuncInfo", "BinaryUfuncInfo", "ReductionOpInfo")
    name = op.full_name
    return type(op).__name__ in kinds or name.startswith(tuple(ORDERING.split())) or "max_pool" in name


def _with_edges(x, draw):
    if not x.is_floating_point():
        return x
    flat, count = x.flatten().clone(), min((x.numel() + 1) // 2, len(EDGES))
    flat[draw.sample(range(len(flat)), count)] = torch.tensor(draw.sample(EDGES, count), dtype=x.dtype)
    return flat.view(x.shape)


def outcome(sample):
    """Either "right" or the refusal. A wrong result raises."""
    try:
        module = tg.compile(sample, *sample.tensors, target="cpu")
    except (tg.CompileError, tg.InputError) as refusal:
        is_of_argument = isinstance(refusal, tg.InputError)
        assert is_of_argument or re.search(r"\.py:\d+:", str(refusal)), f"{sample} names no line: {refusal}"
        return f"refused: {refusal}"
    results = module(*(x.clone() for x in sample.tensors))
    expected = [y for y in sample(*(x.clone() for x in sample.tensors)) if torch.is_tensor(y)]
    compared = list(zip(results, expected, _more_precisely(sample, expected), strict=True))
    has_ties = sample.op.full_name in ANY_OF_EQUALS and len((x := sample.tensors[1]).unique()) < x.numel()
    for actual, wanted, precise in compared[: 1 if has_ties else None]:
        assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), sample
        is_right = _are_close(actual, wanted) | _are_close(actual, precise)
        wrong = f"got {actual[~is_right][:4]}; expected {wanted[~is_right][:4]}"
        assert is_right.all(), f"{sample}: {wrong}"
    return "right"


def _more_precisely(sample, expected):
    """We round less often than torch, and so may be nearer to its result in a wider type."""
    if re.search("upsample|interpolate", sample.op.full_name) and expected[0].dtype == torch.uint8:
        return [y.round().clamp(0, 255).byte() for y in sample(*(x.float() for x in sample.tensors))]
    narrow = any(x.dtype in (torch.bfloat16, torch.float16) for x in sample.tensors)
    wide = torch.float32 if narrow else torch.float64
    with suppress(RuntimeError):
        results = sample(*(x.to(wide) if x.is_floating_point() else x.clone() for x in sample.tensors))
        return [y.to(like.dtype) for y, like in zip(filter(torch.is_tensor, results), expected, strict=True)]
    return expected


def _are_close(actual, expected):
    if not expected.is_floating_point():
        return actual == expected
    rtol, atol = TOLERANCES[expected.dtype]
    return torch.isclose(actual.double(), expected.double(), rtol, atol, equal_nan=True)
