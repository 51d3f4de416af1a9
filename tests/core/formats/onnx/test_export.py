import subprocess
import sys

import numpy as np
import onnx
import pytest

from ampify.core.execution.deployed import OnnxRuntime, OpenVinoCpu
from ampify.core.execution.executor import Executor
from ampify.core.formats.folders import load_program
from ampify.core.formats.onnx import UntranslatableError, export, write_onnx
from ampify.core.formats.weights import require_weights
from ampify.core.verification.inference.measures import error

from support.paths import MANIFEST, ROOT, SAMPLES
from support.stand_ins import corpus_model
from support.text_programs import save_model


def loaded(model):
    path, program = load_program(model)
    return program, require_weights(program, path)


def errors(model, feeds, folder, runtime=OnnxRuntime):
    """Of each output of the export, against Paddle's."""
    program, weights = loaded(model)
    write_onnx(program, weights, folder / "model.onnx")
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    got = runtime().open(folder / "model.onnx", program).run(feeds)
    expected = Executor().load(program, weights).run(feeds)
    assert [(a.dtype, a.shape) for a in got] == [(a.dtype, a.shape) for a in expected]
    return list(map(error, got, expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    "python",
    [sys.executable, ROOT / ".venv-paddle-2.6.2/bin/python"],
    ids=["pir", "desc"],
)
def test_every_op_gives_what_paddle_gives(python, tmp_path):
    subprocess.run([python, ROOT / "tests/support/op_variants.py", tmp_path], check=True)
    feeds = {"x": np.random.default_rng(0).normal(size=(3, 4, 8, 8)).astype("float32")}
    names = (tmp_path / "names.txt").read_text().splitlines()
    found = dict(zip(names, errors(tmp_path, feeds, tmp_path), strict=True))
    if python != sys.executable:
        del found["assign a number"]  # Paddle 3.3.1 writes garbage for Paddle 2's form of it
    assert {name: each for name, each in found.items() if each > 1e-4} == {}


@pytest.mark.parametrize("runtime", [OnnxRuntime, OpenVinoCpu])
@pytest.mark.parametrize("saved_as", ["desc", "pir"])
def test_a_loop_with_branches_in_it(saved_as, runtime, tmp_path):
    feeds = dict(np.load(SAMPLES / "loop" / "inputs.npz"))
    assert max(errors(SAMPLES / "loop" / saved_as, feeds, tmp_path, runtime)) < 1e-5


@pytest.mark.parametrize("saved_as", ["desc", "pir"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_branch_that_is_not_taken_leaves_its_variable_alone(saved_as, sign, tmp_path):
    text = """
        x = feed([1])
        zero = full(shape=[1], value=0.0)
        go = less_than(zero, x)
        h = tanh(x)
        if go:
            h = exp(h)
        fetch(h)
    """
    model = save_model(text, saved_as, tmp_path)
    assert errors(model, {"x": np.float32([sign])}, tmp_path)[0] < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "ocr_v2_cls_slim_quant",
        "ocr_v2_rec_en_crnn",
        "ocr_v3_rec_svtr",
        "slanet_table_while",
        "uci_housing_v1",
        "pir_ocr_v5_mobile_det",
        "pir_slanet_while",
    ],
)
def test_a_real_model_gives_what_paddle_gives(name, tmp_path):
    model, random = corpus_model(name, tmp_path), np.random.default_rng(0)
    feeds = {f["name"]: random.normal(size=f["shape"]).astype("f") for f in MANIFEST[name]["feeds"]}
    # The last bit of a sum can move a quantised value by a whole step.
    assert max(errors(model, feeds, tmp_path)) < (1 / 127 if "quant" in name else 1e-4)


def test_weights_past_protobufs_limit_go_into_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_MOST_INLINE_BYTES", 1000)
    feeds = dict(np.load(SAMPLES / "cnn" / "inputs.npz"))
    assert errors(SAMPLES / "cnn" / "pir", feeds, tmp_path)[0] < 1e-5
    assert (tmp_path / "model.onnx.data").stat().st_size > (tmp_path / "model.onnx").stat().st_size


def test_a_factor_that_float16_cannot_hold_is_applied_in_float32(tmp_path):
    text = 'x = feed([2], "float16")\ny = scale(x, scale=1e6)\nfetch(y)'
    program, weights = loaded(save_model(text, "desc", tmp_path))
    (y,) = OnnxRuntime().load(program, weights).run({"x": np.float16([2**-10, 0])})
    assert y.tolist() == [976.5, 0]


def test_an_op_without_a_translation_is_named(tmp_path):
    program, weights = loaded(save_model("x = feed([2])\ny = lgamma(x)\nfetch(y)", "pir", tmp_path))
    with pytest.raises(UntranslatableError, match="the op lgamma"):
        write_onnx(program, weights, tmp_path / "model.onnx")
