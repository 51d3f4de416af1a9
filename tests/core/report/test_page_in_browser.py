"""The page in Chromium, used as a person uses it."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ampify.core import convert
from ampify.core.formats.programs import serialise_program
from ampify.core.report.page import render_page

from support.paths import SAMPLES, training_programs
from support.text_programs import program_of

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")]

ODD_NAME = "<blink>x</blink></script><!--<script>\"'&amp;$style卷积层"
MEASURES = [
    {"number": 1, "largest": 3.0, "smallest": 1e-3, "error": 0.25},
    {"number": 2, "largest": 7e4, "smallest": 1e-9, "error": 1e-3},
    {"number": 3, "largest": 12.0, "smallest": 1.0, "error": None},
]
FUSIONS = [{"pattern": "attention", "ops": [1, 2, 3], "fuses": False, "why": "op 2 is float32"}]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    page, faults = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or faults.append(request))

    def opened(folder, address=""):
        page.goto((folder / "report.html").as_uri() + address)
        return page

    yield opened
    page.close()
    assert faults == []


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Ops 0 to 7, with made-up measures. The feed and the last unknown op bear an odd name."""
    folder = tmp_path_factory.mktemp("small")
    program = program_of("""
        x = feed([-1, 4])
        w = weight([4, 4])
        h = matmul(x, w)
        e = exp(h)
        r = relu(e)
        t = tanh(r)
        m = matmul(t, w)
        q = ODD(m)
        fetch(q)
    """)
    for op in program.walk():
        op.type = op.type.replace("ODD", ODD_NAME)
    program.feeds()[0].cell.name = ODD_NAME
    (folder / "model.pdmodel").write_bytes(serialise_program(program))
    result = convert(folder / "model.pdmodel", folder / "out", no_params=True)
    data = {"files": 1, "tolerance": 1e-2, "error": 4e-3, "ops": MEASURES}
    data |= {"agreement": 0.975, "metrics": ["top"], "runtime": "OpenVINO"}
    data |= {"latency": {"original_ms": 8.0, "converted_ms": 5.0}}
    diff = (result.output / "report.diff").read_text("utf-8")
    html = render_page(result.report | {"data": data, "fusions": FUSIONS}, diff)
    (result.output / "report.html").write_text(html, "utf-8")
    return result.output


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return convert(SAMPLES / "loop" / "pir", tmp_path_factory.mktemp("loop") / "out")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    main, startup = training_programs("encoder", "desc")
    return convert(main, tmp_path_factory.mktemp("training") / "out", startup=startup)


def title(page):
    return page.locator("#selection h2")


def found(page, section):
    return int(page.locator(f"#{section} output").inner_text().split()[-1].replace(",", ""))


def column(page, number):
    return page.locator(f"#ops tbody td:nth-child({number})").all_inner_texts()


def picture(page):
    page.locator("#picture").evaluate("host => host.scrollIntoView()")
    return page.locator("#picture").bounding_box()


def test_a_selected_op_shows_its_neighbours_their_casts_and_the_cause(visit, small):
    page = visit(small, "#op=4")
    expect(title(page)).to_have_text("4 tanh")
    expect(page.locator(".causes a")).to_have_text(["4 tanh", "3 relu", "2 exp"])
    expect(page.locator(".causes li").last).to_contain_text("grows without bound")
    expect(page.locator(".sources .link")).to_have_text(["3 relur"])
    expect(page.locator(".sinks .link")).to_have_text(["tcast to float165 matmul_v2"])
    page.locator(".sinks .cast").click()
    expect(page.locator(".causes a")).to_have_text(["added cast", "4 tanh", "3 relu", "2 exp"])


