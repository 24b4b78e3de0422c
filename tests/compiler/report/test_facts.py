"""What the report says, before any script draws it."""

import re
from itertools import product

import pytest

import tilegate as tg
from tests.compiler.report.programs import MARKUP, SPECS, facts_of, pane_of
from tilegate.compiler.report import resources, roofline
from tilegate.compiler.report.differences import difference
from tilegate.compiler.report.layouts import owners
from tilegate.compiler.report.variants import cases_of, guard_in
from tilegate.compiling import lower
from tilegate.dialect.ir import sizes
from tilegate.dialect.ir.ops import ArrayOp, find
from tilegate.dialect.targets import TARGETS
from tilegate.dialect.tile.layout import Layout


def origins(facts, lines):
    """The lines of the first pane behind lines of the last."""
    for pane in reversed(facts["panes"][1:]):
        lines = {parent for line in lines for parent in pane["parents"][line]}
    return {facts["panes"][0]["lines"][line] for line in lines}


def flow(facts):
    """The numbers of each writer and its reader, counted from 1."""
    return {
        (writer + 1, reader + 1)
        for reader, launch in enumerate(facts["launches"])
        for array in launch["reads"]
        for writer in array["writers"]
        if writer is not None
    }


def test_instructions_lead_back_to_python_on_other_targets(other_facts):
    lines = other_facts["panes"][-1]["lines"]
    mmas = [i for i, line in enumerate(lines) if re.search("v_mfma|vfmadd|vdpbf16|fmla|mulps", line)]
    assert origins(other_facts, mmas) == {f"    y = x @ w.T  # {MARKUP}"}
    assert ("registers" in other_facts["kernels"][0]["resources"]) == (other_facts["target"] != "cpu")


def test_the_ptx_and_the_figures_are_those_of_the_module(module, facts):
    def instructions(lines):
        return re.findall(r"(?m)^\s+(?:@\S+ )?([a-z]\w*\.[\w.:]+)", "\n".join(lines))

    assert instructions(facts["panes"][-1]["lines"]) == instructions(module.asm().splitlines())
    assert "not for the page" not in str(facts)
    kernel = facts["kernels"][0]
    assert max(part["offset"] + part["bytes"] for part in kernel["memory"]) == kernel["smemBytes"]
    (point,) = facts["roofline"]["operators"][0]["points"]
    assert point["flops"] == 2 * 4096 * 2048 * 128
    assert point["bytes"] == 2 * (4096 * 128 + 2048 * 128 + 4096 * 2048)


def test_a_stage_has_the_names_of_values(facts):
    tile = "\n".join(pane_of(facts, "tile")["lines"])
    assert "@main(%x: " in tile and re.search(r'%[a-z]\w+ = "tile.mma"', tile)


def test_launches_are_numbered_and_placed_as_explain_does(model, model_facts):
    explained = re.findall(r"launch \d+: (\w+).*\n  layer: (.*)", model.explain())
    assert len(explained) == model.explain().count("\nlaunch ") >= 5 * 48
    assert [(launch["kernel"], launch["layer"]) for launch in model_facts["launches"]] == explained


def test_launches_that_share_a_kernel_lead_each_to_its_own_operator(model_facts):
    graph = pane_of(model_facts, "graph")["lines"]
    projections = [launch for launch in model_facts["launches"] if launch["kernel"] == "linear"]
    assert len(projections) == 2 * 48
    for launch in projections:
        (line,) = launch["origins"]
        assert f"%{launch['layer'].replace('.', '_')}_weight" in graph[line]
        assert f"self.{launch['layer'].rpartition('.')[2]}(" in launch["source"]


def test_arrays_flow_only_between_launches_that_run_together(model_facts):
    first = model_facts["launches"][:5]
    assert [launch["guard"] for launch in first] == ["T > 16", "T <= 16", "T > 16", "T <= 16", None]
    assert {edge for edge in flow(model_facts) if edge[1] <= 5} == {(1, 3), (2, 4), (3, 5), (4, 5)}
    assert [array["name"] for array in first[1]["reads"]] == ["x", "layers.0.up.weight"]


@pytest.mark.parametrize(
    ("grid", "guard"),
    [
        ("ceil_div(T, 8) if T > 16 and N <= 4 else 0", "T > 16 and N <= 4"),
        ("T <= 16", "T <= 16"),
        ("T * 2", None),
    ],
)
def test_a_guard_is_read_off_its_grid(grid, guard):
    assert guard_in(sizes.parse(grid)) == guard


