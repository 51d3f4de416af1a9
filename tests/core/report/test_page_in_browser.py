"""The page in Chromium, used as a person uses it."""

import re
import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ampify.core import convert
from ampify.core.formats.programs import serialise_program
from ampify.core.report.grouping import reason_titles
from ampify.core.report.page import render_page

from support.command import ampify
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
DATA = {
    "files": 1,
    "tolerance": 1e-2,
    "error": 4e-3,
    "ops": MEASURES,
    "agreement": 0.975,
    "metrics": ["top"],
    "runtime": "OpenVINO",
    "latency": {"original_ms": 8.0, "converted_ms": 5.0},
}
# The op types that the browser draws on more than one line.
BROKEN_WORDS = """() => {
  const places = "#kept small, #ops td:nth-child(2), #casts a, #selection .box, .option code span";
  const broken = [];
  for (const place of document.querySelectorAll(places)) {
    const texts = document.createTreeWalker(place, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      for (const word of texts.currentNode.data.matchAll(/\\w+/g)) {
        const range = new Range();
        range.setStart(texts.currentNode, word.index);
        range.setEnd(texts.currentNode, word.index + word[0].length);
        if (range.getClientRects().length > 1) broken.push(word[0]);
      }
    }
  }
  return broken;
}"""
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
    diff = (result.output / "report.diff").read_text("utf-8")
    html = render_page(result.report | {"data": DATA, "fusions": FUSIONS}, diff)
    (result.output / "report.html").write_text(html, "utf-8")
    return result.output


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    return convert(SAMPLES / "loop" / "pir", tmp_path_factory.mktemp("loop") / "out")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    main, startup = training_programs("encoder", "desc")
    return convert(main, tmp_path_factory.mktemp("training") / "out", startup=startup)


@pytest.fixture(scope="module", params=["fusions", "latency", "training", "stages", "parties"])
def each_kind(request, tmp_path_factory):
    """The folder of a conversion whose page has that."""
    folder = tmp_path_factory.mktemp(request.param) / "out"
    if request.param == "training":
        return request.getfixturevalue("training").output
    if request.param in ("stages", "parties"):
        main, startup = training_programs("ads", "desc")
        stages = {"servers": 2, "heter": True}
        parties = {"party": ["shop=user,ad", "publisher=site,dense,click"]}
        split = stages if request.param == "stages" else parties
        return convert(main, folder, startup=startup, **split).output
    report = convert(SAMPLES / "transformer" / "desc", folder).report
    assert report["fusions"]
    if request.param == "latency":
        html = render_page(report | {"data": DATA}, (folder / "report.diff").read_text("utf-8"))
        (folder / "report.html").write_text(html, "utf-8")
    return folder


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
    expect(page.locator("dd").nth(0)).to_have_text("op 2 exp, at 7.0e+4")
    expect(page.locator("dd").nth(1)).to_contain_text("op 1 matmul_v2, at 2.5e-1An estimate from")
    expect(page.locator(".figures")).to_contain_text("Output error4.0e-3")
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


def numbers(page, selector):
    return [int(text.replace(",", "")) for text in page.locator(selector).all_inner_texts()]


def card(page, label):
    return page.locator(".figures > div", has=page.locator(".label", has_text=label))


def test_the_cards_the_reasons_and_the_lists_count_alike(visit, each_kind):
    page = visit(each_kind)
    ops, casts = (numbers(page, f"#kept tbody td:nth-child({n})") for n in (1, 3))
    assert numbers(page, "#kept tfoot .number") == [sum(ops), sum(casts)]
    low = int(card(page, "Ops in").locator("strong").inner_text())
    expect(card(page, "Ops in")).to_contain_text(
        f"of {low + sum(ops)} that handle floats; {sum(ops)} are float32"
    )
    expect(page.locator("#precision")).to_contain_text(f"float32 ({sum(ops)})")
    expect(page.locator("#precision")).to_contain_text(f"float16 ({low})")
    expect(card(page, "Casts").locator("strong")).to_have_text(str(sum(casts)))
    assert found(page, "casts") == sum(casts)
    for row, *counts in zip(page.locator("#kept tbody tr").all(), ops, casts, strict=True):
        links = [row.locator("a").first, row.locator("a").last]
        for section, count, link in zip(("ops", "casts"), counts, links, strict=True):
            if count:
                link.dispatch_event("click")
                assert found(page, section) == count
        expect(row.locator(".remedy").first).to_contain_text(re.compile("--|No option"))


def test_a_narrowed_page_fits_its_window_and_breaks_no_op_type(visit, each_kind):
    page = visit(each_kind)
    page.locator("#picture").press("End")
    page.locator("#picture").press("ArrowUp")
    for width in (1200, 380):
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_function("document.documentElement.scrollWidth <= innerWidth", timeout=5000)
        assert page.evaluate(BROKEN_WORDS) == []
        assert page.locator("#kept .scroll").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_the_reason_menus_speak_in_words(visit, each_kind):
    page = visit(each_kind)
    for menu in ("#reason", "#castReason"):
        codes = page.locator(f"{menu} option").evaluate_all("all => all.map((o) => o.value)")
        assert len(codes) > 1 and set(codes[1:]) <= reason_titles().keys()
    expect(page.locator("#reason")).to_contain_text("float16: on the white list")