def test_an_op_leads_to_its_lines_in_the_diff_or_says_that_it_is_unchanged(visit, small):
    page = visit(small, "#op=5&diffFilter=nothing")
    page.get_by_text("Show in the diff").click()
    line = page.locator("#diff tr.chosen")
    expect(line).to_contain_text("+m: f16[?,4] = matmul_v2(t.f16")
    expect(line).to_be_in_viewport()
    expect(page.locator("#diff td.removed").filter(has_text="= matmul_v2(t,")).to_be_in_viewport()
    page.locator("#ops tbody a").nth(3).click()
    expect(page.locator("#selection")).to_contain_text("Unchanged in the diff")


def test_a_name_is_found_in_the_diff_whole_and_in_context(visit, small):
    page = visit(small)
    page.get_by_label("Filter the diff's lines").fill("r")
    hits = page.locator("#diff tbody tr:not(.context) td:nth-child(2)")
    expect(hits).to_have_text([re.compile(r"r: .* = relu"), re.compile(r"tanh\(r\)")])
    expect(page.locator("#diff .context")).to_have_count(4)


def test_the_largest_value_and_error_are_named_and_sort_first(visit, small):
    page = visit(small)
    expect(page.locator(".figures")).to_contain_text("Agreement97.5%")
    expect(page.locator("dd").nth(0)).to_have_text("7.0e+4, at op 2 exp")
    expect(page.locator("dd").nth(1)).to_have_text("2.5e-1, at op 1 matmul_v2")
    page.get_by_role("button", name="Largest").click()
    assert column(page, 7)[:4] == ["7.0e+4", "1.2e+1", "3.0e+0", ""]
    page.get_by_role("button", name="Error").click()
    page.get_by_role("button", name="Error").click()
    assert column(page, 8)[:3] == ["1.0e-3", "2.5e-1", ""]
    page.locator("#range-chart").press("End")
    expect(title(page)).to_have_text("3 relu")


def test_latency_and_what_fuses_are_shown(visit, small):
    page = visit(small)
    expect(page.locator(".figures")).to_contain_text("run in OpenVINO")
    expect(page.locator(".figures")).to_contain_text("5 ms8 ms before, on one thread: 1.60 times")
    page.locator("nav").get_by_text("Fusions").click()
    expect(page.locator("#fusions tbody")).to_have_text("1attentionNo: op 2 is float321 to 3")
    page.get_by_text("1 to 3").click()
    expect(page.locator("#selection")).to_contain_text("attention, no longer fused: op 2")
    page.locator(".fusion a").last.click()
    expect(title(page)).to_have_text("3 relu")


def test_names_from_the_model_stay_text(visit, small):
    page = visit(small, "#op=6")
    expect(title(page)).to_have_text(f"6 {ODD_NAME}")
    expect(page.locator("#casts")).to_contain_text(f"{ODD_NAME} comes in as float32")
    expect(page.locator("blink")).to_have_count(0)


def test_a_filter_knows_blocks_and_precisions(visit, loop):
    page, report = visit(loop.output), loop.report
    page.get_by_label("Filter ops").fill("block 1")
    assert found(page, "ops") == sum(op["block"] == 1 for op in report["ops"])
    assert "block 1, the loop of op" in column(page, 2)[0]
    page.get_by_label("Filter casts").fill("Block 1")
    assert found(page, "casts") == sum(cast["place"]["block"] == 1 for cast in report["casts"])
    page.get_by_label("Filter ops").fill("float32")
    assert found(page, "ops") == report["totals"]["ops_by_precision"]["float32"]


def test_what_stayed_in_float32_adds_up_and_leads_to_its_ops(visit, training):
    page = visit(training.output)
    counts = [int(n) for n in page.locator("#kept tbody td:first-child").all_inner_texts()]
    expect(page.locator("#precision")).to_contain_text(f"float32 ({sum(counts)})")
    for count, link in zip(counts, page.locator("#kept tbody a").all(), strict=True):
        link.click()
        assert found(page, "ops") == count


def test_added_ops_are_listed_and_the_header_leads_to_training(visit, training):
    page = visit(training.output)
    page.get_by_label("Filter ops").fill("check_finite")
    assert set(column(page, 1)) == {"added"}
    page.locator("nav").get_by_text("Training").click()
    expect(page.locator("#training")).to_be_in_viewport()


