import pytest

import tilegate as tg
from tests.support.passes import run_pass
from tilegate.compiling import lower
from tilegate.dialect.targets import Chip
from tilegate.passes.kernels.cost_model import estimate
from tilegate.passes.work import Work

CHIP = Chip("a toy", 10, 1e12, 1e9, 1e10, core_bandwidth=2e9, load_seconds=1e-6, launch_seconds=0.0)
IDLE = Work("", tiles=10, memory_bytes=0, loaded_bytes=0, stored_bytes=0, round_trips=0)


@pytest.mark.parametrize(
    ("work", "limit", "seconds"),
    [
        ({"memory_bytes": 1000}, "device memory", 1e-6),
        ({"flops": 10**5}, "the tensor cores", 1e-6),
        ({"flops": 10**5, "tiles": 11}, "the tensor cores", 2e-6),
        ({"loaded_bytes": 1000}, "L2", 1.04e-6),
        ({"zero_bytes": 200}, "L2", 1.3e-6),
        ({"loaded_bytes": 2000, "tiles": 1}, "an SM's loads", 1e-6),
        ({"round_trips": 3, "tiles": 40, "resident": 2}, "latency", 6e-6),
    ],
)
def test_the_tightest_limit_sets_the_time(work, limit, seconds):
    assert estimate(IDLE._replace(**work), CHIP)[:2] == (pytest.approx(seconds, rel=0.02), limit)


def heads(*shapes):
    return [tg.Spec(shape, "bf16") for shape in shapes]


@pytest.mark.parametrize(
    ("operator", "specs", "reason"),
    [
        (
            tg.attention,
            heads((1, 1, 8, 128), *[(1, "S", 2, 128)] * 2),
            "1 x 1 queries and 32768 keys on an H100: 132 tiles in 1 wave",
        ),
        (
            tg.moe,
            [*heads((40, 2048), (8, 4096, 2048), (8, 2048, 2048)), tg.Spec((40, 2), "i32"), *heads((40, 2))],
            "80 rows on an H100: 256 tiles in 2 waves, limited by device memory",
        ),
        (
            lambda q, kv, indices: tg.sparse_mla(q, kv, indices, 0.1),
            [*heads((264, 128, 576), ("S", 1, 576)), tg.Spec((264, 1, 2048), "i32")],
            "264 tokens on an H100: 528 tiles in 4 waves, limited by the tensor cores",
        ),
    ],
    ids=["attention", "moe", "sparse_mla"],
)
def test_a_kernel_that_describes_its_work_gets_an_estimate_among_its_reasons(operator, specs, reason):
    assert f"us for {reason}" in str(
        run_pass("choose-tilings", lower(operator, *specs, target="sm_90a", stage="graph"))
    )
