"""torch's operators on torch's own samples. `make test-slow` runs them all, and OP_INFO_SEED draws others."""

import os
import random

import pytest

from tests.pytorch.importer.op_info import catalogue, outcome, samples

SEED = int(os.environ.get("OP_INFO_SEED", 0))
SHARES = 32

NO_TENSOR = "allclose broadcast_shapes equal item"
READ_VALUES = """__getitem__ argwhere bincount combinations corrcoef cov masked_select narrow
nn.functional.ctc_loss nn.functional.gaussian_nll_loss nn.functional.one_hot nonzero repeat_interleave
tensor_split unique unique_consecutive"""
OTHER_TYPES = """cdouble cfloat chalf complex double float_power hash_tensor log_softmax.with_dtype
nn.functional.softmin.with_dtype polar softmax.with_dtype to view_as_complex"""
SEE_MEMORY = "as_strided as_strided.partial_views as_strided_copy as_strided_scatter"
DROP_OUT = "nn.functional.multi_head_attention_forward"
NO_RULE = """_segment_reduce.lengths _segment_reduce.offsets _upsample_bilinear2d_aa grid_sampler_3d histogram
histogramdd nn.functional.grid_sample nn.functional.linear_cross_entropy.chunked
nn.functional.linear_cross_entropy.chunked_none"""
BEYOND_IREE = """nn.functional.conv2d nn.functional.conv3d nn.functional.conv_transpose2d
nn.functional.conv_transpose3d"""
REFUSED = set(
    " ".join([NO_TENSOR, READ_VALUES, OTHER_TYPES, SEE_MEMORY, DROP_OUT, NO_RULE, BEYOND_IREE]).split()
)
"""Those that may be, for some or all of their samples."""


def check(names):
    for name in names:
        outcomes = {outcome(sample) for sample in samples(catalogue()[name], SEED)}
        assert outcomes == {"right"} or name in REFUSED, f"{name}: {outcomes}"


def test_nine_in_ten_compile():
    assert set(catalogue()) >= REFUSED and len(REFUSED) <= len(catalogue()) / 10


def test_a_sample_is_right_or_refused():
    check(random.Random(SEED).sample(sorted(catalogue()), 10))


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_all_are_right_or_refused(share):
    check(sorted(catalogue())[share::SHARES])