def test_each_case_has_the_smallest_sizes_that_the_module_takes():
    cases = cases_of(["T > 16", "T <= 300000", "T > 300000"], ["min(1, max(0, T - 2))"], 132)
    assert cases == [
        ("T = 3", {"T <= 300000"}),
        ("T = 17", {"T > 16", "T <= 300000"}),
        ("T = 300001", {"T > 16", "T > 300000"}),
    ]
    assert [case.sizes for case in cases_of(["B * T > 16"], [], 132)] == ["B = 1, T = 1", "B = 1, T = 17"]
    assert cases_of(["T > _cores"], [], 64)[1].sizes == "T = 65, _cores = 64"


@pytest.mark.parametrize("leading", [("T",), ("B", "T")])
def test_the_roofline_counts_the_work_of_one_sequence(leading):
    q = tg.Spec((*leading, 2, 16), "f32")
    graph = lower(lambda q: tg.linear_attention(q, q, q), q, target="sm_80", stage="graph")
    with graph.context:
        (op,) = find(graph, ArrayOp)
        batches = roofline._batch_symbols([op])
        point = list(roofline._points(op, batches))[2]
    state = 2 * 16 * 16
    assert batches == set(leading[:-1])
    assert point == {"tokens": 16, "flops": 4 * 16 * state, "bytes": 4 * (4 * 16 * 2 * 16 + state)}


@pytest.mark.parametrize(
    ("options", "pairs"),
    [({}, 3 * 5), ({"causal": True}, 3 + 4 + 5), ({"causal": True, "window": 4}, 3 + 4 + 4)],
)
def test_the_roofline_counts_the_keys_that_attention_sees(options, pairs):
    flops, _ = roofline._attention({"q": (1, 3, 2, 16), "v": (1, 5, 1, 8)}, options)
    assert flops == 2 * 2 * pairs * (16 + 8)


def test_an_operator_lies_under_the_roof_of_what_it_multiplies(facts, other_facts, model_facts):
    assert facts["roofline"]["operators"][0]["bits"] == 16
    assert other_facts["roofline"]["operators"][0]["bits"] == (32 if other_facts["target"] == "cpu" else 16)
    (projection,) = model_facts["roofline"]["operators"]
    assert len(projection["places"]) == 2 * 48
    assert set(roofline._PEAKS) == {name for name, target in TARGETS.items() if target.is_gpu}


@pytest.mark.parametrize("name", ["infer-layouts", "build-host-program"])
def test_a_module_from_a_dump_has_a_report(name, tmp_path):
    tg.compile(lambda x: x + x, SPECS[0], target="sm_80", dump_dir=tmp_path)
    facts = facts_of(tg.compile(next(tmp_path.glob(f"*-{name}.mlir"))))
    assert [launch["kernel"] for launch in facts["launches"]] == [facts["kernels"][0]["name"]]
    assert [pane["name"] for pane in facts["panes"]][-2:] == ["hal", "PTX"]


@pytest.mark.parametrize("digits", ["4c2 8r1 8r16", "16r1 4c4 2x 2c16", "4x 8r1 4r16"])
def test_every_element_of_a_tile_has_the_threads_and_the_register_of_its_layout(digits):
    layout, shape, held = Layout.parse(digits), (128, 64), {}
    for thread, (element, (down, across)) in product(
        range(layout.threads), enumerate(layout.registers(shape))
    ):
        top, left = layout.origin(thread)
        held.setdefault((top + down, left + across), []).append((thread, element))
    shares = owners(layout, shape)
    for (r, row), (c, column) in product(enumerate(shares["rows"]), enumerate(shares["columns"])):
        assert held.pop((r, c)) == [
            (row[0] + column[0] + copy, row[1] + column[1]) for copy in shares["copies"]
        ]
    assert not held


def test_ptxas_is_found_in_its_wheel(monkeypatch, facts):
    monkeypatch.setenv("PATH", "")
    assert "nvidia" in resources.find_ptxas()
    assert facts["kernels"][0]["resources"]["spills"] == 0


def test_a_difference_ignores_renumbering():
    changed = difference("%0 = a\n%1 = b %0", "%0 = new\n%1 = a\n%2 = b %1")
    assert changed["rows"] == [("+", 1, "%0 = new"), (" ", 2, "%1 = a"), (" ", 3, "%2 = b %1")]
    assert difference("%0 = a", "%7 = a") == {"added": 0, "removed": 0, "rows": []}


def test_a_loaded_module_has_no_report(module, tmp_path):
    module.save(tmp_path / "saved.vmfb")
    assert tg.load(tmp_path / "saved.vmfb")._repr_html_() is None
    with pytest.raises(tg.InputError, match="holds no IR"):
        tg.load(tmp_path / "saved.vmfb").report(tmp_path / "page.html")