def test_the_copied_option_lowers_the_op(visit, small, tmp_path):
    page = visit(small, "#op=2")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#selection").get_by_role("button", name="Copy").click()
    expect(page.locator("#selection .option button")).to_have_text("Copied")
    flags = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    model = small.parent / "model.pdmodel"
    report = ampify("convert", model, "--no-params", "-o", tmp_path, "--json", *flags).json
    assert (report["ops"][2]["type"], report["ops"][2]["precision"]) == ("exp", "float16")


def filtered(page, section, text):
    page.locator(f"#{section} input").fill(text)
    is_empty = page.locator(f"#{section} output").inner_text() == "Nothing matches"
    return 0 if is_empty else found(page, section)


def test_a_filter_finds_what_its_words_mean(visit, training):
    page, report = visit(training.output), training.report
    ops, casts = report["ops"] + report["added_ops"], report["casts"]
    high = sum(op["precision"] == "float32" for op in ops)
    for text in ("fp32", "FP32", "f32", " float32 "):
        assert filtered(page, "ops", text) == high
    for text in ("op 12", "op12", "#12", "12", f"12 {ops[12]['type']}"):
        assert (filtered(page, "ops", text), column(page, 1)) == (1, ["12"])
    assert filtered(page, "ops", "ops 10-14") == 5
    # The type is also in its gradient's type, and in its results' names.
    assert filtered(page, "ops", "softmax") == sum(op["type"] == "softmax" for op in ops) > 0
    expect(page.locator("#ops .reading")).to_have_text("Ops of type softmax.")
    phrase = "it reads a float16 tensor"
    expected = sum(op["reason"]["text"] == phrase for op in report["ops"] if op["reason"])
    assert filtered(page, "ops", phrase) == expected > 0

    up = [cast for cast in casts if (cast["from"], cast["to"]) == ("float16", "float32")]
    assert 0 < len(up) < len(casts)
    for text in ("float16 to float32", "fp16->fp32", "from half to f32", "from fp16"):
        assert filtered(page, "casts", text) == len(up)
    number = next(cast["producer"]["number"] for cast in up if cast["producer"]["number"])
    ends = ([cast["producer"], *cast["readers"]] for cast in casts)
    beside = sum(any(op and op["number"] == number for op in both) for both in ends)
    assert filtered(page, "casts", f"op {number}") == beside > 0
    filtered(page, "diff", f"op {number}")
    expect(page.locator("#diff tbody tr:not(.context) a")).to_have_text([str(number)])


def test_an_op_that_the_diff_leaves_out_is_said_to_be_so(visit, small):
    page = visit(small)
    assert filtered(page, "diff", "op 349") == 0
    expect(page.locator("#diff .reading")).to_contain_text("The diff has only what changed")


def test_the_focus_follows_a_section_link_and_a_selection(visit, training):
    page = visit(training.output)
    page.locator("nav").get_by_text("Casts").press("Enter")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Filter casts")).to_be_focused()
    link = page.locator("#ops tbody a").nth(3)
    link.press("Enter")
    expect(page.locator("#selection")).to_be_focused()
    page.keyboard.press("Escape")
    expect(link).to_be_focused()
    page.locator("#picture").press("Home")
    page.keyboard.press("Tab")
    expect(page.locator("#selection button").first).to_be_focused()


def test_enter_on_a_button_is_the_buttons_wherever_the_pointer_is(visit, small):
    page = visit(small, "#op=5")
    box = picture(page)
    page.get_by_text("Show in the diff").focus()
    page.mouse.move(box["x"] + 12, box["y"] + 12)
    expect(page.locator("#tip")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator("#diff tr.chosen")).to_be_focused()
    expect(title(page)).to_have_text("5 matmul_v2")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_selected_line_of_the_diff_keeps_its_colour(scheme, visit, small):
    page = visit(small, "#op=5")
    page.emulate_media(color_scheme=scheme)
    chosen, added, removed = (
        page.locator(f"#diff {line}").first.evaluate("e => getComputedStyle(e).backgroundColor")
        for line in ("tr.chosen .added", "tr:not(.chosen) .added", ".removed")
    )
    assert chosen == added != removed
    expect(page.locator("#diff tr.chosen .added")).to_have_css("font-weight", "700")


def test_a_channels_label_names_its_ends_and_is_under_no_other_role(visit, tmp_path):
    main, startup = training_programs("ctr", "desc")
    result = convert(main, tmp_path / "out", startup=startup, servers=3, min_block_size=64)
    page = visit(result.output)
    boxes = {box.inner_text(): box.bounding_box() for box in page.locator("#roles .box").all()}
    middles = {name: box["x"] + box["width"] / 2 for name, box in boxes.items()}
    labels = page.locator("#roles summary").all()
    assert len(labels) == 6
    for label in labels:
        box, ends = label.bounding_box(), label.locator("b").inner_text().split(" to ")
        assert min(middles, key=lambda name: abs(middles[name] - box["x"])) in ends
        assert not any(box["x"] < middle < box["x"] + box["width"] for middle in middles.values())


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
    arrow = page.locator("#roles details", has_text="stage-1 to stage-0")
    middles = [box["x"] + box["width"] / 2 for box in (r.bounding_box() for r in roles.all())]
    drawn = arrow.bounding_box()
    assert [drawn["x"], drawn["x"] + drawn["width"]] == pytest.approx(middles[1:], abs=2)
    expect(arrow).to_have_class(re.compile("leftward"))
    arrow.locator("summary").click()
    expect(arrow.get_by_text("a gradient").first).to_be_visible()
