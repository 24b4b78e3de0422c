import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "granite_moe_layer.py"
MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run_example(*arguments):
    done = subprocess.run([sys.executable, EXAMPLE, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 0 < float(re.search(r"error against Transformers in bf16: (\S+)", done.stdout)[1]) <= 1e-2
    return done.stdout


@pytest.mark.parametrize(
    ("target", "schedule"),
    [
        pytest.param("cpu", "portable", marks=pytest.mark.slow),
        pytest.param("sm_90a", "hopper", marks=pytest.mark.gpu(target="sm_90a")),
    ],
)
def test_a_granite_layer_and_its_shard_match_transformers(target, schedule, tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    if not isinstance(
        pytest.importorskip("huggingface_hub").try_to_load_from_cache(MODEL, "config.json"), str
    ):
        pytest.skip(f"{MODEL} (2.7 GB) is not downloaded; run the example once")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shard = tmp_path / "shard.safetensors"
    whole = run_example("--target", target, "--save-shard", shard)
    assert f"32 experts, on {target}" in whole
    assert f"{schedule} can run, and should" in whole

    monkeypatch.setenv("HF_HOME", str(tmp_path / "no models"))
    assert f"4 experts, on {target}" in run_example("--target", target, "--shard", shard)
