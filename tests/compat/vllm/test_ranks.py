"""Layers that vLLM has split over two ranks, by tensor or by expert."""

import os
import subprocess
import sys
import time

import pytest

from tests.compat.vllm.ranks import CASES


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    paths, ranks = [folder / f"{rank}.log" for rank in range(2)], []
    for rank, path in enumerate(paths):
        with path.open("w") as log:
            command = [sys.executable, "-m", "tests.compat.vllm.ranks", str(rank), folder]
            ranks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    deadline = time.monotonic() + 900
    while (
        set(codes := [rank.poll() for rank in ranks]) <= {None, 0}
        and None in codes
        and time.monotonic() < deadline
    ):
        time.sleep(0.2)
    for rank in ranks:  # one that has failed leaves the other waiting
        rank.kill()
    return [path.read_text() for path in paths]


@pytest.mark.parametrize("case", CASES)
def test_each_rank_gives_the_whole_layers_result(logs, case):
    assert all(f"passed: {case}\n" in log for log in logs), "\n".join(log[-2000:] for log in logs)
