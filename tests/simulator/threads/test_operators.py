"""Every operator's lowered kernels, on every GPU target, against the float64 reference."""

from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn

import tilegate as tg
from tests.support.assemblers import check_amd_code, check_ptx
from tilegate import reference
from tilegate.compiling import open_pipeline
from tilegate.dialect import tile
from tilegate.dialect.targets import TARGETS
from tilegate.simulator import SimulationError, simulate_ir
from tilegate.tools.bench.calls import split_call

RMS_LIMIT = {"bfloat16": 6e-3, "float16": 1e-3, "float32": 1e-5, "float8_e4m3fn": 1e-3}
GPU_TARGETS = [name for name, target in TARGETS.items() if target.is_gpu]


def normal(shape, dtype, scale=1.0):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def indices(shape, stop):
    return np.random.default_rng(shape).integers(-1, stop, shape, np.int32)


def gemm(depth, width, dtype):
    """A group of more than one tile, an empty one, a short one, and rows past them all."""
    return {
        "x": normal((190, depth), dtype),
        "w": normal((3, width, depth), dtype, 0.1),
        "group_sizes": np.array([140, 0, 37], np.int32),
    }


def moe(hidden, inner, dtype):
    return {
        "x": normal((37, hidden), dtype),
        "w_gate_up": normal((3, 2 * inner, hidden), dtype, 0.1),
        "w_down": normal((3, hidden, inner), dtype, 0.1),
        "ids": indices((37, 2), 3),
        "weights": normal((37, 2), np.float32),
    }


def linear_attention(dk, dv, dtype):
    """A short sequence, an empty one, and one of several chunks."""
    q, k = normal((2, 150, 1, dk), dtype)
    return {
        "q": q,
        "k": k,
        "v": normal((150, 1, dv), dtype),
        "log_gate": -np.abs(normal((150, 1), np.float32, 0.05)),
        "beta": np.linspace(0.1, 1, 150, dtype=np.float32)[:, None],
        "cu_seqlens": np.array([0, 13, 13, 150], np.int32),
        "initial_state": normal((3, 1, dk, dv), np.float32, 0.1),
        "delta": True,
        "l2norm": True,
    }


def sparse_mla(heads, d_qk, d_v, dtype):
    return {
        "q": normal((3, heads, d_qk), dtype),
        "kv": normal((300, 1, d_qk), dtype),
        "indices": indices((3, 1, 200), 310),
        "sm_scale": d_qk**-0.5,
        "d_v": d_v,
        "attn_sink": normal((heads,), np.float32),
        "topk_length": np.array([200, 1, 70], np.int32),
    }


def kda():
    arguments = linear_attention(64, 64, bfloat16)
    return arguments | {"log_gate": -np.abs(normal((150, 1, 64), np.float32, 0.05))}


def linear_attention_step():
    q, k, v = normal((3, 3, 1, 128), bfloat16)
    gates = {"log_gate": -np.abs(normal((3, 1), np.float32)), "beta": np.full((3, 1), 0.5, np.float32)}
    pool = {"pool": normal((4, 1, 128, 128), np.float32), "slots": np.int32([2, -1, 0])}
    return {"q": q, "k": k, "v": v, **pool, **gates, "delta": True, "l2norm": True}


def fp8_cache():
    cache = np.zeros((3, 53, 1, 656), np.uint8)
    return reference.write_mla_cache(cache, normal((159, 576), bfloat16), np.arange(159))


def sparse_mla_decode():
    lists = {"indices": indices((2, 1, 130), 165), "topk_length": np.int32([130, 9])}
    return {"q": normal((2, 1, 64, 576), bfloat16), "cache": fp8_cache(), "sm_scale": 0.04, **lists}


def write_mla_cache():
    cache, slots = np.zeros((2, 4, 1, 512), bfloat16), np.int32([5, -1, 0])
    return {"cache": cache, "rows": normal((3, 512), bfloat16), "slots": slots}


def lightning_scores():
    operands = {"q": normal((3, 32, 128), float8_e4m3fn), "keys": normal((150, 128), float8_e4m3fn)}
    return operands | {"weights": normal((3, 32), np.float32), "lengths": np.int32([150, 0, 70])}


# Sizes that the Hopper schedules take, and odd ones that only the portable schedules do.
CALLS = {
    "route": ("route", {"logits": normal((37, 20), np.float32), "top_k": 3}),
    "gated_gemm-odd-f32": ("gated_gemm", gemm(45, 38, np.float32)),
    "gated_gemm-bf16": ("gated_gemm", gemm(128, 256, bfloat16)),
    "moe-f16": ("moe", moe(320, 128, np.float16)),
    "linear_attention-bf16": ("linear_attention", linear_attention(128, 128, bfloat16)),
    "linear_attention-kda": ("linear_attention", kda()),
    "linear_attention_step": ("linear_attention_step", linear_attention_step()),
    "sparse_mla-bf16": ("sparse_mla", sparse_mla(64, 576, 512, bfloat16)),
    "sparse_mla-odd-f16": ("sparse_mla", sparse_mla(5, 37, 21, np.float16)),
    "sparse_mla_decode": ("sparse_mla_decode", sparse_mla_decode()),
    "lightning_scores": ("lightning_scores", lightning_scores()),
    "lightning_indexer": ("lightning_indexer", lightning_scores() | {"k": 20}),
    "write_mla_cache": ("write_mla_cache", write_mla_cache()),
    "top_k_indices": ("top_k_indices", {"scores": normal((2, 700), np.float32), "k": 50}),
}
VARIANTS = {
    "gated_gemm-odd-f32": ("sm_80", "gfx942"),
    "sparse_mla-odd-f16": ("sm_80", "gfx942"),
    "linear_attention-kda": ("sm_100a", "gfx942"),
    "lightning_indexer": ("sm_90a", "gfx942"),
}
"""Second calls of an operator, or of the same kernels, which need not run everywhere."""
CASES = [(target, call) for call in CALLS for target in VARIANTS.get(call, GPU_TARGETS)]


