"""What the vendors' assemblers make of the kernels, at model sizes."""

import re

import pytest

import tilegate as tg
from tests.support.assemblers import check_amd_code, check_ptx


def tokens(*shape, dtype="bf16"):
    return tg.Spec(("T", *shape), dtype)


DELTA_RULE = (
    *[tokens(16, 128)] * 2,
    tokens(32, 128),
    *[tokens(32, dtype="f32")] * 2,
    tg.Spec(("N + 1",), "i32"),
)
LAYERS = {
    "moe": (
        lambda x, w_gate_up, w_down, ids, weights: tg.moe(x, w_gate_up, w_down, ids, weights),
        tokens(2048),
        tg.Spec((128, 1536, 2048), "bf16"),
        tg.Spec((128, 2048, 768), "bf16"),
        tokens(8, dtype="i32"),
        tokens(8, dtype="f32"),
    ),
    "moe in FP8": (
        lambda *arrays: tg.moe(*arrays, activation_format="fp8_block", tiling={"rows": 128}),
        tokens(7168),
        *(
            tg.Quantized("fp8_block", tg.Spec((32, *shape), "float8_e4m3fn"), tg.Spec((32, *blocks), "f32"))
            for shape, blocks in [((4096, 7168), (32, 56)), ((7168, 2048), (56, 16))]
        ),
        tokens(8, dtype="i32"),
        tokens(8, dtype="f32"),
    ),
    "moe in MXFP4": (
        lambda *arrays: tg.moe(*arrays, interleaved=True, tiling={"rows": 128}),
        tokens(2880),
        *(
            tg.Quantized("mxfp4", tg.Spec((32, rows, 1440), "bytes"), tg.Spec((32, rows, 90), "bytes"))
            for rows in (5760, 2880)
        ),
        tokens(4, dtype="i32"),
        tokens(4, dtype="f32"),
    ),
    "linear_attention": (
        lambda q, k, v, log_gate, beta, bounds: tg.linear_attention(q, k, v, log_gate, beta, True, bounds),
        *DELTA_RULE,
    ),
    "linear_attention-l2norm": (
        lambda q, k, v, gate, beta, bounds: tg.linear_attention(
            q, k, v, gate, beta, True, bounds, l2norm=True
        ),
        *DELTA_RULE,
    ),
    "sparse_mla": (
        lambda q, kv, indices: tg.sparse_mla(q, kv, indices, 0.135),
        tokens(128, 576),
        tg.Spec(("S", 1, 576), "bf16"),
        tokens(1, 2048, dtype="i32"),
    ),
    "sparse_mla_decode": (
        lambda q, cache, indices: tg.sparse_mla_decode(q, cache, indices, 0.135),
        tokens(1, 128, 576),
        tg.Spec(("P", 64, 1, 656), "i8"),
        tokens(1, 2048, dtype="i32"),
    ),
    "paged_attention": (
        lambda *arrays: tg.paged_attention(*arrays),
        *(tokens(heads, 128) for heads in (32, 4, 4)),
        *[tg.Spec(("P", 64, 4, 128), "bf16")] * 2,
        *(tg.Spec(shape, "i32") for shape in [("N", "M"), ("N + 1",), ("N",)]),
    ),
    "attention": (
        lambda q, k, v: tg.attention(q, k, v, causal=True),
        *(tg.Spec(("B", "T", heads, 256), "bf16") for heads in (16, 2, 2)),
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_hopper_kernels_neither_spill_nor_serialise_their_wgmmas(layer):
    ptx = tg.compile(*LAYERS[layer], target="sm_90a").asm()
    assert all(word in ptx for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier", "setmaxnreg"))
    check_ptx(ptx, "sm_90a")


def test_the_portable_gemm_compiles_to_mfma():
    module = tg.compile(*LAYERS["moe"], target="gfx942")
    assert "v_mfma_f32_16x16x16_bf16" in module.asm()
    check_amd_code(module.asm(), "gfx942", map(int, re.findall(r"threads: (\d+)", module.explain())))
