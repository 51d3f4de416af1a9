import subprocess
import sys

import pytest

from ampify import core

from support.command import ampify, installed_ampify
from support.paths import SAMPLES
from support.text_programs import save_model

# ampify has no translation of this op, and paddle2onnx has one.
THEIRS = "x = feed([-1, 4])\ny = thresholded_relu(x, threshold=0.5, value=0.0)\nfetch(y)"
# Notes each attempt to reach the network or to run pip, in any Python that is started.
WATCHER = """
import sys

def watch(event, details):
    if event in ("socket.connect", "socket.getaddrinfo") or (
        event in ("subprocess.Popen", "os.system") and "'install'" in repr(details)
    ):
        with open({log!r}, "a") as log:
            print(event, details, file=log)
        raise OSError("forbidden")

sys.addaudithook(watch)
"""


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """A folder for packages, in an environment where nothing may call home or install any."""
    site, log = tmp_path / "site", tmp_path / "attempts"
    site.mkdir()

    def watch():
        (site / "sitecustomize.py").write_text(WATCHER.format(log=str(log)))
        monkeypatch.setenv("PYTHONPATH", str(site))
        monkeypatch.delenv("CI", raising=False)  # OpenVINO keeps quiet where this is set

    yield site, watch
    assert not log.exists(), log.read_text()


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="paddle2onnx has no wheel")
@pytest.mark.parametrize("saved_as", ["desc", "pir"])
def test_paddle2onnx_exports_what_ampify_cannot_and_installs_nothing(saved_as, watched, tmp_path):
    site, watch = watched
    if saved_as == "pir":
        install = ["install", "--no-deps", "--target", site, "paddle2onnx==2.1.0"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    watch()
    model = save_model(THEIRS, saved_as, tmp_path / "model")
    assert installed_ampify("convert", model, "--target", "onnx", "-o", tmp_path / "out").code == 0
    assert core.verify(model, tmp_path / "out" / "model.onnx").passed


@pytest.mark.slow
def test_no_runtime_calls_home(watched, tmp_path):
    watched[1]()
    flags = ["--target", "auto", "--inputs", SAMPLES / "cnn" / "inputs.npz", "--json"]
    done = installed_ampify("convert", SAMPLES / "cnn" / "pir", *flags, "-o", tmp_path / "out")
    timed = {entry["runtime"] for entry in done.json["candidates"] if entry["latency_ms"]}
    assert timed == {"paddle", "onnxruntime", "openvino"}


def test_an_op_that_nothing_exports_is_refused_before_anything_is_written(tmp_path):
    model = save_model(THEIRS, "pir", tmp_path / "model")
    outcome = ampify("convert", model, "--target", "onnx", "-o", tmp_path / "out")
    assert outcome.code == 2 and "the op thresholded_relu" in outcome.err
    assert "paddle2onnx>=2.1" in outcome.err and not (tmp_path / "out").exists()


def test_without_the_onnx_package_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    outcome = ampify("convert", SAMPLES / "cnn" / "desc", "--target", "onnx", "--dry-run")
    assert outcome.code == 3 and "`onnx` extra" in outcome.err
