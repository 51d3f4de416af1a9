import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ampify.core.formats.arrays import read_arrays

from support.command import INSTALLED, ampify, installed_ampify
from support.text_programs import save_model

MODEL = """
    x = feed([-1, 4])
    file = feed([-1, 4])
    w = weight([4, 4], {fill})
    h = matmul(x, w)
    y = add(h, file)
    fetch(y)
"""
APP = Path(__file__).with_name("recorded_app.py")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """Three models that are all called `det`, two of them with the same program."""
    folder = tmp_path_factory.mktemp("recording")
    for fill, (name, format) in enumerate([("a", "desc"), ("b", "desc"), ("c", "pir")], 1):
        save_model(MODEL.format(fill=fill), format, folder / "models" / name / "det")
    command = ["--max-files", "5", "--json", "--", sys.executable, APP, "--json"]
    return folder, installed_ampify("record", "-o", "feeds", *command, cwd=folder)


def first_numbers(folder):
    return [read_arrays(file)["x"][0, 0] for file in sorted(folder.glob("*.npz"))]


def test_each_way_of_feeding_is_saved_under_its_own_model(recording):
    folder, done = recording
    assert done.code == done.json["exit_code"] == 7
    assert "the application's own output" in done.err
    saved = {path.name: first_numbers(path) for path in (folder / "feeds").iterdir()}
    assert saved == {"det": [1, 2, 3, 4], "b-det": [5] * 5, "c-det": [6, 7, 8], "program": [9]}
    assert done.json["warnings"] == ["b-det: 3 runs past --max-files not saved"]


def test_feeds_are_saved_exactly_with_their_offsets(recording):
    arrays = read_arrays(recording[0] / "feeds" / "det" / "000000.npz")
    expected = np.arange(1, 13, dtype="float32").reshape(3, 4)
    assert {name: array.dtype for name, array in arrays.items()} == {
        "x": "float32",
        "x.lod": "int64",
        "file": "float32",
    }
    assert np.array_equal(arrays["x"], expected)
    assert np.array_equal(arrays["file"], -expected)
    assert arrays["x.lod"].tolist() == [0, 1, 3]
    executed = read_arrays(recording[0] / "feeds" / "c-det" / "000000.npz")
    assert (sorted(executed), executed["x.lod"].tolist()) == (sorted(arrays), [0, 2, 3])


def test_a_moved_model_finds_its_own_feeds_and_no_other_models(recording, tmp_path):
    folder = recording[0]
    moved = shutil.copytree(folder / "models" / "b" / "det", tmp_path / "renamed")
    done = ampify("convert", moved, "--dry-run", "--inputs", folder / "feeds", "--json")
    assert (done.code, done.json["data"]["files"]) == (0, 5)
    other = save_model(MODEL.format(fill=9), "desc", tmp_path / "det")
    done = ampify("convert", other, "--dry-run", "--inputs", folder / "feeds")
    assert done.code == 2
    assert "only those of b-det, c-det, det, program" in done.err


def test_a_command_that_runs_no_model_is_left_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import sitecustomize, sys; print(sitecustomize.MINE, input(), 'numpy' in sys.modules)"
    command = ["record", "-o", tmp_path / "feeds", "--", sys.executable, "-c", code]
    done = installed_ampify(*command, input="typed\n")
    assert (done.code, done.out) == (0, "mine typed False\n")
    assert "no model was seen" in done.err
    assert not (tmp_path / "feeds").exists()


def test_a_signal_reaches_the_command(tmp_path):
    code = "import sys, time; print(file=sys.stderr, flush=True); time.sleep(60)"
    command = [INSTALLED, "record", "-o", tmp_path, "--json", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as recorder:
        recorder.stderr.readline()
        recorder.terminate()
        assert json.load(recorder.stdout)["exit_code"] == recorder.wait() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "new", "--", "python app.py"], "cannot be run"),
        (["-o", "new", "--max-bytes", "lots", "--", "true"], "not a valid max-bytes"),
        (["-o", ".", "--", "true"], "holds no recording"),
        (["-o", "photo.jpg/feeds", "--", "true"], "is a file"),
        (["--", "true"], "Missing option"),
    ],
)
def test_bad_usage_is_exit_2(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photo.jpg").touch()
    done = ampify("record", *arguments)
    assert (done.code, message in done.err) == (2, True), done.err
