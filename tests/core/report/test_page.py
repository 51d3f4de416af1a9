import json
import os
import re
from html.parser import HTMLParser

import pytest

from ampify.core import convert
from ampify.core.formats.programs import serialise_program
from ampify.core.ir.listing import printable
from ampify.core.report.page import render_page
from ampify.core.report.units import size

from support.command import installed_ampify
from support.paths import SAMPLES, training_programs
from support.text_programs import program_of

ODD_NAMES = [
    "<blink>x</blink>",
    "</script><blink>",
    "<!--<script>",
    "\"'&amp; $style",
    "line\u2028break",
    "\x1b[31mred\x00",
    "卷积层",
]


class Page(HTMLParser):
    """A page as a browser without scripts sees it."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.scripts = [], "", {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts[self.tags[-1][1].get("id")] = data
        elif self.cdata_elem != "style":
            self.text += f"{data} "


def page_of(result):
    return (result.output / "report.html").read_text(encoding="utf-8")


def converted_with_name(name, folder):
    """A conversion in which a feed and an unknown op bear `name`."""
    program = program_of("""
        x = feed([-1, 4])
        go = feed([1], "bool")
        w = weight([4, 4])
        h = matmul(x, w)
        if go:
            h = matmul(h, w)
        p = softmax(h)
        q = ODD(p)
        fetch(q)
    """)
    for op in program.walk():
        op.type = op.type.replace("ODD", name)
    program.feeds()[0].cell.name = name
    folder.mkdir()
    (folder / "model.pdmodel").write_bytes(serialise_program(program))
    return convert(folder / "model.pdmodel", folder / "out", no_params=True)


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    return convert(SAMPLES / "transformer" / "desc", tmp_path_factory.mktemp("page") / "out")


def test_the_page_is_among_the_written_files(transformer):
    assert "report.html" in transformer.report["files"]
    scripts = Page(page_of(transformer)).scripts
    assert json.loads(scripts["report"]) == json.loads(
        (transformer.output / "report.json").read_text()
    )
    assert json.loads(scripts["extras"])["diff"] == (transformer.output / "report.diff").read_text()


def test_the_summary_reads_without_scripts(transformer):
    report = transformer.report | {"notes": ["mind this"], "warnings": ["and that"]}
    text = Page(render_page(report, "")).text
    assert "--dtype float16 --level O1" in text
    assert "Coverage 100.0%" in text
    assert f"Casts {len(report['casts'])} " in text
    assert re.search(r"on the black list at O1 .*softmax", text)
    assert re.search(r"Warning +and that Note +mind this", text)


def opening_of(report):
    html = render_page(report, "")
    return " ".join(Page(re.search('<p id="opening">.*?</p>', html)[0]).text.split())


def cards_of(report):
    return re.findall('class="label">(.*?)<', render_page(report, ""))


def test_a_cpu_page_leads_with_its_size_and_has_no_coverage(tmp_path):
    report = convert(SAMPLES / "cnn" / "desc", tmp_path, target="cpu", dry_run=True).report
    before, after = (report["totals"][f"weight_bytes_{when}"] for when in ("before", "after"))
    text = opening_of(report)
    assert text.startswith("This model's weights are now stored in float16")
    assert f"{1 - after / before:.0%} smaller: {size(after)}, down from {size(before)}" in text
    assert "will be no faster" in text and "not checked on data" in text
    assert cards_of(report) == ["Weights"]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "Its speed on a GPU was not measured."),
        ({"level": "O0"}, "left as it was, as --level O0 asks. It is no smaller"),
        ({"no_params": True}, "No weights were written"),
        ({"target": "onnx"}, "on a CPU will be no faster"),
        ({"target": "openvino"}, "no faster on x86"),
        ({"target": "openvino", "dtype": "bfloat16"}, "only on a CPU with AVX-512 BF16 or AMX"),
    ],
)
def test_the_opening_promises_no_speed_that_was_not_measured(options, said, tmp_path):
    text = opening_of(convert(SAMPLES / "cnn" / "desc", tmp_path, dry_run=True, **options).report)
    assert said in text and "as fast" not in text


@pytest.mark.parametrize(
    ("converted_ms", "said"),
    [(5, "ran 1.60 times as fast."), (7.8, "ran no faster."), (16, "ran slower, at 0.50")],
)
def test_the_opening_tells_what_was_measured(converted_ms, said, transformer):
    data = {"files": 3, "tolerance": 1e-2, "error": 4e-3, "ops": [], "agreement": 0.975}
    data |= {"metrics": ["top"], "runtime": "OpenVINO"}
    data |= {"latency": {"original_ms": 8.0, "converted_ms": converted_ms}}
    text = opening_of(transformer.report | {"data": data})
    assert said in text and "checked on 3 input files: 97.5% of the answers" in text


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"level": "O0"}, "1 trainer and 2 servers, and computes in float32."),
        ({"runtime": "fleet"}, "1 trainer and 2 servers, and computes in float32."),
        ({"target": "cpu"}, "its parameters travel in float16"),
    ],
)
def test_a_split_in_float32_shows_no_cards_on_precision(options, said, tmp_path):
    main, startup = training_programs("ctr", "desc")
    report = convert(main, tmp_path, startup=startup, servers=2, dry_run=True, **options).report
    assert said in opening_of(report)
    assert cards_of(report) == ["Traffic", "On the servers"]


@pytest.mark.parametrize("split", [{"servers": 2}, {"servers": 1, "heter": True}])
def test_a_split_page_has_the_loss_and_optimizer_of_the_whole(split, format, tmp_path):
    main, startup = training_programs("ads", format)
    whole = convert(main, tmp_path, startup=startup, dry_run=True).report["training"]
    report = convert(main, tmp_path, startup=startup, dry_run=True, **split).report
    ((optimizer, count),) = whole["optimizers"].items()
    text = Page(render_page(report, "")).text
    assert f"Loss {whole['loss']} Optimizers {optimizer} ({count})" in text


def test_a_training_page_names_the_scaling_state(tmp_path):
    main, startup = training_programs("ctr", "pir")
    result = convert(main, tmp_path / "out", startup=startup, level="O2")
    text, training = Page(page_of(result)).text, result.report["training"]
    assert f"Freezes the scale {training['loss_scaling']['stop_update']}" in text
    assert all(master in text for master in training["master_weights"].values())


@pytest.mark.parametrize(("runtime", "unit"), [("ray", "rows"), ("fleet", "elements")])
def test_a_split_page_shows_placement_and_traffic(runtime, unit, tmp_path):
    main, startup = training_programs("ctr", "desc")
    options = {"servers": 2, "runtime": runtime}
    if runtime == "ray":
        options["min_block_size"] = 256
    result = convert(main, tmp_path / "out", startup=startup, **options)
    text, split = Page(page_of(result)).text, result.report["split"]
    assert f"1 trainer and 2 servers, on {runtime}" in text
    assert "rows 1, 3, … on server 1" in text
    assert f"fc1.weight [56, 32] {unit} 0 to " in text
    assert f"pushes {size(split['traffic']['push_bytes'])} every step" in text
    assert all(size(server["bytes"]) in text for server in split["servers"])


@pytest.mark.parametrize("mode", ["sync", "auto"])
def test_only_the_mode_that_was_chosen_is_explained(mode, tmp_path):
    main, startup = training_programs("ctr", "desc")
    result = convert(main, tmp_path / "out", startup=startup, servers=10, mode=mode)
    text = Page(page_of(result)).text
    assert ("auto mode is" in text) == (mode == "auto")
    assert "and 2 more" in text and "on server 9" in text


def test_the_page_refers_to_nothing_outside_itself(transformer):
    html = page_of(transformer)
    attributes = [attributes for _, attributes in Page(html).tags]
    (policy,) = (a["content"] for a in attributes if "http-equiv" in a)
    assert policy.startswith("default-src 'none';")
    assert all(a.get("href", "#").startswith("#") and "src" not in a for a in attributes)
    assert not re.search(r"https?:|url\(|@import", html)


def test_another_process_writes_the_same_bytes(transformer, tmp_path):
    model, environment = SAMPLES / "transformer" / "desc", os.environ | {"PYTHONHASHSEED": "7"}
    installed_ampify("convert", model, "-o", tmp_path / "again", env=environment)
    assert (tmp_path / "again" / "report.html").read_text("utf-8") == page_of(transformer)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_names_from_a_model_stay_text(name, tmp_path):
    def rendered(name, folder):
        report = converted_with_name(name, folder).report
        report |= {"model": name, "program": name, "warnings": [name]}
        return render_page(report, f"+{name}\n")

    html = rendered(name, tmp_path / "odd")
    page, plain = Page(html), Page(rendered("plain", tmp_path / "plain"))
    assert page.tags == plain.tags
    assert page.text.count(printable(name)) == plain.text.count("plain") > 4
    assert json.loads(page.scripts["report"])["feeds"][0]["name"] == name
    assert "<!--" not in html
    assert html.replace("\n", "").isprintable()


def test_a_number_that_is_not_finite_is_embedded_as_null(transformer):
    html = render_page(transformer.report | {"coverage": float("nan")}, "")
    assert json.loads(Page(html).scripts["report"])["coverage"] is None
