from itertools import accumulate

import numpy as np
import pytest

import tilegate as tg
from tests.support.passes import filecheck, run_pass
from tilegate.compiling import lower
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels.fused import Fused

ROWS = tg.Spec(("T", 64), "f32")


def fused(function, *specs):
    return run_pass("fuse-ordinary-ops", lower(function, *specs, target="sm_90a", stage="graph"))


def reasons(function, *specs):
    module = fused(function, *specs)
    with module.context:
        return [op.why[0].removeprefix("its result is stored, as ") for op in find(module, Fused)]


def test_a_norm_also_stores_the_residual_sum_before_it():
    def layer(x, residual, scale, w):
        h = x + residual
        return h + (h / np.sqrt((h * h).mean(-1, keepdims=True)) * scale) @ w.T

    filecheck(
        fused(layer, ROWS, ROWS, tg.Spec((64,), "f32"), tg.Spec((64, 64), "f32")),
        """
        CHECK: :2 = "kernel.fused"
        CHECK: "tg.reduce"
        CHECK: "kernel.yield"
        CHECK: label = "linear"
        CHECK-NOT: "kernel.fused"
        """,
    )


def test_views_and_widening_casts_are_repeated_and_not_stored():
    def halves(x):
        part = x[:, ::2].astype("f32")
        return part.sum(0), part.max(1)

    assert reasons(halves, tg.Spec(("T", 64), "bf16")) == ["another op needs it in memory"] * 2


def stencil(x):
    y = x * x
    return y[:, :-4] + y[:, 1:-3] + y[:, 2:-2] + y[:, 3:-1] + y[:, 4:]


def chain(x):
    for _ in range(70):
        x = x * 1.5
    return x


def shared(x):
    y = x * x
    return y.sum(0), y.sum(1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.cumsum(1)[:, ::2] * 2, "its readers do not go along the rows that it scans"),
        (shared, "several kernels read it"),
        (stencil, "its readers would compute it at too many offsets"),
        (chain, "its reader's kernel is full"),
        (lambda x: x - x.sum(0), "its readers do not go along the rows that it reduces"),
        (lambda x: x - x.sum(1), "its readers do not go along the rows that it reduces"),
        (
            lambda x: x.transpose().max(1),
            "its readers would gather it element by element, and more than once",
        ),
        (lambda x: x[:, None] * np.cos(x), "a broadcast would repeat its work"),
    ],
)
def test_each_stored_array_has_its_reason(function, reason):
    assert reasons(function, tg.Spec((64, 64), "f32"))[0] == reason


def test_no_kernel_has_more_arrays_than_iree_can_bind():
    module = fused(lambda *arrays: list(accumulate(arrays)), *[ROWS] * 20)
    with module.context:
        assert max(len(op.operands) + len(op.results) for op in find(module, Fused)) < 16


def test_only_equal_regions_share_a_kernel():
    def layers(x, w):
        return np.exp(np.exp(np.sin(x @ w.T)[::-1] @ w.T)[::-1] @ w.T)[::-1]

    module = lower(layers, ROWS, tg.Spec((64, 64), "f32"), target="cpu", stage="tile")
    assert (str(module).count("func.func @fused"), str(module).count("kernel = @fused")) == (2, 3)


def test_a_column_that_every_row_reads_is_stored_as_a_row():
    def scaled(x, taps):
        return x * taps[:, 1]

    explanation = tg.compile(scaled, ROWS, tg.Spec((64, 4), "f32"), target="cpu").explain()
    assert "would gather it element by element" in explanation


def test_a_gate_for_each_head_takes_one_launch():
    assert len(reasons(lambda x, rates: x * np.exp(rates), ROWS, tg.Spec((64,), "f32"))) == 1
