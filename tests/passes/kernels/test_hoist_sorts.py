import numpy as np
import pytest

import tilegate as tg
from tests.support.passes import filecheck, run_pass
from tilegate.compiling import lower


def block(x, logits, shared, gate_up, down):
    other = x @ shared.T
    return tg.moe(x, gate_up, down, *tg.route(logits, 2)), other


def graph_with(shared_rows):
    shapes = [(40, 64), (40, 8), (shared_rows, 64), (8, 128, 64), (8, 64, 64)]
    return lower(block, *(tg.Spec(shape, np.float16) for shape in shapes), target="sm_90a", stage="graph")


@pytest.mark.parametrize(
    ("shared_rows", "order"),
    [(64, ["kernel.route", "kernel.sort_by_expert", '"linear']), (2**16, ['"linear', "kernel.route"])],
)
def test_the_router_and_the_sort_pass_a_small_gemm_but_not_a_large_one(shared_rows, order):
    hoisted = run_pass("hoist-sorts", graph_with(shared_rows))
    filecheck(hoisted, "\n".join(f"CHECK: {each}" for each in order))
