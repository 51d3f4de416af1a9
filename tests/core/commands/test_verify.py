import numpy as np
import pytest

from ampify.core import InputError, convert, verify
from ampify.core.execution import segments
from ampify.core.verification.inference import probes

from support.in_process import in_process  # noqa: F401
from support.paths import CORPUS_INFERENCE, FORMATS, SAMPLES, corpus_program
from support.stand_ins import corpus_model
from support.text_programs import save_model

REAL = ["ocr_v2_cls", "ocr_v3_det", "ocr_v2_rec_en_crnn", "ocr_v2_cls_slim_quant"]
LOOP = """
    i = full(shape=[1], value=0.0)
    n = full(shape=[1], value=4.0)
    go = less_than(i, n)
    while go:
        t = tanh(h)
        h = multiply(h, h)
        h = add(h, t)
        i = scale(i, bias=1.0)
        go = less_than(i, n)
"""


def against_naive(tmp_path, format, body, x, **options):
    """Verifies what another converter might write: all of `body` in float16."""
    body = "\n".join(line.removeprefix("    ") for line in body.split("\n")) + "\n"
    old = f"x = feed([-1])\nh = assign(x)\n{body}fetch(h)"
    new = f"x = feed([-1])\nh = cast(x, dtype='float16')\n{body}y = cast(h, dtype='float32')\n"
    np.savez(tmp_path / "x.npz", x=np.array(x, "float32"))
    texts = {"old": old, "new": f"{new}fetch(y)"}
    models = [save_model(text, format, tmp_path / name) for name, text in texts.items()]
    return verify(*models, inputs=tmp_path / "x.npz", **options)


@pytest.mark.parametrize("format", FORMATS)
class TestFaults:
    def test_a_vanished_epsilon_is_named(self, tmp_path, format):
        body = "e = scale(h, bias=1e-12)\nh = divide(h, e)"
        result = against_naive(tmp_path, format, body, [0, 1])
        assert result.report["culprit"]["type"] in ("divide", "elementwise_div")
        assert "1e-12 from op" in result.failures[0]

    def test_an_overflowing_product_is_named_with_its_range(self, tmp_path, format, monkeypatch):
        monkeypatch.setattr(probes, "_FEW_ELEMENTS", 4)
        monkeypatch.setattr(segments, "_MOST_FETCHED_ELEMENTS", 4)
        result = against_naive(tmp_path, format, "h = multiply(h, h)\nh = relu(h)", [300, 2])
        culprit = result.report["culprit"]
        assert "mul" in culprit["type"]
        assert (culprit["smallest"], culprit["largest"]) == (4, 90000)
        assert "overflows float16" in result.failures[0]

    def test_an_overflow_in_a_late_turn_of_a_loop_is_named(self, tmp_path, format):
        culprit = against_naive(tmp_path, format, LOOP, [5, 0.1]).report["culprit"]
        assert "mul" in culprit["type"]
        assert culprit["largest"] > 1e11

    def test_a_cancellation_is_where_the_programs_part_ways(self, tmp_path, format):
        body = "a = scale(h, bias=1000.0)\nb = relu(a)\nh = scale(b, bias=-1000.0)\nh = tanh(h)"
        result = against_naive(tmp_path, format, body, [0.3, 0.7])
        assert result.report["culprit"]["largest"] == pytest.approx(0.7, abs=1e-3)
        assert "part ways" in result.failures[0]

    def test_an_error_that_dies_out_is_not_the_culprit(self, tmp_path, format):
        lost = "t = scale(h, scale=1e-12)\nh = add(h, t)\n"
        body = lost + "a = scale(h, bias=1000.0)\nh = scale(a, bias=-1000.0)"
        result = against_naive(tmp_path, format, body, [0.3, 0.7])
        assert result.report["culprit"]["largest"] == pytest.approx(0.7, abs=1e-3)

    def test_a_changed_choice_is_laid_to_the_op_that_chooses(self, tmp_path, format):
        text = """
            x = feed([8, 2])
            h = cast(x, dtype="{}")
            t = tanh(h)
            i = argmax(t, axis=1, keepdims=True, flatten=False, dtype="int64", as_shape=[8, 1])
            fetch(i)
        """
        models = [save_model(text.format(d), format, tmp_path / d) for d in ("float32", "float16")]
        np.savez(tmp_path / "x.npz", x=[[1, 1.0001]] * 8)  # no lead is smaller than usual
        culprit = verify(*models, inputs=tmp_path / "x.npz").report["culprit"]
        assert culprit["type"] in ("argmax", "arg_max")

    def test_an_overflow_that_reaches_no_output_only_warns(self, tmp_path, format):
        result = against_naive(tmp_path, format, "h = multiply(h, h)\nh = tanh(h)", [300])
        assert result.passed
        assert any("overflows float16" in warning for warning in result.report["warnings"])

    def test_a_matmul_of_float16_by_float32_is_named(self, tmp_path, format):
        text = "x = feed([2, 2], '{}')\nw = weight([2, 2])\ny = matmul(x, w)\nfetch(y)"
        models = [save_model(text.format(d), format, tmp_path / d) for d in ("float32", "float16")]
        (failure,) = verify(*models).failures
        assert "(matmul" in failure
        assert "mixes x (float16) and w (float32)" in failure


