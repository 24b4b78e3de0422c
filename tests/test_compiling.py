"""Tracing, stages, the host program, and what a module says about itself."""

import re

import numpy as np
import pytest

import tilegate as tg
from tilegate import reference
from tilegate.compiler.driver import Pipeline
from tilegate.compiling import lower, read_program
from tilegate.dialect.ir.ops import MAIN, symbol
from tilegate.dialect.targets import TARGETS
from tilegate.lowering.host.plan import plan_launches
from tilegate.lowering.iree import tools
from tilegate.runtime.devices import nvidia_gpus

SPECS = tg.Spec(("T", 32), "f32"), tg.Spec((16, 32), "f32")
RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((7, 32), np.float32), RNG.standard_normal((16, 32), np.float32)


def project(x, w):
    y = x @ w.T
    return y * y[:, ::-1]


@pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942"])
def test_every_stage_parses_back_and_resumes(target, tmp_path):
    module = tg.compile(project, *SPECS, target=target)
    backend = {"cpu": "vector", "sm_90a": "nvvm", "gfx942": "rocdl"}[target]
    assert module.stages == ["graph", "kernels", "tile", "layout", backend, "hal"]
    final = re.sub(r" loc\(.*|#loc.*\n", "", module.ir("hal"))
    for position, stage in enumerate(module.stages):
        (tmp_path / "stage.mlir").write_text(module.ir(stage))
        resumed = Pipeline(read_program(tmp_path / "stage.mlir", []), None)
        assert list(resumed.stages) == module.stages[position:]
        assert re.sub(r" loc\(.*|#loc.*\n", "", resumed.text_at("hal")) == final


@pytest.mark.parametrize("stage", ["graph", "tile", "hal"])
def test_a_stage_compiles_and_runs(stage, tmp_path):
    (tmp_path / "stage.mlir").write_text(tg.compile(project, *SPECS, target="cpu").ir(stage))
    np.testing.assert_allclose(tg.compile(tmp_path / "stage.mlir")(X, W), project(X, W), rtol=1e-4, atol=1e-4)


def test_only_a_graph_can_change_its_target(tmp_path):
    module = tg.compile(project, *SPECS, target="cpu")
    for stage in ("graph", "tile"):
        (tmp_path / f"{stage}.mlir").write_text(module.ir(stage))
    assert tg.compile(str(tmp_path / "graph.mlir"), target="SM_90A").target == "sm_90a"
    with pytest.raises(tg.CompileError, match="this 'tile' stage was made for cpu"):
        tg.compile(tmp_path / "tile.mlir", target="sm_90a")


def test_the_users_line_reaches_every_stage_and_the_explanation():
    module, line = tg.compile(project, *SPECS, target="cpu"), project.__code__.co_firstlineno + 1
    for stage in module.stages:
        assert f'test_compiling.py":{line}:' in module.ir(stage)
    assert re.search(rf"launch 1: linear \(.*test_compiling.py:{line}\)\n  schedule: ", module.explain())
    assert "workspace:\n  linear." in module.explain()
    with pytest.raises(tg.InputError, match="stage: got 'nvvm'; expected one of graph, "):
        module.ir("nvvm")


@pytest.mark.parametrize(
    ("target", "pattern"),
    [("cpu", "linear:"), ("sm_90a", r"\.target sm_90a"), ("gfx942", r"\.max_flat_workgroup_size: \d\d")],
)
def test_asm_holds_the_targets_code(target, pattern):
    assert re.search(pattern, tg.compile(project, *SPECS, target=target).asm())


def test_a_chain_of_equal_ops_shares_one_kernel_and_two_slots():
    def chain(x):
        y = x
        for _ in range(6):
            y = y[:, ::-1].cumsum(1)  # a scan whose reader goes another way ends a kernel
        return y

    module, x = tg.compile(chain, tg.Spec(("T", 4), "f32"), target="cpu"), np.ones((999, 4), np.float32)
    np.testing.assert_array_equal(module(x), chain(x))
    plan = module._program.plan
    assert (len({launch.kernel for launch in plan.dispatches}), len(plan.temporaries), len(plan.slots)) == (
        1,
        5,
        2,
    )


