import pytest

from support.command import ampify
from support.converting import convert_text
from support.snapshots import snapshot
from support.text_programs import save_model

MODEL = """
    x = feed([-1, 4])
    w = weight([4, 4])
    a = matmul(x, w)
    y = softmax(a)
    fetch(y)
"""


@pytest.fixture
def folder(format, tmp_path):
    return convert_text(MODEL, format, tmp_path).path.parent


def test_each_cast_is_listed_with_its_neighbours_and_reason(folder):
    before = snapshot(folder)
    report = ampify("inspect", folder, "--json").json
    down, up = report["casts"]
    assert (down["tensor"], down["to"], down["reason"]["code"]) == ("x", "float16", "interface")
    assert up["producer"]["type"].startswith("matmul") and up["readers"][0]["type"] == "softmax"
    assert "softmax is on the black list" in up["reason"]["text"]
    assert report["coverage"] == 1
    assert snapshot(folder) == before


def test_casts_are_listed_without_a_report_too(folder):
    (folder / "report.json").write_text("not JSON")
    assert [cast["reason"] for cast in ampify("inspect", folder, "--json").json["casts"]] == [
        None
    ] * 2


def test_another_programs_report_is_not_believed(folder, format, tmp_path):
    other = convert_text(MODEL, format, tmp_path / "other", white_list=["softmax"]).path
    (folder / other.name).write_bytes(other.read_bytes())
    done = ampify("inspect", folder, "--ops")
    assert "about another program" in done.err and "black list" not in done.out


def test_ops_are_listed_on_request(folder):
    assert "white list" not in ampify("inspect", folder).out
    assert "is on the white list" in ampify("inspect", folder, "--ops").out


def test_markdown_says_whether_the_gates_held(folder):
    done = ampify("inspect", folder, "--format", "markdown", "--max-casts", 1)
    assert done.code == 1
    assert done.out.splitlines()[0].endswith(": failed")
    assert "| casts | 2 |" in done.out


def test_an_ill_typed_program_is_exit_1(format, tmp_path):
    text = 'h = feed([4, 4], "float16")\nx = feed([4, 4])\ny = add(h, x)\nfetch(y)'
    done = ampify("inspect", save_model(text, format, tmp_path), "--json")
    assert done.code == 1
    assert "mixes h (float16) and x (float32)" in done.json["type_faults"][0]
