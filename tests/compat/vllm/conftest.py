"""Sets up vLLM for this machine alone, before anything imports it."""

import os
from importlib.util import find_spec

import pytest

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    import torch

    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TILEGATE_VLLM": "1"}
    os.environ["VLLM_KIMI_K3_GEMM_AR"] = "0"  # it needs a package for Blackwell
    if (
        not torch.cuda.is_available()
    ):  # vLLM insists on Triton, and accepts one without a GPU if none is visible
        os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """The folder of a checkpoint by its name, and the model that it holds."""
    from functools import cache

    from tests.compat.vllm import checkpoints

    return cache(lambda name: checkpoints.write(name, tmp_path_factory.mktemp(name)))