def test_tensor_maps_never_lie_where_an_earlier_kernel_may_still_work():
    def twice(x, w):
        return ((x @ w.T) @ w.T) @ w.T

    hopper = lower(
        twice, tg.Spec((8192, 256), "bf16"), tg.Spec((256, 256), "bf16"), target="sm_90a", stage="layout"
    )
    with hopper.context:
        plan = plan_launches(symbol(hopper, MAIN), TARGETS["sm_90a"])
    maps = [dispatch.buffers[-1] for dispatch in plan.dispatches]
    assert {plan.buffers[number].name for number in maps} == {"linear.tensor_maps"}
    assert all(slot[0] == number for number in maps for slot in plan.slots if number in slot)


def test_the_gpu_host_program_neither_allocates_nor_copies():
    hal_stage = tg.compile(project, *SPECS, target="sm_90a").ir("hal")
    assert set(re.findall(r"stream\.cmd\.(\w+)", hal_stage)) == {"execute", "dispatch"}
    assert "stream.resource.alloc" not in hal_stage


@pytest.mark.parametrize("tokens", [0, 7])
def test_outputs_may_be_reshaped_repeated_or_plain_inputs(tokens):
    def shuffle(x):
        y = x + x
        return y.reshape(x.shape[0] * 2, -1), y, y, x, x.reshape(-1)

    x = X[:tokens]
    outputs = tg.compile(shuffle, SPECS[0], target="cpu")(x)
    for output, expected in zip(outputs, [(2 * x).reshape(-1, 16), 2 * x, 2 * x, x, x.ravel()], strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)
        assert not any(np.shares_memory(output, other) for other in (x, *outputs) if other is not output)


def test_kernels_of_one_signature_stay_apart():
    def polynomial(a, b):
        first = ((a + b) * a).cumsum(1)[:, ::-1]
        return (((first + first) * b).cumsum(1),)

    x = X.round()
    np.testing.assert_array_equal(tg.compile(polynomial, X, X, target="cpu")(x, 2 * x), polynomial(x, 2 * x))
    entries = re.findall(r"\.entry (\w+)", tg.compile(polynomial, X, X, target="sm_80").asm())
    assert sorted(entries) == ["fused_scan_add_multiply", "fused_scan_add_multiply_1"]


def test_a_function_that_launches_nothing():
    (result,) = tg.compile(lambda x: (x.reshape((2, -1)),), X, target="cpu")(X)
    np.testing.assert_array_equal(result, X.reshape(2, -1))


def test_an_example_array_may_be_empty():
    assert tg.compile(project, X[:0], W, target="cpu")(X[:0], W).shape == (0, 16)


@pytest.mark.parametrize(("bounds", "states"), [("N + 1", "N"), ("B", "S")])
def test_the_number_of_sequences_may_be_named_either_way(bounds, states):
    def attend(q, cu_seqlens, state):
        return tg.linear_attention(q, q, q, cu_seqlens=cu_seqlens, initial_state=state)

    specs = tg.Spec(("T", 2, 16), "f32"), tg.Spec((bounds,), "i32"), tg.Spec((states, 2, 16, 16), "f32")
    module = tg.compile(attend, *specs, target="cpu")
    q, cu_seqlens, state = X.reshape(7, 2, 16), np.array([0, 3, 7]), np.ones((2, 2, 16, 16), np.float32)
    expected = reference.linear_attention(q, q, q, cu_seqlens=cu_seqlens, initial_state=state)
    for result, exact in zip(module(q, cu_seqlens, state), expected, strict=True):
        np.testing.assert_allclose(result, exact, atol=1e-4)
    with pytest.raises(tg.InputError, match=r"^state: got f32\[1, 2, 16, 16\]; expected .*2"):
        module(q, cu_seqlens, state[:1])


def test_a_crash_of_irees_compiler_is_a_compile_error(tmp_path, monkeypatch):
    crasher = tmp_path / "iree-compile"
    crasher.write_text("#!/bin/sh\necho 'LLVM ERROR: Cannot select' >&2\nkill -TERM $$\n")
    crasher.chmod(0o755)
    monkeypatch.setattr(tools, "find_tool", lambda name: str(crasher))
    with pytest.raises(tg.CompileError, match=r"(?s)IREE's compiler crashed.*Cannot select"):
        tg.compile(lambda x: x * x, X, target="cpu")


@pytest.mark.skipif(bool(nvidia_gpus()), reason="this machine has a GPU")
def test_without_a_gpu_the_cpu_is_chosen_and_a_gpu_module_says_why_it_cannot_run():
    assert tg.compile(project, *SPECS).target == "cpu"
    with pytest.raises(tg.InputError, match="target: got sm_90a, but this machine has no NVIDIA GPU"):
        tg.compile(project, *SPECS, target="sm_90a")(X, W)