@pytest.mark.parametrize(("target", "call"), CASES)
def test_kernels_match_the_reference_without_a_fault(target, call):
    """Where no card runs them, it is also checked here that they assemble well."""
    operator, arguments = deepcopy(CALLS[call])
    expected = getattr(reference, operator)(**deepcopy(arguments))
    program, arrays = split_call(operator, arguments)
    pipeline = open_pipeline(program, program.specs, target)
    module = pipeline.module_at(TARGETS[target].backend)
    results = simulate_ir(module, *arrays)
    for actual, wanted in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        is_finite = np.isfinite(wanted)
        assert np.array_equal(actual[~is_finite], wanted[~is_finite])
        error = np.linalg.norm(actual[is_finite].astype(np.float64) - wanted[is_finite])
        assert error <= RMS_LIMIT[arrays[0].dtype.name] * np.linalg.norm(wanted[is_finite])
    if target.startswith("gfx"):
        threads = [tile.kernel_facts(kernel)["threads"] for kernel in tile.kernels(module)]
        check_amd_code(pipeline.assembly(), target, threads)
    elif target == "sm_100a":
        check_ptx("".join(pipeline.build().ptx.values()), target)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "target", [pytest.param(t, marks=pytest.mark.gpu(target=t)) for t in ("sm_80", "sm_90a")]
)
def test_the_simulator_agrees_with_the_gpu(target, call):
    """They differ only in the order of sums and in approximate functions, so rarely after rounding."""
    program, arrays = split_call(*CALLS[call])
    module = tg.compile(program, *program.specs, target=target)
    cores = torch.cuda.get_device_properties().multi_processor_count
    runs = [tg.simulate(module, *deepcopy(arrays), cores=cores), module(*deepcopy(arrays))]
    for simulated, real in zip(*(run if isinstance(run, tuple) else [run] for run in runs), strict=True):
        simulated, real = (
            np.nan_to_num(x.astype(np.float64), posinf=1, neginf=-1) for x in (simulated, real)
        )
        assert np.linalg.norm(simulated - real) <= RMS_LIMIT[arrays[0].dtype.name] / 5 * np.linalg.norm(real)


@pytest.fixture(scope="module")
def layer():
    specs = tg.Spec(("T", 64), "bf16"), tg.Spec((2, 256, 64), "bf16"), tg.Spec((2,), "i32")
    return tg.compile(lambda x, w, sizes: tg.gated_gemm(x, w, sizes), *specs, target="sm_90a")


def layer_inputs(rows):
    return normal((rows, 64), bfloat16), normal((2, 256, 64), bfloat16, 0.1), np.array([rows // 3, rows // 2])


def test_simulate_takes_and_returns_what_the_module_does(layer):
    x, w, sizes = layer_inputs(30)
    h = tg.simulate(layer, x, w, sizes)
    assert h.dtype == bfloat16
    np.testing.assert_allclose(h.astype(np.float64), reference.gated_gemm(x, w, sizes), rtol=2**-7, atol=1e-4)
    tensors = [torch.from_numpy(array.astype(np.float32)).bfloat16() for array in (x, w)]
    from_torch = tg.simulate(layer, tensors[0].T.contiguous().T, tensors[1], torch.from_numpy(sizes), cores=5)
    assert np.array_equal(from_torch.float().numpy(), h.astype(np.float32))
    assert tg.simulate(layer, *layer_inputs(0)).shape == (0, 128)


def test_the_hopper_gemm_has_no_bank_conflicts(layer):
    conflicts = Counter()
    tg.simulate(layer, *layer_inputs(30), bank_conflicts=conflicts)
    assert not conflicts


def test_a_fault_names_the_schedules_line_and_the_users(layer):
    text = layer.ir("nvvm").replace("wgmma.wait_group.sync.aligned 0", "wgmma.wait_group.sync.aligned 1")
    lines = r"^tilegate/passes/schedules/.*py:\d+, called from .*test_operators.py:\d+: race"
    with pytest.raises(SimulationError, match=lines):
        simulate_ir(text, *layer_inputs(100))


def test_bad_arguments_are_named(layer, tmp_path):
    x, w, sizes = layer_inputs(30)
    layer.save(tmp_path / "layer.vmfb")
    for arguments, options, message in [
        ((layer, x[:, 1:], w, sizes), {}, r"x: got bf16\[30, 63\]"),
        ((layer,), {}, "arguments: got 0"),
        ((layer, x, w, sizes), {"cores": 0}, "cores: got 0"),
        ((x, w, sizes), {}, "module: got a ndarray"),
        ((tg.load(tmp_path / "layer.vmfb"), x, w, sizes), {}, "module: got a loaded one"),
        (
            (tg.compile(lambda a: tg.route(a, 1), x, target="cpu"), x),
            {},
            "module: got one for the target cpu",
        ),
    ]:
        with pytest.raises(tg.InputError, match=message):
            tg.simulate(*arguments, **options)
