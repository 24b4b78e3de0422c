"""The code in the README and the manual runs, a page at a time, in an empty folder.

Python blocks run in order and share their names. In `sh` blocks, the lines that compile or run a module
do. A comment on the line above a block changes that: `<!-- file: NAME -->` saves the block,
`<!-- needs a GPU -->` keeps it for the GPU tests, and `<!-- not run: REASON -->` only parses it.
"""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (?P<mark>.*) -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```", re.MULTILINE)
COMMAND = re.compile(r"(\w+=\S+ )*(tilegate (compile|run|opt)|iree-run-module)\b")
ON_GPU = "needs a GPU"


def statements(page, has_gpu):
    """Python for each block. A traceback gives lines of the page."""
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        mark, language, code = block["mark"] or "", block["language"], block["code"]
        placed = "\n" * text.count("\n", 0, block.start("code")) + code
        if language == "python":
            ast.parse(placed, page)
        if mark.startswith("not run: ") or (mark == ON_GPU and not has_gpu):
            continue
        if mark.startswith("file: "):
            yield f"__import__('pathlib').Path({mark.removeprefix('file: ')!r}).write_text({code!r})"
        elif language == "python":
            yield f"exec(compile({placed!r}, {str(page)!r}, 'exec'))"
        elif language == "sh":
            for line in filter(COMMAND.match, code.replace("\\\n", " ").splitlines()):
                shell = f"tilegate() {{ '{sys.executable}' -m tilegate \"$@\"; }}; {line}"
                yield f"__import__('subprocess').run({shell!r}, shell=True, check=True)"


def cases():
    for page in PAGES:
        if any(statements(page, has_gpu=False)):
            yield pytest.param(page, False, id=page.stem)
        if f"<!-- {ON_GPU} -->" in page.read_text(encoding="utf-8"):
            yield pytest.param(page, True, id=f"{page.stem}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "has_gpu"), list(cases()))
def test_the_code_of_a_page_runs(page, has_gpu, tmp_path):
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    script = "\n".join(statements(page, has_gpu))
    run = subprocess.run(
        [sys.executable, "-"], input=script, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []
