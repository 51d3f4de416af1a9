import os
import subprocess
import sys

import numpy as np
import pytest

from ampify import core
from ampify.core.formats.folders import load_program
from ampify.core.ir.ports import has_trait, precision
from ampify.core.targets import target_named

from support.command import ampify, installed_ampify
from support.converting import convert_text
from support.in_process import in_process  # noqa: F401
from support.paths import ROOT, SAMPLES, corpus_program

CNN, CNN_INPUTS = SAMPLES / "cnn" / "desc", SAMPLES / "cnn" / "inputs.npz"


@pytest.mark.parametrize(
    ("saved_as", "dtype"), [("desc", "float16"), ("desc", "bfloat16"), ("pir", "bfloat16")]
)
@pytest.mark.parametrize(("name", "level"), [("cnn", "O1"), ("transformer", "O2"), ("loop", "O2")])
def test_openvino_runs_a_sample(name, level, saved_as, dtype, tmp_path):
    model, options = SAMPLES / name / saved_as, {"dtype": dtype, "level": level}
    assert core.convert(model, tmp_path, target="openvino", **options).report["coverage"] == 1
    verdict = core.verify(model, tmp_path, inputs=SAMPLES / name / "inputs.npz").report
    assert verdict["passed"] and verdict["error"] > 0
    assert not verdict["emulated"] and verdict["runtime"].startswith("OpenVINO")
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_real_detector_stays_within_the_default_tolerance_in_openvino(dtype, tmp_path):
    model = corpus_program("ocr_v3_det")
    core.convert(model, tmp_path, target="openvino", dtype=dtype)
    assert core.verify(model, tmp_path, inputs=model.with_name("inputs.npz")).passed


def test_a_tolerance_is_met_as_openvino_judges_it(tmp_path):
    options = {"target": "openvino", "dtype": "bfloat16"}
    core.convert(CNN, tmp_path / "plain", **options)
    goal = {"inputs": CNN_INPUTS}
    goal["tolerance"] = core.verify(CNN, tmp_path / "plain", **goal).error / 3
    report = core.convert(CNN, tmp_path / "met", **options, **goal).report
    assert 0 < report["coverage"] < 1 and report["data"]["runtime"].startswith("OpenVINO")
    verified = core.verify(CNN, tmp_path / "met", **goal)
    assert verified.passed and verified.error == pytest.approx(report["data"]["error"], rel=0.01)


def test_the_summary_says_whether_it_was_run_or_emulated(tmp_path):
    said = {}
    for target in ("gpu", "openvino"):
        core.convert(CNN, tmp_path / target, target=target)
        said[target] = ampify("verify", CNN, tmp_path / target).out
    assert "low precision emulated" in said["gpu"] and " ms" not in said["gpu"]
    assert "in OpenVINO" in said["openvino"] and " ms -> " in said["openvino"]


def test_an_op_that_is_translated_only_in_fp32_stays(tmp_path):
    text = "x = feed([-1, 4])\nw = weight([4, 4])\nh = matmul(x, w)\ny = swish(h)\nfetch(y)"
    conversion = convert_text(text, "desc", tmp_path, target="openvino", level="O2")
    assert conversion.reasons("swish") == ["no-kernel"]


@pytest.mark.parametrize("saved_as", ["desc", "pir"])
@pytest.mark.parametrize(("name", "level"), [("cnn", "O1"), ("transformer", "O2"), ("loop", "O2")])
def test_onnx_runtime_runs_a_sample(name, level, saved_as, tmp_path):
    model = SAMPLES / name / saved_as
    assert core.convert(model, tmp_path, target="onnx", level=level).report["coverage"] == 1
    verdict = core.verify(model, tmp_path, inputs=SAMPLES / name / "inputs.npz").report
    assert verdict["passed"] and verdict["error"] > 0 and "ONNX Runtime" in verdict["runtime"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "level"), [("ocr_v3_det", "O1"), ("ocr_v2_rec_en_crnn", "O2")])
def test_onnx_runtime_runs_a_real_model(name, level, tmp_path):
    model = corpus_program(name)
    core.convert(model, tmp_path, target="onnx", level=level)
    assert core.verify(model, tmp_path, inputs=model.with_name("inputs.npz"), tolerance=2e-2).passed


@pytest.mark.parametrize(("target", "module"), [("openvino", "openvino"), ("onnx", "onnxruntime")])
def test_a_missing_runtime_is_exit_3_with_the_install_command(target, module, tmp_path):
    core.convert(CNN, tmp_path / "out", target=target)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{module!r}] = None")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    outcome = installed_ampify("verify", CNN, tmp_path / "out", env=environment)
    assert outcome.code == 3 and f"`{target}` extra" in outcome.err and "pip install" in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "saved_as", "dtype"),
    [
        ("openvino", "desc", "float16"),
        ("openvino", "desc", "bfloat16"),
        ("openvino", "pir", "bfloat16"),
        ("onnx", "desc", "float16"),
        ("onnx", "pir", "float16"),
    ],
)
def test_every_listed_kind_runs(target, saved_as, dtype, tmp_path):
    python = ROOT / ".venv-paddle-2.6.2/bin/python" if saved_as == "desc" else sys.executable
    # Paddle's API no longer builds the old matmul; the corpus's classifier has one.
    kinds = sorted(target_named(target).kinds(saved_as, dtype) - {"legacy_matmul"})
    model, output = tmp_path / "model", tmp_path / "output"
    script = ROOT / "tests" / "support" / "every_op.py"
    subprocess.run([python, script, model, *kinds], check=True)

    program = load_program(model)[1]
    types = [op.type for op in program.walk() if op.kind in kinds]
    core.convert(model, output, target=target, dtype=dtype, level="O2", white_list=types)
    low = {op.kind for op in load_program(output)[1].walk() if precision(op) == dtype}
    assert low >= {op.kind for op in program.walk() if op.kind in kinds} - {"full"}
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(1, 4, 8, 8)))
    arguments = ["verify", model, output, "--inputs", tmp_path / "x.npz", "--json"]
    verdict = installed_ampify(*arguments).json
    steps = {op.kind for op in program.walk() if has_trait(op, "discrete")} | {"sign", "where"}
    steps.add("hardshrink")
    errors = dict(zip(kinds, (found["error"] for found in verdict["outputs"]), strict=True))
    assert {k: e for k, e in errors.items() if e > verdict["tolerance"] and k not in steps} == {}
