"""What lower-to-threads does alike for every vendor."""

import re
from pathlib import Path

import numpy as np
import pytest

import tilegate as tg
import tilegate.lowering.gpu
from tests.lowering.programs import to_threads, whole
from tests.support.passes import filecheck, run_pass
from tests.support.tile_programs import module_of
from tilegate.dialect.ir.dtypes import f32
from tilegate.dialect.tile import language as tl

on_both_vendors = pytest.mark.parametrize("target", ["sm_80", "gfx942"])


@on_both_vendors
def test_a_kernel_takes_pointers_and_then_sizes_of_which_equal_ones_are_read_once(target):
    def program(x, y):
        y[tl.block_id()].store(x.size(0) - y.size(0) * 3)

    before = module_of(program, {"x": "T:i32"}, {"y": "T:i32"}, target=target)
    filecheck(run_pass("lower-to-threads", before), """
        CHECK: llvm.func @kernel(%arg0: !llvm.ptr<1>, %arg1: !llvm.ptr<1>, %arg2: i32, %arg3: i32)
        CHECK-NOT: %arg3
        CHECK: arith.muli %arg2
        CHECK-NOT: %arg3
        CHECK: llvm.return
    """)  # fmt: skip


@on_both_vendors
def test_global_memory_is_accessed_16_bytes_at_a_time(target):
    def program(x, y):
        whole(y).store(whole(x).load() * 2.0)

    filecheck(to_threads(program, target, "f32"), """
        CHECK-NOT: -> f32
        CHECK: llvm.load {{.*}} !llvm.ptr<1> -> vector<4xf32>
        CHECK: llvm.store {{.*}} vector<4xf32>, !llvm.ptr<1>
    """)  # fmt: skip


@pytest.mark.parametrize(("target", "registers"), [("sm_80", 32), ("gfx942", 16)])
def test_loops_and_conditions_carry_a_tile_as_one_value_for_each_register(target, registers):
    def program(x, y):
        total = tl.Variable(whole(x).load())
        for step in tl.loop(0, 3):
            with tl.when(step > 0):
                total += step.to(f32)
        whole(y).store(total)

    filecheck(to_threads(program, target, "f32", warps=4), f"""
        CHECK: :{registers} = scf.for
        CHECK: :{registers} = scf.if
        CHECK: loop_annotation
    """)  # fmt: skip


def test_what_all_gpus_share_names_no_vendor():
    vendor = re.compile(r"nvvm|nvidia|ptx|wgmma|\btma\b|tmem|rocdl|\bamd\b|mfma", re.IGNORECASE)
    files = list(Path(tilegate.lowering.gpu.__file__).parent.glob("*.py"))
    assert files
    assert [file.name for file in files if vendor.search(file.read_text())] == []


@pytest.mark.parametrize(
    ("target", "keeps", "loses"),
    [("sm_80", "m(ax|in).NaN.f32", "m(ax|in).f32"), ("gfx942", "v_cmp_[ou]_f32", "fmax")],
)
@pytest.mark.parametrize(
    "function", [lambda x: np.minimum(x, 1.5), lambda x: x.max(-1)], ids=["minimum", "max"]
)
def test_the_assembly_of_an_extreme_keeps_nan(function, target, keeps, loses):
    """The simulator runs what IREE is given, and would not see that go wrong."""
    assembly = tg.compile(function, tg.Spec((8, 64), "f32"), target=target).asm()
    assert re.search(keeps, assembly)
    assert not re.search(loses, assembly)
