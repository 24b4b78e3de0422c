"""Dumps after every pass: each compiles onward, and a bad edit gets its file, line and column."""

import re
import shlex
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import tilegate as tg
from tilegate.compiler import pipeline
from tilegate.compiling import lower, open_pipeline
from tilegate.dialect.ir.printing import text_of
from tilegate.frontend import eager
from tilegate.passes.manager import compiler_pass
from tilegate.tools.cli import main

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((7, 32), np.float32), RNG.standard_normal((16, 32), np.float32)
SPECS = tg.Spec(("T", 32), "f32"), tg.Spec((16, 32), "f32")


def project(x, w):
    y = x @ w.T
    return y * y[:, ::-1]


def mixture(x, w_gate_up, w_down, logits):
    return tg.moe(x, w_gate_up, w_down, *tg.route(logits, 2))


def recurrence(q, beta):
    return tg.linear_attention(q, q, q, beta=beta, delta=True)[0]


def attention(q, kv, indices):
    return tg.sparse_mla(q, kv, indices, 0.1)[0]


def numbers(*shape):
    return (RNG.standard_normal(shape) / 8).astype(np.float16)


OPERATORS = {
    mixture: [numbers(5, 64), numbers(4, 128, 64), numbers(4, 64, 64), numbers(5, 4)],
    recurrence: [numbers(5, 1, 128), numbers(5, 1)],
    attention: [numbers(2, 16, 576), numbers(9, 1, 576), RNG.integers(9, size=(2, 1, 64), dtype=np.int32)],
}


def without_places(module):
    """Notes in the IR name source lines, which for a dump are its own."""
    return re.sub(r"[^ (]+\.(py|mlir)(:\d+)+", "", str(module))


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_text_after_any_pass_leads_to_the_same_next_step(operator, target, tmp_path):
    """So, by induction, every dump leads to the same module."""
    pipeline, dump = open_pipeline(operator, OPERATORS[operator], target), tmp_path / "dump.mlir"
    dump.write_text(pipeline.text_at("graph"))
    for step in pipeline.steps():
        resumed = next(open_pipeline(dump, [], None).steps())
        assert (resumed.ran, without_places(resumed.module)) == (step.ran, without_places(step.module))
        dump.write_text(text_of(step.module))
    assert without_places(lower(dump, stage="hal")) == without_places(step.module)


def test_a_dump_from_within_a_stage_gives_the_same_result(tmp_path):
    arguments = OPERATORS[attention]
    expected = tg.compile(attention, *arguments, target="cpu", dump_dir=tmp_path)(*arguments)
    resumed = tg.compile(next(tmp_path.glob("*-apply-schedules.mlir")))
    assert resumed.stages == ["tile", "layout", "vector", "hal"]
    np.testing.assert_array_equal(resumed(*arguments), expected)


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    tg.compile(project, *SPECS, target="sm_80", dump_dir=folder)
    return folder


def edited(dumps, name, old, new, folder):
    """A changed copy of a dump, and the number of the changed line."""
    text = next(dumps.glob(f"*-{name}.mlir")).read_text()
    found = re.search(old, text)
    (folder / "edited.mlir").write_text(text[: found.start()] + found.expand(new) + text[found.end() :])
    return folder / "edited.mlir", text.count("\n", 0, found.start()) + 1


def test_files_are_numbered_with_the_ptx_last_and_a_cache_hit_writes_them_too(dumps, tmp_path):
    names = sorted(file.name for file in dumps.iterdir())
    assert names[:2] == ["00-graph.mlir", "01-fuse-routers.mlir"]
    assert all(int(b[:2]) - int(a[:2]) == 1 for a, b in pairwise(names) if a.endswith(".mlir"))
    assert ".entry linear" in (dumps / names[-1]).read_text()
    header = "// -----// IR Dump After FuseRouters: fuse-routers //----- //\n"
    assert (dumps / names[1]).read_text().startswith(header)

    tg.compile(project, *SPECS, target="sm_80", dump_dir=str(tmp_path))
    assert [(tmp_path / name).read_text() for name in names] == [(dumps / name).read_text() for name in names]


def test_names_reach_every_stage_and_outlast_a_resumed_compile(dumps):
    source = next(dumps.glob("*-apply-schedules.mlir"))
    name = re.search(r'%([a-z]\w+?)(?:_\d+)? = "tile.mma"', source.read_text())[1]
    resumed = tg.compile(source)
    assert re.search(rf'%{name}(_\d+)? = "tile.mma"', resumed.ir("layout"))
    assert all(re.search(rf"%{name}(_\d+)? = ", resumed.ir(stage)) for stage in ("nvvm", "hal"))


def test_compiling_onward_into_the_same_folder_keeps_the_edited_file(dumps, tmp_path):
    source = next(dumps.glob("*-infer-layouts.mlir"))
    (tmp_path / source.name).write_text(text := source.read_text() + "// my note\n")
    tg.compile(tmp_path / source.name, dump_dir=tmp_path)
    assert (tmp_path / source.name).read_text() == text
    later = {file.name for file in dumps.iterdir() if file.name >= source.name}
    assert {file.name for file in tmp_path.iterdir()} == later


