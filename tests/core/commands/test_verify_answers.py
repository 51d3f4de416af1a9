import numpy as np
import pytest

from ampify.core import CheckError, InputError, convert, verify
from ampify.core.verification.inference.agreement import Score
from ampify.core.verification.inference.goal import Goal

from support.in_process import in_process  # noqa: F401
from support.paths import FORMATS, training_programs
from support.text_programs import save_model

both_formats = pytest.mark.parametrize("format", FORMATS)

ATTENTION = """
    x = feed([-1, 8])
    bias = feed([-1, 8])
    w = weight([8, 8])
    h = matmul(x, w)
    masked = add(h, bias)
    p = softmax(masked)
    y = matmul(p, w)
    fetch(y)
"""


def converted(tmp_path, text, format="desc", *files, **options):
    """Returns the original, its conversion without data, and the folder of `files`."""
    model = save_model(text, format, tmp_path / "model")
    (inputs := tmp_path / "inputs").mkdir()
    for number, arrays in enumerate(files):
        np.savez(inputs / f"{number}.npz", **arrays)
    return model, convert(model, tmp_path / "out", **options).output, inputs


def ending_in(last):
    return f"x = feed([-1, 4])\nw = weight([4, 4])\nh = matmul(x, w)\ny = {last}\nfetch(y)"


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


@both_formats
@pytest.mark.parametrize(
    ("mask", "columns", "passes"),
    [(-1e9, 8, False), (1e9, 1, False), (-1e9, 7, True), (-np.inf, 8, True)],
)
def test_only_a_new_row_without_a_softmax_fails(tmp_path, format, mask, columns, passes):
    bias = np.zeros((2, 8))
    bias[1, :columns] = mask
    files = [{"x": noise(2, 8), "bias": b} for b in (np.where(np.eye(2, 8), -np.inf, 0), bias)]
    model, out, inputs = converted(tmp_path, ATTENTION, format, *files, level="O2")
    result = verify(model, out, inputs=inputs)
    assert result.passed == passes
    assert any("(softmax) reads 1 row of -inf" in text for text in result.failures) != passes
    convert(model, tmp_path / "mended", level="O2", inputs=inputs)
    assert verify(model, tmp_path / "mended", inputs=inputs).passed


def test_outputs_that_are_all_nan_fail(tmp_path):
    model, out, inputs = converted(
        tmp_path, ending_in("tanh(h)"), "desc", {"x": noise(2, 4) * np.nan}
    )
    assert "nothing was compared" in verify(model, out, inputs=inputs).failures[0]
    with pytest.raises(CheckError, match="nothing was compared"):
        convert(model, dry_run=True, inputs=inputs)
    np.savez(inputs / "sound.npz", x=noise(2, 4))
    result = verify(model, out, inputs=inputs)
    assert result.passed
    assert any("0.npz" in warning for warning in result.report["warnings"])


@pytest.mark.parametrize(
    ("last", "size", "word"),
    [
        ("scale(h, scale=0.0, bias=2.0)", 1, "constant"),
        ("sigmoid(h)", 1000, "saturated"),
        ("softmax(h)", 1000, "saturated"),
        ("softmax(h)", 1, None),
    ],
)
def test_an_output_that_says_little_warns(tmp_path, last, size, word):
    model, out, inputs = converted(tmp_path, ending_in(last), "desc", {"x": size * noise(3, 4)})
    result = verify(model, out, inputs=inputs)
    assert result.passed
    warnings = [warning for warning in result.report["warnings"] if "says little" in warning]
    assert [word in warning for warning in warnings] == [True] * bool(word)


@both_formats
def test_changed_answers_fail_only_at_the_gate(tmp_path, format):
    text = "x = feed([-1, 2])\nw = weight([2, 2], [1., 0., 0., 1.])\ny = matmul(x, w)\nfetch(y)"
    files = {"x": [[1, 1.0001], [1, 2.0]]}, {"x": [[3, 1.0], [1, 3.0]]}
    model, out, inputs = converted(tmp_path, text, format, *files)
    result = verify(model, out, inputs=inputs, min_agreement=0.75)
    assert (result.passed, result.agreement) == (True, 0.75)
    (failure,) = verify(model, out, inputs=inputs, min_agreement=0.76).failures
    assert "1 of 4 answers changed" in failure
    assert verify(model, out, inputs=inputs, min_agreement=1, metric="cosine").passed


@both_formats
@pytest.mark.parametrize(
    ("near_ties", "clear", "passes", "warns"),
    [(40, 1, True, False), (0, 4, True, True), (0, 5, False, False)],
)
def test_by_default_only_clear_changes_beyond_a_handful_fail(
    tmp_path, format, near_ties, clear, passes, warns
):
    text = "x = feed([-1, 2])\nw = weight([2, 2], [1., 0., 0., 1.])\ny = matmul(x, w)\nfetch(y)"
    # float16 has steps of 2 from 2,048 on.
    rows = [[1, 1.0001]] * near_ties + [[2048, 2048.9]] * clear
    model, out, inputs = converted(
        tmp_path, text, format, {"x": rows + [[1, 2]] * (100 - len(rows))}
    )
    report = verify(model, out, inputs=inputs).report
    assert (report["passed"], report["min_agreement"]) == (passes, 0.99)
    assert report["agreement"] == (100 - near_ties - clear) / 100
    assert report["outputs"][0]["near_ties"] == near_ties
    assert any("give more inputs" in warning for warning in report["warnings"]) == warns
    assert verify(model, out, inputs=inputs, min_agreement=0).passed
    assert not verify(model, out, inputs=inputs, min_agreement=0.99).passed


@pytest.mark.parametrize(
    ("answers", "allowed"), [(1, 0), (2, 1), (6, 1), (15, 1), (16, 2), (45, 3), (1000, 13)]
)
def test_the_allowance_for_chance_follows_from_the_count(answers, allowed):
    limits = Goal().limits(1e-2)
    assert not limits.changes_too_many(Score(same=answers - allowed, answers=answers))
    assert limits.changes_too_many(Score(same=answers - allowed - 1, answers=answers))


IDENTITY = "x = feed([-1, 2])\nw = weight([2, 2], [1., 0., 0., 1.])\nh = matmul(x, w)\n"


def test_a_near_tie_in_a_lone_row_passes(tmp_path):
    model, out, inputs = converted(tmp_path, IDENTITY + "fetch(h)", "pir", {"x": [[5, 5.001]]})
    result = verify(model, out, inputs=inputs)
    assert (result.passed, result.agreement) == (True, 0)


@both_formats
@pytest.mark.parametrize(("row", "passes"), [([1, 1.0001], True), ([2048, 2048.9], False)])
def test_a_near_tie_at_an_argmax_inside_the_model_passes(tmp_path, format, row, passes):
    text = IDENTITY + "y = argmax(h, axis=-1, dtype='int64', as_shape=[-1])\nfetch(y)"
    model, out, inputs = converted(tmp_path, text, format, {"x": [row] * 5 + [[1, 2]] * 15})
    result = verify(model, out, inputs=inputs)
    assert (result.passed, result.agreement) == (passes, 0.75)
    assert not verify(model, out, inputs=inputs, min_agreement=0.99).passed
    if passes:
        assert convert(model, dry_run=True, inputs=inputs).report["coverage"] == 1


@both_formats
def test_an_error_behind_a_saturated_output_fails(tmp_path, format):
    text = "x = feed([-1, 4])\nh = scale(x, scale={})\ny = sigmoid(h)\nfetch(y)"
    models = [save_model(text.format(n), format, tmp_path / str(n)) for n in (100.0, 200.0)]
    np.savez(tmp_path / "x.npz", x=np.sign(noise(3, 4)))
    result = verify(*models, inputs=tmp_path / "x.npz")
    assert result.error < 1e-6
    assert "the scores that it is made from have an error of 1," in result.failures[0]


@both_formats
def test_regions_by_number_are_refused_on_another_program(tmp_path, format):
    text = ending_in("tanh(h)")
    _, out, _ = converted(tmp_path, text, format, region=[{"ops": "1", "level": "O0"}])
    config = out / "ampify.toml"
    retrained = save_model(text.replace("[4, 4])", "[4, 4], 0.5)"), format, tmp_path / "retrained")
    assert convert(retrained, config=config, dry_run=True).passed
    other = save_model(text.replace("h = ", "x = relu(x)\nh = "), format, tmp_path / "other")
    with pytest.raises(InputError, match="written for another program"):
        convert(other, config=config, dry_run=True)
    config.write_text(config.read_text().replace("fingerprint", "# fingerprint"))
    assert convert(other, config=config, dry_run=True).passed


@both_formats
def test_a_ranker_whose_best_scores_tie_fails(tmp_path, format):
    text = "x = feed([-1, 1])\nh = cast(x, dtype='{}')\ns = sigmoid(h)\n"
    text += "y = cast(s, dtype='float32')\nfetch(y)"
    models = [save_model(text.format(d), format, tmp_path / d) for d in ("float32", "float16")]
    np.savez(tmp_path / "x.npz", x=7 + noise(200, 1))
    result = verify(*models, inputs=tmp_path / "x.npz")
    assert result.error < 1e-3
    assert "by order" in result.failures[0]


@both_formats
def test_a_detector_passes_when_two_boxes_change_places(tmp_path, format):
    text = """
        b = feed([1, 2, 4])
        x = feed([1, 1, 2])
        w = weight([2, 2], [1., 0., 0., 1.])
        s = matmul(x, w)
        y, i, n = multiclass_nms3(b, s, score_threshold=0.1, nms_top_k=9, keep_top_k=9, background_label=-1, as_shape=[-1, 6])
        fetch(y)
    """  # noqa: E501
    feeds = {"b": [[[0.0, 0, 1, 1], [5, 5, 9, 9]]], "x": [[[0.9, 0.90001]]]}
    model, out, inputs = converted(tmp_path, text, format, feeds)
    result = verify(model, out, inputs=inputs, min_agreement=1)
    assert result.passed
    assert result.report["outputs"][0]["answers"] == 2


@both_formats
def test_feeds_in_another_order_fail(tmp_path, format):
    text = "{} = feed([2])\n{} = feed([2])\ny = subtract(a, b)\nfetch(y)"
    models = [save_model(text.format(*order), format, tmp_path / order) for order in ("ab", "ba")]
    assert "a, b and are now b, a" in verify(*models).failures[0]


def test_a_training_program_has_no_answers():
    main, _ = training_programs("ctr", "desc")
    with pytest.raises(InputError, match="for inference programs"):
        verify(main, main, min_agreement=0.9)
