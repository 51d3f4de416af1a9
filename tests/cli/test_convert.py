import json
import shlex
import shutil
import subprocess
import sys

import pytest

from ampify.core.formats.programs import read_program, serialise_program
from ampify.core.ir.listing import listing

from support.command import INSTALLED, ampify, installed_ampify
from support.paths import ROOT, SAMPLES, SUFFIX
from support.snapshots import snapshot
from support.text_programs import save_model

CNN = SAMPLES / "cnn" / "desc"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(CNN, tmp_path / "cnn")


def test_the_output_is_a_drop_in_folder_named_after_the_model(model, tmp_path):
    (model / "inference.yml").write_text("mode: paddle")
    (model / "photo.jpg").write_text("no loader needs it")
    done = installed_ampify("convert", "cnn/inference.pdmodel")
    assert (done.code, done.err) == (0, "")
    assert all(word in done.out for word in ("weights", "0 -> 2", "100.0%", "softmax", "cnn_amp"))
    assert "\x1b" not in done.out
    names = {"inference.pdmodel", "inference.pdiparams", "inference.yml", "ampify.toml"}
    assert snapshot(tmp_path / "cnn_amp").keys() == names | {
        "report.json",
        "report.diff",
        "report.html",
    }


def test_without_data_the_summary_gives_the_command_that_checks_it(model):
    line = ampify("convert", model, "-o", "my output").out.splitlines()[-1]
    command = shlex.split(line.partition("To check: ")[2])
    assert command == ["ampify", "verify", str(model), "my output", "--inputs", "DATA"]
    assert "To check" not in ampify("convert", model, "--level", "O0").out


def test_convert_and_inspect_do_not_import_paddle():
    script = (
        "import sys; from ampify.cli.main import run;"
        "assert run(['convert', sys.argv[1], '-o', 'out']) == run(['inspect', 'out']) == 0;"
        "assert not {'paddle', 'ray', 'rich'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", script, CNN], capture_output=True).returncode == 0


@pytest.mark.parametrize("sample", ["transformer", "loop"])
def test_the_written_config_repeats_the_conversion_byte_for_byte(sample, format, tmp_path):
    path = SAMPLES / sample / format
    flags = ["--level", "o2", "--dtype", "bf16", "--black-list", "tanh,softmax", "--promote"]
    assert installed_ampify("convert", path, "-o", "first", *flags).code == 0
    assert (
        installed_ampify("convert", path, "-o", "second", "--config", "first/ampify.toml").code == 0
    )
    assert snapshot(tmp_path / "first") == snapshot(tmp_path / "second")
    assert not [name for name, data in snapshot(tmp_path / "first").items() if bytes(path) in data]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_a_config_however_it_was_saved(encoding, tmp_path):
    text = 'level = "o2"\r\ndtype = "bf16"\r\nblack-list = "relu"\r\noutput = "elsewhere"\r\n'
    (tmp_path / "c.toml").write_bytes(text.encode(encoding))
    report = ampify("convert", CNN, "--config", "c.toml", "--dtype", "fp16", "--json").json
    assert [report["options"][key] for key in ("level", "dtype", "black_list")] == [
        "O2",
        "float16",
        ["relu"],
    ]
    assert report["output"] == "elsewhere"


def test_the_diff_turns_one_listing_into_the_other(format, tmp_path):
    path = SAMPLES / "loop" / format / f"inference{SUFFIX[format]}"
    ampify("convert", path, "-o", "out")
    (tmp_path / "listing").write_text(listing(read_program(path)))
    subprocess.run(
        ["patch", "--fuzz=0", "listing", "out/report.diff"], check=True, capture_output=True
    )
    patched = (tmp_path / "listing").read_text()
    assert patched.count(" = cast(") == len(ampify("inspect", "out", "--json").json["casts"])
    if format == "desc":
        assert patched == listing(read_program(tmp_path / "out" / path.name))


def test_a_dry_run_reports_and_writes_nothing(tmp_path):
    done = ampify("convert", CNN, "--dry-run", "--json")
    assert (done.code, done.json["coverage"], done.json["output"]) == (0, 1, None)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "gate", [("--max-casts", 1), ("--min-coverage", 0.9, "--black-list", "conv2d")]
)
def test_a_failed_gate_is_exit_1_and_writes_nothing(gate, tmp_path):
    done = ampify("convert", CNN, *gate, "--json")
    assert (done.code, done.json["passed"]) == (1, False)
    assert gate[0] in done.err
    assert not list(tmp_path.iterdir())


