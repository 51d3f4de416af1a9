"""The last commit, installed without extras as a user would, and run outside the checkout."""

import os
import subprocess
import sys

import pytest

from support.command import Outcome
from support.paths import ROOT, SAMPLES, training_programs


def succeed(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    succeed("git", "clone", "--quiet", ROOT, folder / "clone")
    succeed(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, folder / "clone")
    return next(folder.glob("ampify-*.whl"))


@pytest.fixture(scope="module", params=os.environ.get("PYTHONS", sys.executable).split())
def environment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    succeed(request.param, "-m", "venv", folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def ampify(request, environment, wheel):
    source = wheel if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    succeed(environment / "bin" / "pip", "uninstall", "--yes", "ampify")
    succeed(environment / "bin" / "pip", "install", source)

    def run(*arguments):
        command = [environment / "bin" / "ampify", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=environment)
        return Outcome(done.returncode, done.stdout, done.stderr)

    return run


@pytest.mark.parametrize("format", ["desc", "pir"])
def test_it_converts_and_inspects(ampify, format, tmp_path):
    assert ampify("convert", SAMPLES / "loop" / format, "-o", tmp_path, "--dtype", "bf16").code == 0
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


def test_it_adds_no_global_names(ampify, environment):
    (packages,) = environment.glob("lib/python*/site-packages")
    assert {"cli", "core", "tests"}.isdisjoint(path.name for path in packages.iterdir())
