"""Sizes past the limits, many threads, and many calls."""

import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilegate as tg
from tilegate import reference
from tilegate.frontend import eager

MANY_CALLS = """
import numpy as np, tilegate as tg

logits = [np.ones((tokens, 4), np.float32) for tokens in range(1, 9)]
for calls in (2_000, 100_000):
    for call in range(calls):
        tg.route(logits[call % 8], 2)
    print(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0])
"""


def test_too_many_rows_are_refused_before_anything_is_allocated():
    row = np.ones((1, 4), np.float32)
    tg.route(row, 2)
    tracemalloc.start()
    try:
        with pytest.raises(tg.InputError, match=r"T = 2147483648, .* longer than 2\*\*31 - 1"):
            tg.route(np.broadcast_to(row, (2**31, 4)), 2)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_too_long_a_fixed_axis_is_refused_when_compiling():
    with pytest.raises(tg.CompileError, match=r"test_limits.py:\d+: route .* longer than 2\*\*31 - 1"):
        tg.compile(lambda logits: tg.route(logits, 2), tg.Spec((2**31, 4), "f32"), target="cpu")


def test_threads_compile_and_call_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEGATE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(eager, "_programs", {})

    def work(seed):
        rng, top_k = np.random.default_rng(seed), 1 + seed % 2
        for _ in range(30):
            logits = rng.standard_normal((rng.integers(50), 4), np.float32)
            for result, expected in zip(tg.route(logits, top_k), reference.route(logits, top_k), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_hundred_thousand_calls_leak_nothing():
    tg.route(
        np.ones((1, 4), np.float32), 2
    )  # a compile in the child would leave free memory that hides a leak
    before, after = map(int, subprocess.check_output([sys.executable, "-c", MANY_CALLS]).split())
    assert after - before < 1024  # the least block that malloc hands out would make 3,200 KiB
