"""The real engine with and without the plugin: compiled, in CUDA graphs, with chunks and prefixes."""

import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from tests.compat.vllm import checkpoints

MODELS = {"qwen3_moe": {}, "qwen3_next": {}, "deepseek_v32": {"index_topk": 512}}
LIMIT = 0.05
"""For the RMS error of a typical token's log-probabilities, which spread by about 1."""
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", MODELS)]


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """All start at once. Gives a function that waits for one's result and log, and the models."""
    root, originals, runs = tmp_path_factory.mktemp("engines"), {}, {}
    for name, changes in MODELS.items():
        folder, originals[name] = checkpoints.write(name, root / name, **changes)
        for switch in "10":
            own = root / f"{name}-{switch}"
            environment = {
                "TILEGATE_VLLM": switch,
                "TILEGATE_CACHE_DIR": str(own),
                "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            }
            command = [sys.executable, "-m", "tests.compat.vllm.engine", folder, f"{own}.pt"]
            with open(f"{own}.log", "w") as log:
                runs[own.name] = subprocess.Popen(
                    command, env=os.environ | environment, stdout=log, stderr=log
                )

    @cache
    def outcome(name, switch):
        code, log = runs[f"{name}-{switch}"].wait(900), (root / f"{name}-{switch}.log").read_text()
        assert code == 0, log[-4000:]
        return torch.load(root / f"{name}-{switch}.pt"), log

    yield outcome, originals
    for run in runs.values():
        run.kill()


def errors(first, second):
    return torch.cat([(a - b).square().mean(1).sqrt() for (_, a), (_, b) in zip(first, second, strict=True)])


def assert_agree(first, second):
    """A router's or an indexer's near tie may fall either way, and move one token's further."""
    each = errors(first, second)
    print(f"median {each.median():.4f}, nine in ten within {each.quantile(0.9):.4f}, most {each.max():.4f}")
    assert each.median() < LIMIT and each.quantile(0.9) < 4 * LIMIT


def test_the_plugin_agrees_with_transformers(engines, name):
    outcome, originals = engines
    result, log = outcome(name, "1")
    assert "tilegate takes" in log and "tilegate leaves" not in log
    assert result["cached_tokens"] and not result["compiled_late"]
    expected = [
        (ids, originals[name](torch.tensor([ids]), use_cache=False).logits[0, -len(own) :].log_softmax(1))
        for ids, own in result["sequences"]
    ]
    assert_agree(result["sequences"], expected)


def test_the_plugin_agrees_with_vllms_own_kernels(engines, name):
    (ours, _), (theirs, log) = (engines[0](name, switch) for switch in "10")
    assert "tilegate takes" not in log
    assert_agree(ours["sequences"], theirs["sequences"])
