"""The page, opened as a file in a real browser."""

import re

import pytest

import tilegate as tg
from tests.compiler.report.browser import Page, start_chromium
from tests.compiler.report.programs import MARKUP, SPECS, pane_of
from tilegate.compiler import report


@pytest.fixture(scope="module")
def driver():
    with start_chromium() as driver:
        yield driver


@pytest.fixture
def opened(driver, tmp_path):
    def opened(facts, state=""):
        (file := tmp_path / "page.html").write_text(report.page_of(facts), encoding="utf-8")
        (page := Page(driver)).open(f"{file.as_uri()}#{state}")
        return page

    yield opened
    assert driver.get_log("browser") == []


def rows(pane):
    return f"[data-name='{pane}'] .row"


def test_a_click_lights_up_ancestors_and_descendants(opened, facts):
    page = opened(facts, "view=Stages")
    page.click(rows("Python"), "return y, y + y")
    assert "kernel." in page.lit("kernels") and "gemm" not in page.lit("kernels")
    assert "wgmma" not in page.lit("PTX") and page.section("PTX") == facts["kernels"][1]["name"]
    page.click(rows("Python"), "x @ w.T")
    assert "wgmma" in page.lit("PTX") and page.section("PTX") == "linear"
    page.click(rows("PTX") + ".lit .t-op", "mma_async")
    assert "tile.mma" in page.lit("tile") and "tl.mma" in page.lit("schedules")
    assert "x @ w.T" in page.lit("Python") and "return" not in page.lit("Python")
    assert page.section("schedules") == "gemm/hopper.py" and page.section("Python") == "<b>modèle.py"


def test_a_shared_kernel_belongs_to_every_line_that_launches_it(opened, model_facts):
    page = opened(model_facts, "view=Stages")
    page.click(rows("Python"), "self.down(")
    assert "mma.sync" in page.lit("PTX")
    page.click(rows("PTX") + ".lit .t-op", "mma.sync")
    assert "self.up(" in page.lit("Python") and "self.down(" in page.lit("Python")
    page.click(rows("Python"), "tanh")
    assert page.lit("PTX") and page.section("PTX") not in ("linear", "linear_few")


def test_launches_lie_under_their_layers_and_lead_to_their_own_lines(opened, model_facts):
    page = opened(model_facts)
    assert page.texts(".totals")[0].startswith("240 launches")
    assert page.texts(".fold") == [f"layers.{number}" for number in range(48)] and not page.texts("tr.launch")
    page.click(".fold", "layers.31")
    assert page.texts(".launch .guard") == ["if T > 16", "if T <= 16"] * 2
    page.click(".operator", "down")
    assert "%layers_31_down_weight" in page.texts(".picked")[0] and page.lit("Python").count("self.") == 1
    page.driver.back()
    page.click(".launch .link", "linear_few")
    assert "Launch 157" in page.texts("h2") and "layers.31.up" in page.texts("dd code")


def test_the_list_is_narrowed_by_words_and_by_sizes_with_its_curves(opened, model_facts):
    page = opened(model_facts)
    page.press("/", "Layers.4 linear")
    curves = [title.partition(":")[0] for title in page.texts(".curves title")]
    assert sorted(curves) == ["linear → linear", "linear_few → linear_few"]
    page.click(".overview option", "T = 17")
    assert page.texts(".launch .link") == ["linear"] * 2 and len(page.texts(".curves path")) == 1


def test_the_overview_leads_to_a_kernels_pictures_and_those_to_its_code(opened, facts):
    page = opened(facts)
    assert "hopper can run, and should" in page.texts(".launches .taken")
    assert page.texts(".roofline circle") == ["tg.linear"]
    page.click(".launch .link", "linear")
    assert page.texts(".who b") == ["producer", "consumer"] and "weights" in page.texts(".legend b")
    page.click(".step.mma")
    assert "tile.mma" in page.lit("layout")


def test_any_element_of_a_tile_tells_its_thread_in_the_block(opened, facts):
    page = opened(facts, "view=Kernels&kernel=linear")
    assert "f32[128, 256]" in page.texts(".choice")[0]
    assert page.texts(".readout") == ["%tid.x = 128 (warp 4, lane 0), element 0 of its 128."]
    page.find("[aria-label=Row]").send_keys("127")
    page.find("[aria-label=Column]").send_keys("255")
    assert page.texts(".readout") == ["%tid.x = 383 (warp 11, lane 31), element 127 of its 128."]
    page.press("TAB", "UP")
    assert page.texts(".readout")[0].startswith("%tid.x = 379 ")
    page.click(".pictures canvas:last-child")
    assert abs(int(page.find("[aria-label=Column]").get_property("value")) - 128) <= 1


def test_search_finds_lines_that_are_not_drawn(opened, facts):
    page, lines = opened(facts, "view=Stages&pane=PTX&line=1"), pane_of(facts, "PTX")["lines"]
    found = [line for line in lines if "wgmma.wait_group" in line]
    assert not any("wgmma" in row for row in page.texts(rows("PTX")))
    page.press("f", holding="CONTROL")
    page.press("WGMMA.wait_group", "ENTER", "ENTER")
    assert page.texts("[data-name=PTX] .matches") == [f"2/{len(found)}"]
    assert page.texts(".picked") == [found[1]] and page.texts(".picked mark") == ["wgmma.wait_group"]
    page.press("(")
    assert page.texts("[data-name=PTX] .matches") == ["none"]


