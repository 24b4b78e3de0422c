import pytest

import tilegate as tg
from tests.support.passes import run_pass
from tilegate.compiling import lower
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import find
from tilegate.dialect.kernels.attention import SplitKvAttention
from tilegate.dialect.targets import SM_90A, TARGETS
from tilegate.passes.kernels.splits import best_split
from tilegate.passes.work import Work


def decomposed(operator, *shapes):
    specs = [tg.Spec(shape, "bf16") for shape in shapes]
    return run_pass("decompose-operators", lower(operator, *specs, target="sm_90a", stage="graph"))


def test_the_fastest_choice_wins_and_without_a_chip_the_first():
    def launches(parts, _, length, chip):
        return [Work("", 1, 0, 0, 0, round_trips=trips) for trips in (length // parts, parts)]

    *_, best, (why,) = best_split("parts", (2, 10, 50), [100], launches, SM_90A)
    assert best == 10 and why.startswith("parts: 10, as a typical batch is estimated at")
    assert best_split("parts", (2, 10, 50), [100], launches, TARGETS["cpu"]).best == 2


@pytest.mark.parametrize(
    ("operator", "shapes", "reason"),
    [
        (lambda scores: tg.top_k_indices(scores, 2048), [("T", "S")], "blocks to a row: 8, as"),
        (tg.linear_attention, [("T", 8, 128)] * 3, "tokens for each further segment: "),
    ],
    ids=["top-k", "segments"],
)
def test_a_split_gives_its_estimates_among_its_reasons(operator, shapes, reason):
    assert reason in str(decomposed(operator, *shapes))


def test_decoding_is_cut_into_equal_runs_and_prefill_that_fills_the_sms_is_not():
    module = decomposed(tg.attention, ("B", "T", 32, 128), *[("B", "S", 8, 128)] * 2)
    with module.context:
        (splits,) = (sizes.parse(op.splits) for op in find(module, SplitKvAttention))
    runs = {
        (1, 1, 100): 0,
        (1, 1, 400): 4,
        (1, 1, 9000): 16,
        (8, 1, 9000): 16,
        (17, 1, 9000): 0,
        (32, 1, 9000): 0,
        (256, 16, 16): 0,
        (40000, 1, 300): 0,
        (1, 272, 9000): 0,
    }
    for call, count in runs.items():
        expected = count and count + call[0] - 1
        assert sizes.evaluate(splits, dict(zip("BTS", call, strict=True), _cores=132)) == expected
