"""The real engine with and without the plugin: compiled, in CUDA graphs, with chunks and prefixes."""

import os
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch

from tests.compat.vllm.engine import MODELS

LIMIT = 0.03
"""For the RMS error of a typical token's log-probabilities, which spread by about 1."""
SPARSE_LIMIT = 0.15
"""Past `index_topk`, rounding to FP8 changes a few of the positions that a random indexer chooses."""
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", MODELS)]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Starts all engines at once. Gives a function that waits for one's result and log."""
    root, runs = tmp_path_factory.mktemp("engines"), {}
    for name, switch in product(MODELS, "10"):
        own = root / f"{name}-{switch}"
        settings = {"TILEGATE_VLLM": switch, "TILEGATE_CACHE_DIR": f"{own}-cache"}
        settings["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        with open(f"{own}.log", "w") as log:
            command = [sys.executable, "-m", "tests.compat.vllm.engine", name, own]
            runs[own.name] = subprocess.Popen(command, env=os.environ | settings, stdout=log, stderr=log)

    def wait_for(name, switch):
        code, log = runs[f"{name}-{switch}"].wait(900), (root / f"{name}-{switch}.log").read_text()
        assert code == 0, log[-4000:]
        return torch.load(root / f"{name}-{switch}.pt"), log

    yield wait_for
    for run in runs.values():
        run.kill()


def assert_agree(name, sequences, expected):
    """By the median and by most tokens, since a router's near tie may fall either way."""
    errors = {LIMIT: [], SPARSE_LIMIT: []}
    for (ids, actual), logprobs in zip(sequences, expected, strict=True):
        is_sparse = len(ids) > MODELS[name].get("index_topk", len(ids))
        errors[SPARSE_LIMIT if is_sparse else LIMIT] += (actual - logprobs).square().mean(1).sqrt().tolist()
    for limit, each in errors.items():
        if each:
            median, most = np.quantile(each, [0.5, 0.8])
            print(f"median {median:.4f} of at most {limit}; four in five within {most:.4f}")
            assert median < limit and most < 2 * limit


def test_the_plugin_agrees_with_transformers(outcome, name):
    result, log = outcome(name, "1")
    assert_agree(name, result["sequences"], result["transformers"])
    assert "tilegate takes" in log and "tilegate leaves" not in log
    assert result["cached_tokens"] and not result["compiled_late"]


def test_the_plugin_agrees_with_vllms_own_kernels(outcome, name):
    (ours, _), (theirs, log) = outcome(name, "1"), outcome(name, "0")
    assert "tilegate takes" not in log
    assert_agree(name, ours["sequences"], [logprobs for _, logprobs in theirs["sequences"]])
