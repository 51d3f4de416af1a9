import numpy as np
import pytest

from ampify import core
from ampify.core.execution.session import load_paddle
from ampify.core.formats.arrays import read_arrays
from ampify.core.formats.desc.messages import DTYPES, ProgramDesc, tensor_of
from ampify.core.formats.programs import read_program
from ampify.core.formats.weights import require_weights
from ampify.core.verification.inference.measures import error

from support.command import ampify
from support.converting import convert_text
from support.in_process import in_process  # noqa: F401
from support.paths import SAMPLES, SUFFIX, training_programs
from support.runtimes import outputs_in

LAYERS = """
    x = feed([-1, 8])
    u = weight([8, 8])
    v = weight([8, 8], {fill})
    b = weight([8])
    h = matmul(x, u, transpose_x=False, transpose_y=False)
    h = add(h, b, axis=-1)
    y = matmul(h, v, transpose_x=False, transpose_y=False)
    fetch(y)
"""


@pytest.mark.parametrize("name", ["cnn", "transformer", "loop"])
def test_a_sample_is_half_the_size_and_runs_in_the_predictor(name, format, tmp_path):
    model = SAMPLES / name / format
    report = core.convert(model, tmp_path, target="cpu").report
    assert report["totals"]["weight_bytes_after"] <= 0.6 * report["totals"]["weight_bytes_before"]
    assert {op["precision"] for op in report["ops"]} <= {"float32", None}
    verdict = core.verify(model, tmp_path, inputs=SAMPLES / name / "inputs.npz").report
    assert verdict["passed"] and 0 < verdict["error"] < 2e-3
    assert not verdict["emulated"] and verdict["runtime"].startswith("Paddle Inference")
    assert min(verdict["latency"].values()) > 0


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_predictor_keeps_its_passes_for_a_program_desc(dtype, tmp_path):
    core.convert(SAMPLES / "cnn" / "desc", tmp_path, target="cpu", dtype=dtype)
    path = tmp_path / "inference.pdmodel"
    records = require_weights(read_program(path), path).records
    assert dtype in {record.dtype for record in records.values()}
    inference = load_paddle().inference
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    predictor = load_paddle().base.core.create_paddle_predictor(config)
    block = ProgramDesc.FromString(predictor.program().serialize_to_string())
    variables = [var for var in block.blocks[0].vars if var.type.HasField("lod_tensor")]
    assert {DTYPES[tensor_of(var.type).data_type] for var in variables} == {"float32"}


@pytest.mark.parametrize("runtime", ["openvino", "onnx"])
def test_other_runtimes_load_it_too(runtime, tmp_path):
    model, feeds = SAMPLES / "cnn" / "desc", read_arrays(SAMPLES / "cnn" / "inputs.npz")
    core.convert(model, tmp_path, target="cpu")
    (got,), (expected,) = outputs_in(runtime, tmp_path, feeds), outputs_in("cpu", model, feeds)
    assert 0 < error(got, expected) < 2e-3


@pytest.mark.parametrize(("fill", "reason"), [(1e5, "large-value"), (1e-7, "tiny-value")])
def test_a_weight_that_would_overflow_or_vanish_stays(fill, reason, format, tmp_path):
    conversion = convert_text(LAYERS.format(fill=fill), format, tmp_path, target="cpu")
    assert [conversion.stored(name) for name in "uvb"] == ["float16", "float32", "float32"]
    assert conversion.reasons("matmul") == ["stored-low", reason]


def test_a_black_variable_stays(tmp_path):
    text = LAYERS.format(fill=None)
    conversion = convert_text(text, "desc", tmp_path, target="cpu", black_vars=["u"])
    assert [conversion.stored(name) for name in "uv"] == ["float32", "float16"]


def test_vectors_are_lowered_where_they_weigh_much(tmp_path):
    text = "x = feed([-1, 8])\nb = weight([8])\ny = multiply(x, b)\nfetch(y)"
    assert convert_text(text, "desc", tmp_path, target="cpu").stored("b") == "float16"


def test_a_tolerance_keeps_the_weight_that_matters(tmp_path):
    text = LAYERS.format(fill=None).replace("u = weight([8, 8])", "u = weight([8, 8], 0.5)")
    np.savez(tmp_path / "x.npz", x=np.random.default_rng(0).normal(size=(16, 8)))
    options = {"target": "cpu", "inputs": tmp_path / "x.npz", "tolerance": 1e-5}
    conversion = convert_text(text, "desc", tmp_path, **options)
    assert [conversion.stored(name) for name in "uv"] == ["float16", "float32"]


def test_converting_again_changes_nothing(format, tmp_path):
    for source, output in ((SAMPLES / "cnn" / format, "a"), (tmp_path / "a", "b")):
        core.convert(source, tmp_path / output, target="cpu")
    for name in (f"inference{SUFFIX[format]}", "inference.pdiparams"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (SAMPLES / "cnn" / "desc", ["--no-params"], "--no-params"),
        (SAMPLES / "cnn" / "desc", ["--no-keep-io-types"], "--no-keep-io-types"),
        (training_programs("ctr", "desc")[0], [], "trains"),
    ],
)
def test_what_makes_no_sense_is_refused(model, flags, words):
    outcome = ampify("convert", model, "--target", "cpu", "--dry-run", *flags)
    assert outcome.code == 2 and words in outcome.err


FILTERS = """
    x = feed([2, 3, 8, 8])
    stem = weight([8, 3, 1, 1])
    wide = weight([64, 8, 3, 3])
    h = conv2d(x, stem, {0}, as_shape=[2, 8, 8, 8])
    y = conv2d(h, wide, {0}, as_shape=[2, 64, 6, 6])
    fetch(y)
""".format(
    'strides=[1, 1], paddings=[0, 0], padding_algorithm="EXPLICIT", dilations=[1, 1], groups=1, '
    'data_format="NCHW"'
)


def test_the_smallest_weights_stay_exact_and_each_other_filters_errors_cancel(format, tmp_path):
    conversion = convert_text(FILTERS, format, tmp_path, target="cpu")
    before, after = (
        dict(require_weights(read_program(path), path).arrays())
        for path in (conversion.original, conversion.path)
    )
    assert after["stem"].tobytes() == before["stem"].tobytes()
    assert after["wide"].dtype == "float16"
    exact = before["wide"].astype("float64")
    sums = [(low - exact).sum(axis=(1, 2, 3)) for low in (after["wide"], exact.astype("float16"))]
    assert np.std(sums[0]) < np.std(sums[1]) / 3
