"""What the driver keeps, and what it hands to IREE's own tools."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
from iree.compiler import ir
from iree.compiler.tools.binaries import find_tool

import tilegate as tg
from tilegate.dialect.targets import target_named
from tilegate.lowering.iree.devices import target_flags

ROWS = tg.Spec(("T", 4), "f32")


def double(x):
    return x + x


def test_a_dropped_module_keeps_no_mlir_context():
    def contexts_after(*targets):
        for target in targets:
            tg.compile(double, ROWS, target=target).ir("hal")
        gc.collect()
        return ir.Context._get_live_count()

    before = contexts_after("cpu")
    assert contexts_after("sm_90a", "gfx942", "cpu", "cpu") <= before + 1  # the latest lives until the next


@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90a"])
def test_iree_compile_refuses_a_hal_dump_unless_it_starts_at_the_right_phase(target):
    text = tg.compile(double, ROWS, target=target).ir("hal").encode()
    command = [find_tool("iree-compile"), "-", *target_flags(target_named(target))]
    stock = subprocess.run(command, input=text, capture_output=True)
    assert stock.returncode and not stock.stdout
    assert b"needs --compile-from=stream" in stock.stderr
    assert subprocess.check_output([*command, "--compile-from=stream"], input=text)


@pytest.mark.parametrize("phase", ["preprocessing", "flow", "stream"])
def test_a_hal_dump_that_iree_compile_accepts_runs_or_says_why_not(phase, tmp_path):
    text = tg.compile(double, tg.Spec((1, 2), "f32"), target="cpu").ir("hal").encode()
    flags = [*target_flags(target_named("cpu")), f"--compile-from={phase}", "-o", tmp_path / "double.vmfb"]
    subprocess.run([find_tool("iree-compile"), "-", *flags], input=text, check=True)
    runner = Path(sys.executable).with_name("iree-run-module")
    flags = [
        "--module=double.vmfb",
        "--function=main",
        "--input=1x2xf32=3",
        "--task_worker_local_memory=8388608",
    ]
    run = subprocess.run(
        [runner, "--device=local-task", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert (run.returncode == 0) == (phase == "stream")
    assert "[6 6]" in run.stdout if phase == "stream" else "needs --compile-from=stream" in run.stderr