def test_an_address_reopens_its_view_and_back_returns(opened, facts):
    page = opened(facts, "view=Stages")
    page.click(".toolbar label", "layout")
    page.click(rows("Python"), "return y, y + y")
    page.click(rows("Python"), "x @ w.T")
    page.driver.back()
    assert page.texts(".picked") == ["    return y, y + y"]
    before = page.lit("layout")
    page.open(page.driver.current_url)
    assert page.texts(".picked") == ["    return y, y + y"] and before and page.lit("layout") == before


@pytest.mark.parametrize(
    "state",
    [
        "view=None&launch=9&open=x&tokens=3",
        "view=Stages&pane=tile&line=0&show=x",
        "view=Kernels&kernel=x&layout=99",
    ],
)
def test_an_address_from_another_report_still_shows_this_one(opened, facts, state):
    assert len(opened(facts, state).texts(".tabs [aria-current=true]")) == 1


def test_the_keyboard_walks_tabs_lines_and_lists(opened, facts):
    page = opened(facts, "view=Stages&pane=Python&line=3")
    page.press("DOWN")
    assert page.texts(".picked") == ["    return y, y + y"]
    page.press("]", "HOME")
    assert page.texts("[data-name=kernels] .picked")[0].startswith("module")
    page.press("4", "DOWN", "DOWN")
    first_busy = next(number for number, each in enumerate(facts["passes"]) if each["rows"])
    assert page.texts(".fixed h2") == [facts["passes"][first_busy + 2]["name"]]
    page.press("?")
    assert page.find("dialog").is_displayed()


def test_stages_keep_their_scroll_positions(opened, facts):
    page = opened(facts, "view=Stages")
    scroller = page.find("[data-name=PTX] .scroller")
    page.run("arguments[0].scrollTo(40, 900)", scroller)
    page.press("1", "3")
    assert page.run("return [arguments[0].scrollLeft, arguments[0].scrollTop]", scroller) == [40, 900]


def test_copied_code_is_whole_with_its_line_breaks(opened, facts):
    page, lines = opened(facts, "view=Stages&pane=hal&line=1"), pane_of(facts, "hal")["lines"]
    page.press("a", holding="CONTROL")
    assert page.copied() == "\n".join(lines)
    select = """const rows = document.querySelectorAll("[data-name=hal] .row");
        getSelection().setBaseAndExtent(rows[1], 0, rows[4], 0);
        document.querySelector("[data-name=hal] .scroller").scrollTop = 9000"""
    page.run(select)
    assert page.copied() == "\n".join([*lines[1:4], ""])


def test_a_picked_line_is_shown_in_full(opened, facts):
    lines = pane_of(facts, "hal")["lines"]
    longest = max(lines, key=len)
    page = opened(facts, f"view=Stages&pane=hal&line={lines.index(longest) + 1}")
    assert len(longest) > 1000 and page.texts(".whole:not([hidden])") == [longest.strip()]


def test_passes_show_their_times_and_differences(opened, facts):
    page = opened(facts, "view=Passes")
    times = page.texts(".list .meter")
    assert len(times) == len(facts["passes"]) and all(re.fullmatch(r"<?[\d,]+ ms", time) for time in times)
    page.click(".list a", "infer-layouts")
    assert all("#tile.layout" not in row for row in page.texts(".removed"))
    assert "layout" in page.texts(".added mark")


def test_every_view_works_for_other_targets(opened, other_facts):
    page, is_cpu = opened(other_facts), other_facts["target"] == "cpu"
    assert ("Registers" in page.texts(".launches th")) != is_cpu and page.texts(".roofline circle")
    page.click(".launch .link", "linear")
    assert [text.partition(" (")[0] for text in page.texts(".readout")] == ["workitem.id.x = 0"] * (
        not is_cpu
    )
    page.click("a", "Its code")
    assert re.search("v_mfma|vfmadd|vdpbf16|fmla|mulps", page.lit(other_facts["panes"][-1]["name"]))
    page.press("4")
    assert page.texts(".difference .added")


def test_names_and_source_stay_text_and_nothing_is_fetched(opened, facts):
    page = opened(facts, "filter=<img src=x>")
    page.press("2", "4", "3")
    assert page.texts("h1") == [MARKUP]
    source = "\n".join(page.texts(rows("Python")))
    assert MARKUP in source and "<b>modèle.py" in source
    assert page.run("return document.images.length + performance.getEntriesByType('resource').length") == 0


def test_a_module_writes_a_file_and_shows_itself_in_a_notebooks_frame(driver, tmp_path):
    module, page = tg.compile(lambda x: x + x, SPECS[0], target="sm_80"), Page(driver)
    module.report(tmp_path / "page.html")
    page.open((tmp_path / "page.html").as_uri())
    assert page.texts("h1") == ["<lambda>"]
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<!doctype html><meta charset=utf-8>{module._repr_html_()}", encoding="utf-8")
    driver.get(notebook.as_uri())
    driver.switch_to.frame(0)
    page.find(".launch .link").click()
    page.click("a", "Its code")
    assert "x + x" in page.lit("Python")
