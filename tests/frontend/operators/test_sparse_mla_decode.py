"""Decoding from paged caches, and writing rows into them."""

import re
from typing import NamedTuple

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn

import tilegate as tg
from tests.frontend.operators.test_sparse_mla import INVALID, assert_each_close
from tests.support.checks import assert_close, assert_same_bits, bf16, f32, normal
from tests.support.places import GPUS, Interpreter, compiled
from tilegate import reference
from tilegate.compat import flash_mla
from tilegate.lowering.gpu.kernel import MOST_BINDINGS
from tilegate.tools.bench.calls import split_call

# FlashMLA's limit on the whole output, 1 - cosine < 5e-6, as a relative RMS error.
RMS_LIMIT = 3.1e-3
ROWS = 320


class Decoding(NamedTuple):
    heads: int
    d_qk: int
    row_bytes: int | None
    page_size: int
    topk: int
    drafts: int = 1
    extra_page_size: int | None = None

    def __str__(self):
        return "-".join(map(str, self))

    def empty_cache(self, page_size):
        """All NaN, whichever way its bytes are read."""
        shape = (-(-ROWS // page_size), page_size, 1)
        if self.row_bytes:
            return np.full((*shape, self.row_bytes), -1, np.int8)
        return np.full((*shape, self.d_qk), np.nan, bf16)

    def one_list(self, rng, requests, page_size, prefix=""):
        """Only every other row is written, and named."""
        cache, slots = self.empty_cache(page_size), np.arange(1, ROWS, 2)
        written = reference.write_mla_cache(cache, normal(rng, (len(slots), self.d_qk), bf16, 0.1), slots)
        return {
            f"{prefix}cache": written.view(np.int8) if self.row_bytes else written.astype(bf16),
            f"{prefix}indices": rng.choice(slots, (requests, self.drafts, self.topk)).astype(np.int32),
            f"{prefix}topk_length": np.full(requests, self.topk, np.int32),
        }

    def inputs(self, requests, seed=0):
        rng = np.random.default_rng(seed)
        q = normal(rng, (requests, self.drafts, self.heads, self.d_qk), bf16, 0.1)
        inputs = {"q": q, "sm_scale": 0.5, "attn_sink": normal(rng, self.heads, f32, 3) + 4}
        extra = self.one_list(rng, requests, self.extra_page_size, "extra_") if self.extra_page_size else {}
        return inputs | self.one_list(rng, requests, self.page_size) | extra


V3 = Decoding(64, 576, 656, page_size=61, topk=700)
V4 = Decoding(8, 512, 584, page_size=64, topk=200, drafts=2, extra_page_size=2)
PLAIN = Decoding(40, 512, None, page_size=53, topk=400)
every_cache = pytest.mark.parametrize("decoding", [V3, V4, PLAIN], ids=str)


def test_the_views_of_two_fp8_caches_fit_the_bindings_of_a_gpu():
    program, _ = split_call("sparse_mla_decode", V4.inputs(3))
    layouts = re.findall(r"bindings = \[(.*?)\]", compiled(program, "sm_90a").ir("hal"))
    assert 0 < max(layout.count("storage_buffer") for layout in layouts) <= MOST_BINDINGS


def check(run, inputs):
    out, lse = results = run("sparse_mla_decode", **inputs)
    expected_out, expected_lse = reference.sparse_mla_decode(**inputs)
    assert (out.dtype, lse.dtype, lse.shape) == (bf16, f32, expected_lse.shape)
    assert_close(out, expected_out, RMS_LIMIT)
    assert_each_close(out, expected_out, 1e-3, 2.01 / 128)
    assert_each_close(lse, expected_lse, 1e-6, 8.01 / 65536)
    return results


def simulated(target):
    def run(operator, **arguments):
        program, arrays = split_call(operator, arguments)
        return tg.simulate(compiled(program, target), *arrays)

    return run


@pytest.mark.small
@every_cache
def test_short_requests_beside_a_long_one(run, decoding):
    inputs = decoding.inputs(5)
    for name in inputs.keys() & {"topk_length", "extra_topk_length"}:
        inputs[name][:] = [0, 2**31 - 1, 1, -5, 129]
    check(run, inputs)


@pytest.mark.parametrize("run", [pytest.param(Interpreter(cores=3), id="interpreter"), *GPUS])
def test_a_block_finishes_one_list_and_starts_the_next(run):
    check(run, V3.inputs(4 if isinstance(run, Interpreter) else 140))


@pytest.mark.small
@every_cache
def test_a_sink_counts_once_when_a_list_is_cut_and_some_pieces_are_empty(run, decoding):
    inputs = decoding.inputs(1)
    inputs["indices"][..., : decoding.topk * 2 // 3] = -1
    check(run, inputs)


@every_cache
def test_nothing_valid_in_a_list_that_is_cut(run, decoding):
    inputs = decoding.inputs(2)
    for prefix in ("", "extra_") if decoding.extra_page_size else ("",):
        inputs[f"{prefix}indices"][0], inputs[f"{prefix}topk_length"][1] = -1, 1
    out, lse = check(run, inputs)
    assert not out[0].any()
    assert (lse[0] == np.inf).all()


@every_cache
def test_no_requests(run, decoding):
    check(run, decoding.inputs(0))


def test_peaked_scores_in_a_list_that_is_cut(run):
    inputs = V3.inputs(1)
    inputs["q"] *= bf16.type(256)
    out, lse = run("sparse_mla_decode", **inputs)
    expected_out, expected_lse = reference.sparse_mla_decode(**inputs)
    assert_close(out, expected_out, RMS_LIMIT)
    assert_each_close(lse, expected_lse, 1e-6, 8.01 / 65536)


def every_code_with_odd_scales():
    """Inputs in which each request attends to one row, and those rows as they must come out."""
    inputs = V3.inputs(2) | {
        "attn_sink": np.full(V3.heads, -np.inf, f32),
        "topk_length": np.ones(2, np.int32),
    }
    codes = np.resize(np.setdiff1d(np.arange(256), [0x7F, 0xFF]), 512).astype(np.uint8)
    scales = np.array([[1, 1, 1, 1], [0.3, 1.0019, 7e-3, 0.011]], f32)
    rows = inputs["cache"][0, :2, 0].view(np.uint8)
    rows[:, :512], rows[:, 512:528], rows[:, 528:] = codes, scales.view(np.uint8), 0
    inputs["indices"][:, 0, 0] = [0, 1]
    inputs["q"][:] = 0
    expected = (codes.view(float8_e4m3fn).astype(f32) * scales.repeat(128, axis=1)).astype(bf16)
    assert (expected[0, 0x7E], expected[0, 0x7F]) == (448, 0)  # the codes 0x7E and 0x80
    return inputs, expected


def test_scales_are_used_as_stored(run):
    inputs, expected = every_code_with_odd_scales()
    np.testing.assert_array_equal(run("sparse_mla_decode", **inputs)[0][:, 0, 0], expected)


def test_bytes_mean_e4m3fn_on_a_target_whose_own_type_is_fnuz():
    inputs, expected = every_code_with_odd_scales()
    np.testing.assert_array_equal(simulated("gfx942")("sparse_mla_decode", **inputs)[0][:, 0, 0], expected)


@pytest.mark.parametrize("decoding", [V3, V4._replace(drafts=1, extra_page_size=None)], ids=str)
def test_hoppers_threads_on_whole_and_cut_lists(decoding):
    inputs = decoding.inputs(3)
    inputs["topk_length"][:] = [1, decoding.topk, 0]
    check(simulated("sm_90a"), inputs)


@pytest.mark.slow
def test_many_heads_over_two_plain_caches(run):
    check(run, PLAIN._replace(topk=130, extra_page_size=1).inputs(2))


def two_kinds_of_cache(requests):
    """Two groups of heads, over an FP8 cache of unaligned pages and a plain one."""
    decoding, rng = Decoding(72, 512, 584, page_size=2, topk=100), np.random.default_rng(1)
    return decoding.inputs(requests) | decoding._replace(row_bytes=None).one_list(rng, requests, 5, "extra_")


def test_hoppers_threads_on_two_kinds_of_cache():
    check(simulated("sm_90a"), two_kinds_of_cache(1))


def test_more_requests_than_a_gpu_has_cores(gpu):
    for inputs in V3.inputs(300), two_kinds_of_cache(300):
        inputs["topk_length"][:] = np.random.default_rng(0).integers(0, 300, 300)
        assert_same_bits(check(gpu, inputs), gpu("sparse_mla_decode", **inputs))


@every_cache
def test_any_lists_are_right_and_give_the_same_bits_twice(run, decoding):
    for seed, requests in enumerate([1, 3]):
        rng, inputs = np.random.default_rng(seed), decoding.inputs(requests, seed)
        for prefix in ("", "extra_") if decoding.extra_page_size else ("",):
            indices, size = inputs[f"{prefix}indices"], np.prod(inputs[f"{prefix}cache"].shape[:2])
            is_invalid = rng.random(indices.shape) < rng.random()
            indices[is_invalid] = rng.choice([*INVALID, size], is_invalid.sum())
            inputs[f"{prefix}topk_length"][:] = rng.integers(0, decoding.topk + 1, requests)
        assert_same_bits(check(run, inputs), run("sparse_mla_decode", **inputs))


@pytest.mark.small
@pytest.mark.parametrize("decoding", [V3, V4._replace(page_size=53), PLAIN], ids=str)
def test_writing_changes_the_bytes_of_the_named_rows_and_no_others(run, decoding):
    cache = decoding.empty_cache(decoding.page_size)
    size = len(cache) * decoding.page_size
    slots = np.array([0, size - 1, 70, 71, 5, size, *INVALID], np.int32)
    rows = normal(np.random.default_rng(0), (len(slots), decoding.d_qk), bf16)
    rows[2] *= np.logspace(-8, 8, decoding.d_qk).astype(bf16)
    rows[3, [0, 128, 256]], rows[4] = [448, -450, 56], 0  # on and just past the limit of a scale
    expected = reference.write_mla_cache(cache, rows, slots)
    (written,) = run("write_mla_cache", cache=cache, rows=rows, slots=slots)
    np.testing.assert_array_equal(
        written.view(np.uint8) if decoding.row_bytes else written.astype(float), expected
    )


def test_a_row_is_written_in_place_and_read_back_to_within_its_rounding():
    cache, row = V3.empty_cache(V3.page_size).view(np.uint8), normal(np.random.default_rng(0), (1, 576), bf16)
    assert tg.write_mla_cache(cache, row, np.array([100], np.int32)) is cache
    assert_close(reference.read_mla_cache(cache, [100]), row.astype(float), 2**-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_padded_pages_are_written_and_read_where_they_lie(device):
    torch.manual_seed(0)
    with torch.device(device):
        memory = torch.full((3, 54 * 576), 255, dtype=torch.uint8)
        q, rows = (torch.randn(shape, dtype=torch.bfloat16) / 10 for shape in [(1, 1, 8, 512), (3, 512)])
        slots = torch.tensor([52, 53, 158, 159, -1], dtype=torch.int32)
    cache = memory[:, : 53 * 584].view(3, 53, 1, 584)
    expected = reference.write_mla_cache(cache, rows, slots[:3])
    assert tg.write_mla_cache(cache, rows, slots[:3]) is cache
    np.testing.assert_array_equal(cache.cpu(), expected)
    assert (memory[:, 53 * 584 :] == 255).all()
    out, _ = tg.sparse_mla_decode(q, cache, slots[None, None], 0.5)
    expected_out, _ = reference.sparse_mla_decode(q, cache, slots[None, None], 0.5)
    assert_close(out.float().cpu().numpy(), expected_out, RMS_LIMIT)


def test_flash_mlas_entry_point_takes_its_arguments_in_its_order():
    inputs = V4.inputs(2)
    metadata, splits = flash_mla.get_mla_metadata()
    names = ["indices", "attn_sink", "extra_cache", "extra_indices", "topk_length", "extra_topk_length"]
    start = (inputs["q"], inputs["cache"], None, None, 512, metadata, splits, inputs["sm_scale"])
    results = flash_mla.flash_mla_with_kvcache(*start, False, True, *(inputs[name] for name in names))
    assert_same_bits(results, tg.sparse_mla_decode(**inputs))
    with pytest.raises(tg.InputError, match="indices: got None"):
        flash_mla.flash_mla_with_kvcache(*start)
    with pytest.raises(tg.InputError, match="causal: got True"):
        flash_mla.flash_mla_with_kvcache(*start, True, True, inputs["indices"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache": np.zeros((2, 4, 1, 584), np.uint8)}, "cache: .* row_bytes = 656, from the width of q"),
        ({"q": np.zeros((1, 1, 8, 64), bf16)}, "q: .* expected rows of 576 or 512, as cache is FP8"),
        ({"q": np.zeros((1, 1, 8, 576), f32)}, "q: .* expected bf16, as cache is FP8"),
        ({"extra_indices": np.zeros((1, 1, 4), np.int32)}, "extra_cache: got nothing"),
        ({"topk_length": np.zeros(2, np.int32)}, "topk_length: .* with b = 1,? from q"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(tg.InputError, match=message):
        tg.sparse_mla_decode(**V3.inputs(1) | change)
