import numpy as np
import pytest

from ampify import core
from ampify.core.analysis.folds import find_folds
from ampify.core.execution.session import Session
from ampify.core.formats.programs import read_program
from ampify.core.formats.weights import require_weights
from ampify.core.formats.weights.streaming import peaks, write_weights
from ampify.core.passes.folding import apply_folds

from support.converting import convert_text
from support.text_programs import save_model

FORMATS = pytest.mark.parametrize("format", ["desc", "pir"])
BF16 = {"dtype": "bfloat16"}
CONV = 'strides=[1, 1], paddings=[0, 0], dilations=[1, 1], padding_algorithm="EXPLICIT"'


def model(layers, filter="[4, 4, 1, 1]", variance="[0.5, 2.0, 0.01, 9.0]", layout="NCHW"):
    """In `layers`, CONV stands for a convolution's attributes and NORM for the statistics."""
    norm = f'm, v, s, b, is_test=True, epsilon=1e-5, data_format="{layout}"'
    norm += ", momentum=0.9, trainable_statistics=False, use_global_stats=False"
    text = f"""
        x = feed([-1, 4, 4, 4])
        w = weight({filter})
        m = weight([4])
        v = weight([4], {variance})
        s = weight([4])
        b = weight([4])
        {layers.strip()}
        fetch(y)
    """
    text = text.replace("y = batch_norm", "y, m, v, saved_m, saved_v = batch_norm")
    return text.replace("NORM", norm).replace("CONV", f'{CONV}, data_format="{layout}"')


def layer(kind="conv2d", groups=1):
    return f"""
        h = {kind}(x, w, groups={groups}, CONV)
        y = batch_norm(h, NORM)
    """


def biased(format, shape="[1, 4, 1, 1]"):
    add = "add(h, c, axis=1)" if format == "desc" else "add(h, r)"
    return f"""
        c = weight([4])
        {f"r = reshape(c, shape={shape})" if format == "pir" else ""}
        h = conv2d(x, w, groups=1, CONV)
        a = {add}
        y = batch_norm(a, NORM)
    """


SHARED = """
        h = conv2d(x, w, groups=1, CONV)
        y = batch_norm(h, NORM)
        g = conv2d(y, w, groups=1, CONV)
        k = conv2d(g, w, groups=1, CONV)
        y = batch_norm(k, NORM)
"""
WRITTEN = {"desc": "y, m, v,", "pir": "y, new_m, new_v,"}
CASES = {
    "plain": lambda format: model(layer()),
    "channels last": lambda format: model(layer(), layout="NHWC"),
    "depthwise": lambda format: model(layer("depthwise_conv2d", 4), "[4, 1, 1, 1]"),
    "transposed": lambda format: model(layer("conv2d_transpose")),
    "transposed in groups": lambda format: model(layer("conv2d_transpose", 2), "[4, 2, 1, 1]"),
    "with a bias": lambda format: model(biased(format)),
    # PIR goes on reading the stored statistics, where ProgramDesc reads them as rewritten.
    "shared": lambda format: model(SHARED).replace("y, m, v,", WRITTEN[format]),
}


def outputs(program, weights):
    session = Session()
    session.update(weights.arrays())
    x = np.random.default_rng(0).normal(size=(2, 4, 4, 4)).astype(np.float32)
    return session.run(program, {"x": x})[0]


def loaded(path):
    program = read_program(path)
    return program, require_weights(program, path)


@FORMATS
@pytest.mark.parametrize("case", CASES)
def test_a_folded_program_computes_the_same(case, format, tmp_path):
    path = save_model(CASES[case](format), format, tmp_path)
    program, weights = loaded(path)
    count = len(program.numbered())
    folded = apply_folds(program, weights, find_folds(program, weights))
    assert "batch_norm" not in {op.kind for op in program.walk()}
    assert len(program.numbered()) == count
    assert list(folded.records) == sorted(program.persistables())
    expected = outputs(*loaded(path))
    np.testing.assert_allclose(outputs(program, folded), expected, rtol=1e-4, atol=1e-4)


def test_a_filter_of_several_chunks_is_folded_as_it_streams(tmp_path):
    program, weights = loaded(save_model(model(layer(), "[4, 4, 170, 170]"), "desc", tmp_path))
    (fold,) = find_folds(program, weights)
    expected = weights.records["w"].read() * fold.factors.reshape(4, 1, 1, 1)
    folded = apply_folds(program, weights, [fold])
    assert peaks(folded)["w"] == np.abs(expected).max()
    write_weights(folded, lambda name: tmp_path / "folded", {})
    written = require_weights(program, tmp_path, tmp_path / "folded").records
    np.testing.assert_array_equal(written["w"].read(), expected)
    np.testing.assert_array_equal(written["b.folded"].read(), fold.shift)


@pytest.mark.parametrize(
    "text",
    [
        model(layer() + "    fetch(h)"),
        model(layer()).replace("is_test=True", "is_test=False"),
        model(layer(), variance="-1.0"),
        model(biased("desc").replace("axis=1", "axis=3")),
    ],
    ids=["result is read elsewhere", "batch statistics", "negative variance", "no channel bias"],
)
def test_what_would_change_the_result_is_not_folded(text, tmp_path):
    assert not find_folds(*loaded(save_model(text, "desc", tmp_path)))


@FORMATS
def test_bfloat16_is_folded_and_verified_and_its_diff_shows_it(format, tmp_path):
    conversion = convert_text(model(biased(format)), format, tmp_path, **BF16)
    assert not conversion.ops("batch_norm")
    assert conversion.precisions("conv2d") == ["bfloat16"]
    assert "batch_norm" in (conversion.path.parent / "report.diff").read_text()
    assert core.verify(conversion.original, conversion.path).passed


@pytest.mark.parametrize(
    "options",
    [{}, BF16 | {"no_params": True}, BF16 | {"level": "O0"}, BF16 | {"black_list": "batch_norm"}],
)
def test_nothing_is_folded_without_need_or_against_the_options(options, tmp_path):
    assert convert_text(model(layer()), "desc", tmp_path, **options).ops("batch_norm")


@pytest.mark.parametrize("options", [{}, {"no_params": True}])
def test_a_filter_that_would_overflow_when_the_runtime_folds_it_stays_float32(options, tmp_path):
    text = model(layer(), "[4, 4, 1, 1], 900.0", variance="0.0")
    conversion = convert_text(text, "desc", tmp_path, **options)
    assert conversion.reasons("conv2d") == ["large-value"]


def test_calibration_measures_the_folded_program(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones((1, 4, 4, 4), np.float32))
    conversion = convert_text(model(layer()), "desc", tmp_path, inputs=tmp_path / "x.npz", **BF16)
    errors = [op["error"] for op in conversion.report["data"]["ops"] if op["error"] is not None]
    assert 0 < max(errors) < 0.05