def test_a_click_and_enter_select_the_op_that_the_tooltip_names(visit, training):
    page = visit(training.output)
    box, named = picture(page), set()
    for y in (26.7, 27.3, 27.7, 28.3):
        for choose in (page.mouse.down, lambda: page.keyboard.press("Enter")):
            page.mouse.move(box["x"] + 20, box["y"] + 60)
            page.mouse.move(box["x"] + 200, box["y"] + y)
            name = page.locator("#tip b").inner_text()
            choose()
            page.mouse.up()
            expect(title(page)).to_have_text(name)
            named.add(name)
    assert len(named) > 1


def test_keys_move_the_selection_and_keep_it_in_view(visit, training):
    page = visit(training.output)
    page.set_viewport_size({"width": 700, "height": 400})
    host, seen = page.locator("#picture"), []
    for key in ("Home", "ArrowDown", "ArrowRight", "ArrowLeft", "ArrowUp", "End"):
        host.press(key)
        seen.append(page.url)
        mark, panel = (page.locator(s).bounding_box() for s in ("#picture .anchor", "#selection"))
        assert 0 <= mark["y"] <= panel["y"] - mark["height"]
    assert (seen[0], seen[1]) == (seen[4], seen[3])
    assert len(set(seen)) == 4
    host.press("Escape")
    expect(page.locator("#selection")).to_be_hidden()


def test_back_and_reload_keep_the_place(visit, training):
    page = visit(training.output)
    page.get_by_label("Filter ops").fill("_grad")
    page.locator("#ops").get_by_label("Next page").click()
    links = page.locator("#ops tbody a")
    links.nth(0).click()
    first, rows, top = title(page).inner_text(), column(page, 1), page.evaluate("scrollY")
    links.nth(1).click()
    page.get_by_text("Show in the diff").click()
    page.go_back()
    page.go_back()
    for _ in range(2):
        expect(title(page)).to_have_text(first)
        expect(page.get_by_label("Filter ops")).to_have_value("_grad")
        assert column(page, 1) == rows
        page.wait_for_function("top => Math.abs(scrollY - top) < 50", arg=top)
        page.reload()


def test_the_pager_keeps_the_focus_and_long_lists_unfold(visit, training):
    page = visit(training.output)
    last = page.locator("#ops").get_by_label("Last page")
    last.press("Enter")
    expect(last).to_be_focused()
    page.get_by_label("Filter ops").fill("check_finite")
    reads = page.locator("#ops tbody td:nth-child(5)").first
    more = int(reads.locator("summary").inner_text().split()[1])
    reads.locator("summary").click()
    expect(reads.locator("code")).to_have_count(2 + more)


def test_no_table_is_clipped_at_desktop_width(visit, training):
    page = visit(training.output)
    for section in ("#ops", "#casts"):
        assert page.locator(f"{section} .scroll").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_an_arrow_joins_two_roles_and_opens_on_its_tensors(visit, tmp_path):
    main, startup = training_programs("ads", "desc")
    result = convert(main, tmp_path / "out", startup=startup, servers=5, heter=True)
    page = visit(result.output)
    page.get_by_role("link", name="Servers").click()
    roles = page.locator("#roles .box")
    expect(roles).to_have_text(["5 servers", "stage-0", "stage-1"])
    arrow = page.locator("#roles details", has=page.get_by_label("stage-1 to stage-0"))
    middles = [box["x"] + box["width"] / 2 for box in (r.bounding_box() for r in roles.all())]
    drawn = arrow.bounding_box()
    assert [drawn["x"], drawn["x"] + drawn["width"]] == pytest.approx(middles[1:], abs=2)
    expect(arrow).to_have_class(re.compile("leftward"))
    arrow.locator("summary").click()
    expect(arrow.get_by_text("a gradient").first).to_be_visible()
