"""What the whole suite shares: markers, a compile cache of its own, and skipping without a GPU."""

import os
import tempfile

import pytest

MARKERS = {
    "gpu(target='sm_80')": "needs an NVIDIA GPU that runs the target, and torch with CUDA",
    "small": "few and short enough for compute-sanitizer; select with -m 'gpu and small'",
}


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if "TILEGATE_CACHE_DIR" not in os.environ:  # xdist's workers inherit it, and so share one cache
        cache = tempfile.TemporaryDirectory(prefix="tilegate-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["TILEGATE_CACHE_DIR"] = cache.name


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        torch = pytest.importorskip("torch", reason="the GPU tests need torch")
        if not torch.cuda.is_available():
            pytest.skip("no NVIDIA GPU is visible to torch")
        target, capability = marker.kwargs.get("target", "sm_80"), torch.cuda.get_device_capability()
        if not (capability == (9, 0) if target == "sm_90a" else capability >= (8, 0)):
            pytest.skip(f"{torch.cuda.get_device_name()} does not run {target}")