def test_the_environment_dumps_eager_calls(tmp_path, monkeypatch):
    tg.route(X, 2)
    monkeypatch.setattr(eager, "_programs", {})
    monkeypatch.setenv("TILEGATE_DUMP_DIR", str(tmp_path))
    tg.route(X, 2)
    (folder,) = tmp_path.glob("Route-cpu-*")
    assert '"tg.route"' in (folder / "00-graph.mlir").read_text()
    assert "route:" in max(folder.iterdir()).read_text()


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tg.InputError, match=r"dump_dir: cannot write in .*file"):
        tg.compile(project, *SPECS, target="cpu", dump_dir=tmp_path / "file")


def test_an_edit_of_the_tile_program_takes_effect(tmp_path):
    text = tg.compile(project, *SPECS, target="cpu").ir("tile")
    (tmp_path / "edited.mlir").write_text(text.replace("arith.mulf", "arith.addf"))
    np.testing.assert_allclose(tg.compile(tmp_path / "edited.mlir")(X, W), X @ (W + W[::-1]).T, atol=1e-4)


def test_selection_keeps_what_a_kernel_already_has(dumps, tmp_path):
    given = r'\1schedule = "portable", tiling = {columns = 128}, '
    file, _ = edited(dumps, "fuse-ordinary-ops", r'(\{)(?=label = "fused)', given, tmp_path)
    line = next(line for line in str(lower(file, stage="kernels")).splitlines() if '"fused_' in line)
    assert re.search(
        r"tiling = \{columns = 128 : i64, rows = \d+ : i64\}, why = .*portable was asked for", line
    )


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("graph", r'"tg.linear"\(', '"tg.linear"((', "expected .* operand list"),
        ("graph", r'"tg.linear"\(%x', '"tg.linear"(%missing', "undeclared SSA value"),
        ("graph", r'kind = "multiply"', 'kind = "times"', "kind: got 'times'"),
        ("graph", r'tg.target = "sm_80"', 'tg.target = "tpu"', "'tpu' is not a target"),
        ("graph", r'tg.stage = "graph"', "tg.stage = unit", "cannot handle this builtin.module"),
        ("decompose-operators", r'passes = \["', 'passes = ["un', "tg.passes is"),
        ("select-schedules", r'(linear.*schedule = )"portable"', r'\1"best"', "no schedule 'best'"),
        (
            "choose-tilings",
            r"(linear.*rows = )\d+",
            r"\g<1>0",
            "rows = 0",
        ),
        ("choose-tilings", r"depth = \d+", "depth = 24", "depth = 24"),
        ("apply-schedules", r"arith.mulf", "arith.muli", "must be signless"),
        ("apply-schedules", r'"tile.block_id"', '"tile.thread_id"', "tile.thread_id is not an op"),
        ("budget-registers", r"threads = \d+", "threats = 4", "lower-to-threads cannot handle this"),
        ("build-host-program", r"llvm.return", r'"odd.op"() : () -> ()\n\g<0>', "odd.op is not an op"),
    ],
)
def test_a_bad_edit_is_reported_at_its_line_and_column(dumps, tmp_path, name, old, new, message):
    file, line = edited(dumps, name, old, new, tmp_path)
    with pytest.raises(tg.CompileError, match=rf"^{re.escape(str(file))}:{line}:\d+\b.*{message}"):
        tg.compile(file)


def test_a_refusal_by_iree_points_into_the_file(dumps, tmp_path):
    foreign = r'llvm.call_intrinsic "llvm.nothing"() : () -> ()\n\g<0>'
    file, _ = edited(dumps, "build-host-program", r"llvm.return", foreign, tmp_path)
    with pytest.raises(
        tg.CompileError, match=r"edited\.mlir:\d+:\d+: IREE's compiler failed: .*llvm.nothing"
    ):
        tg.compile(file)


def test_a_crash_inside_llvm_is_a_compile_error(dumps, tmp_path):
    foreign = r'llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()\n\g<0>'
    file, _ = edited(dumps, "lower-to-threads", r"llvm.return", foreign, tmp_path)
    with pytest.raises(tg.CompileError, match=r"(?s)edited\.mlir.* crashed .*Cannot select"):
        tg.compile(file)


@pytest.mark.parametrize(("content", "message"), [(b"", "is empty"), (b"\xff\xfe\x00", "is not text")])
def test_what_is_no_mlir_is_named(tmp_path, content, message):
    (tmp_path / "odd.mlir").write_bytes(content)
    with pytest.raises(tg.CompileError, match=rf"odd\.mlir {message}"):
        tg.compile(tmp_path / "odd.mlir")


def test_a_failed_compile_leaves_a_reproducer(monkeypatch, capsys):
    @compiler_pass("stumble")
    def stumble(module, target):
        raise KeyError("a fault of our own")

    monkeypatch.setitem(pipeline.PASSES, "layout", [stumble])
    with pytest.raises(tg.CompileError, match="stumble cannot handle") as failure:
        tg.compile(lambda x: x + x, X, target="sm_80")
    _, *command = shlex.split(str(failure.value).partition("reproducer: ")[2])
    assert 'tg.stage = "tile"' in Path(command[-1]).read_text()
    assert main(command) == 1
    assert re.search("stumble cannot handle.*a fault of our own", capsys.readouterr().err)