def test_an_ill_typed_result_is_exit_1_and_writes_nothing(tmp_path):
    text = 'h = feed([4, 4], "float16")\nx = feed([4, 4])\ny = matmul(h, x)\nfetch(y)'
    done = ampify("convert", save_model(text, "desc", tmp_path / "bad"), "-o", "out")
    assert done.code == 1
    assert "op 2 (matmul_v2) mixes" in done.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere does not exist"),
        ([ROOT / "docs"], "holds no Paddle program"),
        (["cnn/inference.pdiparams"], "is a weight file"),
        (["cnn", "--level", "O3"], "Use one of O0, OD, O1, O2"),
        (["cnn", "--dtype", "flaot16"], "Did you mean float16"),
        (["cnn", "--levle", "O2"], "--level"),
        (["cnn", "--min-coverage", "90"], "from 0 to 1"),
        (["cnn", "--white-list", "relu", "--black-list", "relu"], "both"),
        (["cnn", "--params", "nowhere"], "nowhere does not exist"),
        (["cnn", "--config", "cnn/inference.pdmodel"], "not UTF-8"),
        (["cnn", "--tolerance", "1e-3"], "needs --inputs"),
        (["cnn", "--trainers", "2"], "needs --servers"),
        (["cnn", "--servers", "2"], "no gradient or optimizer ops"),
        (["cnn", "-o", "cnn", "--force"], "would overwrite the input"),
        (["cnn", "-o", "cnn/inference.pdiparams"], "is a file"),
        (["cnn", "-o", "."], "--force"),
    ],
)
def test_bad_usage_is_exit_2_with_a_remedy(arguments, message, model, tmp_path):
    before = snapshot(tmp_path)
    done = ampify("convert", *arguments, "--json")
    assert done.code == done.json["exit_code"] == 2
    assert message in done.err
    assert len(done.err.splitlines()) >= 2
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('levle = "O2"', "Did you mean level"),
        ("", "is empty"),
        ("level = O2", "not valid TOML"),
        ('promote = "no"', "true or false"),
        ("schema_version = 2", "Upgrade ampify"),
        ('[[region]]\nlevel = "O0"', "selects no ops"),
        ('[[region]]\nops = "9-3"', "op numbers"),
    ],
)
def test_a_bad_config_is_exit_2(text, message, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    done = ampify("convert", CNN, "--config", "c.toml")
    assert done.code == 2
    assert "c.toml" in done.err and message in done.err


def test_missing_weights_point_to_no_params(model):
    (model / "inference.pdiparams").unlink()
    assert "--no-params" in ampify("convert", model).err
    done = ampify("convert", model, "--no-params")
    assert done.code == 0 and "no weights were read" in done.err


def test_a_link_to_the_input_folder_is_not_an_output(model, tmp_path):
    (tmp_path / "link").symlink_to(model)
    assert "would overwrite" in ampify("convert", model, "-o", "link", "--force").err


def test_paths_as_people_have_them(tmp_path):
    folder = tmp_path / "我的 模型"
    folder.mkdir()
    for file in CNN.iterdir():
        (folder / file.name).symlink_to(file)
    folder.chmod(0o555)
    assert installed_ampify("convert", folder, "--quiet").out == ""
    written = tmp_path / "我的 模型_amp" / "inference.pdiparams"
    assert written.is_file() and not written.is_symlink()


def test_names_from_a_model_stay_text(tmp_path):
    path = save_model("x = feed([4, 4])\ny = matmul(x, x)\nfetch(y)", "desc", tmp_path / "m")
    program = read_program(path)
    program.feeds()[0].cell.name = name = "\x1b]0;pwned\x07[red]<b>|@all\n"
    path.write_bytes(serialise_program(program))
    outputs = [
        ampify("convert", path, "-o", "out").out,
        (tmp_path / "out" / "report.diff").read_text(),
    ]
    outputs += [ampify("inspect", "out", "--ops").out]
    markdown = ampify("inspect", "out", "--format", "markdown").out
    assert not [text for text in (*outputs, markdown) if "\x1b" in text or "\x07" in text]
    assert "[red]<b>" in outputs[-1]
    assert "<b>" not in markdown and "@all" not in markdown
    assert json.loads((tmp_path / "out" / "report.json").read_text())["feeds"][0]["name"] == name


def test_a_closed_pipe_is_no_error():
    command = [INSTALLED, "inspect", CNN, "--ops", "--max-casts", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0
