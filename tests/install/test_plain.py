"""Without extras."""

import sys

import pytest

from support.environments import succeed
from support.paths import ROOT, SAMPLES, training_programs


@pytest.fixture
def ampify(environment):
    environment.hold()
    return environment.ampify


@pytest.mark.parametrize("format", ["desc", "pir"])
def test_it_converts_and_inspects(ampify, format, tmp_path):
    assert ampify("convert", SAMPLES / "loop" / format, "-o", tmp_path).code == 0
    assert ampify("inspect", tmp_path, "--json").json["coverage"] == 1
    assert "<script" in (tmp_path / "report.html").read_text()


def test_the_other_commands_say_what_to_install(ampify, tmp_path):
    cnn, (main, startup) = SAMPLES / "cnn", training_programs("ctr", "desc")
    one, split, data = tmp_path / "one", tmp_path / "split", SAMPLES / "ctr" / "data.npz"
    assert ampify("convert", main, "--startup", startup, "-o", one).code == 0
    assert ampify("convert", main, "--startup", startup, "-o", split, "--servers", "2").code == 0
    for command in (
        ("verify", cnn / "desc", cnn / "desc"),
        ("convert", cnn / "desc", "--inputs", cnn / "inputs.npz", "--dry-run"),
        ("train", one, "--data", data),
        ("train", split, "--data", data),
    ):
        done = ampify(*command)
        assert done.code == 3
        assert "pip install" in done.err and "Traceback" not in done.err


def test_pip_installs_it_from_git(tmp_path):
    succeed(sys.executable, "-m", "venv", "environment")
    succeed("environment/bin/pip", "install", "--no-compile", f"git+file://localhost{ROOT}")
    succeed("environment/bin/ampify", "convert", SAMPLES / "loop" / "pir", "-o", "out")
    assert "<script" in (tmp_path / "out" / "report.html").read_text()


def test_it_adds_no_global_names(ampify, environment):
    assert {"cli", "core", "tests"}.isdisjoint(path.name for path in environment.packages.iterdir())