def test_outputs_are_paired_by_position_and_a_new_name_is_told(tmp_path):
    result = against_naive(tmp_path, "desc", "h = tanh(h)", [1, 2])
    assert result.passed
    assert result.report["warnings"] == ["the output h is now named y"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["cnn", "transformer", "loop"])
def test_the_samples_pass_on_seeded_feeds(tmp_path, name, dtype, format):
    convert(SAMPLES / name / format, tmp_path, level="O2", dtype=dtype)
    result = verify(SAMPLES / name / format, tmp_path)
    if (format, dtype) == ("desc", "bfloat16") and name != "cnn":
        # Paddle Inference would turn each of its matmuls into an op without a bfloat16 kernel.
        assert result.error == 0
        assert "nothing in the converted program is in low precision" in result.report["warnings"]
        return
    assert 0 < result.error <= result.report["tolerance"]
    assert [warning[:21] for warning in result.report["warnings"]] == ["the feeds were seeded"]


@pytest.mark.parametrize("options", [{"no_params": True}, {"keep_io_types": False}])
def test_a_program_without_weights_or_with_low_feeds_passes(tmp_path, options):
    convert(SAMPLES / "cnn" / "desc", tmp_path, **options)
    assert 0 < verify(SAMPLES / "cnn" / "desc", tmp_path, shape="3,1,12,12").error < 1e-2


def test_low_weights_that_were_lost_are_not_replaced_by_the_originals(tmp_path):
    convert(SAMPLES / "cnn" / "desc", tmp_path)
    (tmp_path / "inference.pdiparams").unlink()
    with pytest.raises(InputError, match="no weights beside it"):
        verify(SAMPLES / "cnn" / "desc", tmp_path)


def test_ids_that_the_original_refuses_are_bad_input(tmp_path):
    model = SAMPLES / "transformer" / "desc"
    np.savez(tmp_path / "x.npz", tokens=np.full((1, 12), 10**6), mask=np.ones((1, 12)))
    with pytest.raises(InputError, match="cannot run on"):
        verify(model, model, inputs=tmp_path / "x.npz")


@pytest.mark.parametrize("name", [name for name in CORPUS_INFERENCE if name not in REAL])
def test_every_corpus_program_passes(tmp_path, name):
    model = corpus_model(name, tmp_path)
    convert(model, tmp_path / "out", level="O2")
    report = verify(model, tmp_path / "out").report
    assert report["failures"] == []
    assert ("_rec" in name) == (report["outputs"][0]["metric"] == "ctc")
    assert not any("could not be read" in warning for warning in report["warnings"])


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", REAL)
def test_real_models_stay_close_on_real_inputs(tmp_path, name, level):
    model = corpus_program(name)
    convert(model, tmp_path, level=level)
    assert verify(model, tmp_path, inputs=model.with_name("inputs.npz"), tolerance=2e-2).passed


def test_the_search_beats_keeping_the_first_layers_of_a_real_model(tmp_path):
    model = corpus_program("ocr_v2_rec_en_crnn")
    given = {"inputs": model.with_name("inputs.npz"), "tolerance": 2e-3}
    assert convert(model, tmp_path, level="O2", **given).report["coverage"] > 0.85
    assert verify(model, tmp_path, **given).passed
