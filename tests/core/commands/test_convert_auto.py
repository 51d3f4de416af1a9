import runpy
import shutil
import sys

import numpy as np
import pytest

from ampify import core
from ampify.core.commands.convert import auto
from ampify.core.execution.deployed import OpenVinoCpu
from ampify.core.execution.deployed.openvino_cpu import load_openvino
from ampify.core.execution.failures import CrashError
from ampify.core.verification.inference import choosing
from ampify.core.verification.inference.latency import Timing

from support.command import ampify
from support.in_process import called_here, in_process  # noqa: F401
from support.paths import SAMPLES
from support.runtimes import outputs_in
from support.text_programs import save_model

CNN, INPUTS = SAMPLES / "cnn" / "desc", SAMPLES / "cnn" / "inputs.npz"
ALL = ["paddle-float32", "paddle-half", "onnxruntime-half", "openvino-half", "openvino-bfloat16"]


@pytest.fixture
def latencies(monkeypatch):
    """Gives any CPU bfloat16, and the timed candidates the latencies in this list."""
    given = []

    def timings(workloads, *_):
        return [Timing([ms] * 5) for ms in (given + [9] * len(workloads))[: len(workloads)]]

    monkeypatch.setattr(auto, "run_in_child", called_here)
    monkeypatch.setattr(auto.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(OpenVinoCpu, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(choosing, "time_in_turns", timings)
    return given


def by_name(report):
    return {entry["name"]: entry for entry in report["candidates"]}


def run_loader(folder, runtime, image):
    load_openvino()  # with its telemetry off
    model = runpy.run_path(str(folder / "load.py"))["model"]
    if runtime == "onnxruntime":
        return model.run(None, {"image": image})[0]
    if runtime == "openvino":
        return model(image)[0]
    model.get_input_handle("image").copy_from_cpu(image)
    model.run()
    return model.get_output_handle(model.get_output_names()[0]).copy_to_cpu()


@pytest.mark.parametrize(
    ("saved_as", "times", "name", "file"),
    [
        ("desc", [9, 8.9, 8.8, 8.9, 8.8], "paddle-float32", "inference.pdmodel"),
        ("pir", [9, 9, 5, 4.9, 4.9], "onnxruntime-half", "model.onnx"),
        pytest.param("desc", [9, 9, 5, 4, 4], "openvino-half", "model.xml", marks=pytest.mark.slow),
        ("pir", [9, 9, 5, 4, 3], "openvino-bfloat16", "model.xml"),
    ],
)
def test_the_winner_loads_and_its_config_repeats_it(
    saved_as, times, name, file, latencies, tmp_path, monkeypatch
):
    model, first, again = SAMPLES / "cnn" / saved_as, tmp_path / "first", tmp_path / "again"
    latencies += times
    report = ampify("convert", model, "--target", "auto", "--inputs", INPUTS, "-o", first, "--json")
    chosen, runtime = report.json["chosen"], name.partition("-")[0]
    assert (chosen["name"], chosen["runtime"], chosen["file"]) == (name, runtime, file)
    assert list(by_name(report.json)) == ALL
    assert [entry["latency_ms"] for entry in report.json["candidates"]] == times
    page = (first / "report.html").read_text("utf-8").partition("<script")[0]
    assert all(entry["title"] in page for entry in report.json["candidates"])
    assert ("no faster" in page) == (runtime == "paddle") and "\nfolder = Path" in page
    feeds = np.load(INPUTS)
    expected = outputs_in("cpu", model, feeds)[0]
    assert run_loader(first, runtime, feeds["image"]) == pytest.approx(expected, abs=2e-2)
    verdict = core.verify(model, first, inputs=INPUTS).report
    assert verdict["passed"] and verdict.get("file", file).endswith(file)
    assert verdict["error"] == pytest.approx(by_name(report.json)[name]["error"], rel=0.05)

    monkeypatch.setattr(auto, "choose", None)
    assert core.convert(model, again, config=first / "ampify.toml").report["chosen"] == chosen
    for path in first.iterdir():
        # OpenVINO numbers its nodes by a counter that lasts as long as the process.
        if path.stem != "report" and path.suffix != ".xml":
            assert (again / path.name).read_bytes() == path.read_bytes(), path.name


def test_what_misses_the_tolerance_is_dropped_and_float32_stands_in(latencies, tmp_path):
    latencies += [9, 5, 7]
    flags = ["--target", "auto", "--inputs", INPUTS, "--tolerance", "2e-6", "--threads", "2"]
    said = ampify("convert", CNN, *flags, "-o", tmp_path).out
    rows = [
        line for line in said.splitlines() if "half-size weights" in line or "bfloat16 ops" in line
    ]
    assert len(rows) == 4 and all("dropped: " in row and "2e-06" in row for row in rows)
    assert "model.onnx, for ONNX Runtime, float32" in said and "on 2 threads" in said
    assert "intra_op_num_threads = 2" in said and "= 2" in (tmp_path / "load.py").read_text()


def test_a_candidate_that_changes_one_of_few_answers_is_dropped(latencies, tmp_path):
    latencies += [9, 5, 7]
    text = """
        x = feed([-1, 2])
        w = weight([2, 2], [1.0, 1.0003, 0.0, 1.0])
        h = matmul(x, w, transpose_x=False, transpose_y=False)
        y = softmax(h)
        fetch(y)
    """
    model, inputs = save_model(text, "desc", tmp_path / "model"), tmp_path / "x.npz"
    np.savez(inputs, x=np.float32([[9, 0], [1, 1], [1, -1], [2, 1]]))
    report = core.convert(model, tmp_path / "out", target="auto", inputs=inputs).report
    assert "agreement of 75% is below 99%" in by_name(report)["onnxruntime-half"]["dropped"]
    assert report["chosen"]["name"] == "onnxruntime-float32"


def test_what_is_not_installed_is_listed_with_its_extra(latencies, tmp_path, monkeypatch):
    for module in ("onnxruntime", "openvino"):
        monkeypatch.setitem(sys.modules, module, None)
    report = core.convert(CNN, tmp_path, target="auto", inputs=INPUTS).report
    assert report["chosen"]["runtime"] == "paddle" and "is the original" in report["notes"][-1]
    assert "`onnx` extra" in by_name(report)["onnxruntime-half"]["dropped"]
    assert "`openvino` extra" in by_name(report)["openvino-bfloat16"]["dropped"]
    weights = "inference.pdiparams"
    assert (tmp_path / weights).read_bytes() == (CNN / weights).read_bytes()


def test_an_op_that_only_paddle_runs_drops_the_others(latencies, tmp_path, monkeypatch):
    monkeypatch.setattr(OpenVinoCpu, "has_bfloat16", lambda _: False)
    model = save_model("x = feed([-1, 4])\ny = lgamma(x)\nfetch(y)", "pir", tmp_path / "model")
    np.savez(tmp_path / "x.npz", x=np.float32([[1, 2, 3, 4]]))
    report = core.convert(model, tmp_path / "out", target="auto", inputs=tmp_path / "x.npz").report
    others = [entry for entry in report["candidates"] if entry["runtime"] != "paddle"]
    assert others and all("the op lgamma" in entry["dropped"] for entry in others)


def test_a_candidate_that_crashes_is_dropped(latencies, tmp_path, monkeypatch):
    def crashing(call, *args, **kwargs):
        if call is choosing.choose and "onnxruntime-half" not in args[1]:
            raise CrashError("it died.", "", "trying ONNX Runtime, half-size weights")
        return called_here(call, *args, **kwargs)

    monkeypatch.setattr(OpenVinoCpu, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(auto, "run_in_child", crashing)
    found = by_name(core.convert(CNN, tmp_path, target="auto", inputs=INPUTS).report)
    assert found["onnxruntime-half"]["dropped"] == "it died"
    assert found["onnxruntime-float32"]["latency_ms"]


def test_each_model_of_a_folder_has_a_choice_of_its_own(latencies, tmp_path, monkeypatch):
    monkeypatch.setattr(OpenVinoCpu, "has_bfloat16", lambda _: False)
    latencies += [9, 9, 5, 7]
    for name in ("cnn", "loop"):
        shutil.copytree(SAMPLES / name / "pir", tmp_path / "models" / name)
        (tmp_path / "feeds" / name).mkdir(parents=True)
        shutil.copy(SAMPLES / name / "inputs.npz", tmp_path / "feeds" / name)
    flags = ["--target", "auto", "--inputs", tmp_path / "feeds", "-o", tmp_path / "out"]
    said = ampify("convert", tmp_path / "models", *flags).out
    assert said.count("this CPU has no bfloat16") == 2
    assert len(list((tmp_path / "out").glob("*/model.onnx"))) == 2


@pytest.mark.slow
def test_with_real_timings_every_candidate_has_its_figures(tmp_path):
    report = core.convert(CNN, tmp_path, target="auto", inputs=INPUTS).report
    timed = [entry for entry in report["candidates"] if not entry["dropped"]]
    assert [entry["name"] for entry in timed] in (ALL, ALL[:-1])
    assert all(e["latency_ms"] > 0 and e["bytes"] > 0 and e["agreement"] == 1 for e in timed)
    assert core.verify(CNN, tmp_path, inputs=INPUTS).passed


def test_more_threads_than_the_machine_has_are_refused():
    flags = ["--target", "auto", "--inputs", INPUTS, "--threads", "1024", "--dry-run"]
    outcome = ampify("convert", CNN, *flags)
    assert outcome.code == 2 and "cannot be timed on this machine" in outcome.err


def test_int8_says_where_to_go_instead():
    outcome = ampify("convert", CNN, "--dtype", "int8")
    assert outcome.code == 2 and "NNCF" in outcome.err and "verify MODEL FILE" in outcome.err
