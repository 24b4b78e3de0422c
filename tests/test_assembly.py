"""What the vendors' assemblers make of the kernels, at model sizes."""

import re
import shutil
import subprocess

import pytest

import tilegate as tg


def tokens(*shape, dtype="bf16"):
    return tg.Spec(("T", *shape), dtype)


LAYERS = {
    "moe": (
        lambda x, w_gate_up, w_down, ids, weights: tg.moe(x, w_gate_up, w_down, ids, weights),
        tokens(2048),
        tg.Spec((128, 1536, 2048), "bf16"),
        tg.Spec((128, 2048, 768), "bf16"),
        tokens(8, dtype="i32"),
        tokens(8, dtype="f32"),
    ),
    "linear_attention": (
        lambda q, k, v, log_gate, beta, bounds: tg.linear_attention(q, k, v, log_gate, beta, True, bounds),
        *[tokens(16, 128)] * 2,
        tokens(32, 128),
        *[tokens(32, dtype="f32")] * 2,
        tg.Spec(("N + 1",), "i32"),
    ),
    "sparse_mla": (
        lambda q, kv, indices: tg.sparse_mla(q, kv, indices, 0.135),
        tokens(128, 576),
        tg.Spec(("S", 1, 576), "bf16"),
        tokens(1, 2048, dtype="i32"),
    ),
}


@pytest.mark.skipif(not shutil.which("ptxas"), reason="ptxas is not installed")
@pytest.mark.parametrize("layer", LAYERS)
def test_hopper_kernels_neither_spill_nor_serialise_their_products(layer, tmp_path):
    ptx = tg.compile(*LAYERS[layer], target="sm_90a").asm()
    assert all(word in ptx for word in ("wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier", "setmaxnreg"))
    for kernel in re.split(r"(?m)^(?=\.version)", ptx)[1:]:
        (source := tmp_path / "kernel.ptx").write_text(kernel)
        command = ["ptxas", "-v", "-arch=sm_90a", source, "-o", tmp_path / "kernel.cubin"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " 0 bytes stack frame, 0 bytes spill stores" in report, report
        assert not re.search("serialized|ignored|warning", report), report


@pytest.mark.parametrize(("layer", "target"), [*zip(LAYERS, ["gfx942", "gfx90a", "gfx950"], strict=True)])
def test_amd_kernels_use_mfma_in_whole_blocks_without_scratch(layer, target):
    module = tg.compile(*LAYERS[layer], target=target)
    isa = module.asm()

    def values(field):
        return [int(value) for value in re.findall(rf"\.{field}: +(\d+)", isa)]

    assert "v_mfma_f32_16x16x16" in isa
    assert set(values("private_segment_fixed_size")) == set(values("vgpr_spill_count")) == {0}
    assert set(values("wavefront_size")) == {64}
    threads = [int(count) for count in re.findall(r"threads: (\d+)", module.explain())]
    assert sorted(values("max_flat_workgroup_size")) == sorted(threads)
