"""The command line and the README's example, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

from tilegate.cli import main


def test_the_demo_checks_its_result_and_shows_its_ir(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    output = subprocess.check_output([sys.executable, "-m", "tilegate", "demo"], text=True)
    assert ": OK" in output
    graph = Path(re.findall(r"  (.*graph\.mlir)", output)[0]).read_text()
    assert all(f'"tg.{name}"' in graph for name in ("linear_attention", "sparse_mla", "route", "moe"))


def test_a_bad_target_is_a_message_and_no_traceback(capsys):
    assert main(["demo", "--target", "tpu"]) == 1
    assert "'tpu' is not a target" in capsys.readouterr().err


def test_the_readme_example_runs(tmp_path):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    assert "launch 1" in subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
