import shutil

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

from ampify import core
from ampify.core.execution.deployed.openvino_cpu import load_openvino

from support.command import ampify
from support.in_process import in_process  # noqa: F401
from support.paths import SAMPLES, training_programs
from support.text_programs import save_model

MODEL, INPUTS = SAMPLES / "transformer" / "pir", SAMPLES / "transformer" / "inputs.npz"


@pytest.fixture(scope="module")
def float32(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float32")
    return core.convert(MODEL, folder, target="onnx", level="O0").output / "model.onnx"


def test_an_int8_model_is_judged_by_its_answers_and_timed(float32, tmp_path):
    quantize_dynamic(float32, tmp_path / "int8.onnx")
    verdict = ampify("verify", MODEL, tmp_path / "int8.onnx", "--inputs", INPUTS, "--json").json
    exact = core.verify(MODEL, float32, inputs=INPUTS)
    assert exact.passed and exact.error < 1e-5 and verdict["error"] > 10 * exact.error
    assert verdict["agreement"] > 0.9 and verdict["runtime"].startswith("ONNX Runtime")
    assert verdict["latency"].keys() == {"original_ms", "converted_ms", "float32_ms"}
    assert not core.verify(MODEL, tmp_path / "int8.onnx", inputs=INPUTS, tolerance=1e-5).passed


def test_an_xml_file_that_openvino_saved(float32, tmp_path):
    openvino = load_openvino()
    openvino.save_model(openvino.Core().read_model(float32), tmp_path / "own.xml")
    outcome = ampify("verify", MODEL, tmp_path / "own.xml")
    assert outcome.code == 0 and "own.xml in OpenVINO" in outcome.out
    (tmp_path / "own.bin").unlink()
    outcome = ampify("verify", MODEL, tmp_path / "own.xml")
    assert outcome.code == 2 and "with its weights beside it" in outcome.err


def test_a_bfloat16_file_has_the_tolerance_of_its_folder(tmp_path):
    core.convert(MODEL, tmp_path, target="openvino", dtype="bfloat16")
    alone, whole = (
        core.verify(MODEL, p, inputs=INPUTS) for p in (tmp_path / "model.xml", tmp_path)
    )
    assert (alone.report["tolerance"], alone.error) == (whole.report["tolerance"], whole.error)


def test_a_folder_is_judged_by_the_file_that_is_shipped(float32, tmp_path):
    folder = shutil.copytree(float32.parent, tmp_path / "out")
    model = onnx.load(float32)
    for weight in model.graph.initializer:
        if len(weight.dims) == 2:
            weight.raw_data = (-np.frombuffer(weight.raw_data, "float32")).tobytes()
    onnx.save(model, folder / "model.onnx")
    assert ampify("verify", MODEL, folder, "--inputs", INPUTS).code == 1


def test_feeds_and_outputs_are_matched_by_name_or_else_by_position(tmp_path):
    text = "a = feed([2])\nb = feed([2])\nd = subtract(a, b)\ne = exp(a)\nfetch(d)\nfetch(e)"
    original = save_model(text, "desc", tmp_path / "model")
    core.convert(original, tmp_path / "out", target="onnx", level="O0")
    model = onnx.load(tmp_path / "out" / "model.onnx")
    onnx.save(onnx.compose.add_prefix(model, "other_"), tmp_path / "renamed.onnx")
    model.graph.input.reverse()
    model.graph.output.reverse()
    onnx.save(model, tmp_path / "reordered.onnx")
    assert core.verify(original, tmp_path / "renamed.onnx").passed
    assert core.verify(original, tmp_path / "reordered.onnx").passed


def test_what_is_not_this_models_file_is_refused(float32, tmp_path):
    (tmp_path / "cut.onnx").write_bytes(float32.read_bytes()[:999])
    for original, file, flags, code, words in [
        (MODEL, tmp_path / "cut.onnx", [], 2, "ONNX Runtime cannot load it"),
        (MODEL, tmp_path / "absent.onnx", [], 2, "does not exist"),
        (MODEL, float32, ["--target", "cpu"], 2, "--target onnx"),
        (training_programs("ads", "pir")[0], float32, [], 2, "trains"),
        (SAMPLES / "cnn" / "pir", float32, [], 1, "and the original image"),
    ]:
        outcome = ampify("verify", original, file, *flags)
        assert outcome.code == code and words in outcome.err
