import math

import numpy as np
import pytest

from ampify.core import InputError
from ampify.core.verification.inference.agreement import OutputScorer
from ampify.core.verification.inference.goal import metric_choices

from support.text_programs import program_of

NMS = """
    b = feed([1, 9, 4])
    s = feed([1, 2, 9])
    boxes, index, count = multiclass_nms3(b, s, as_shape=[-1, 6])
    fetch(boxes)
    fetch(index)
    fetch(count)
"""
BOXES = np.array([[0, 0.9, 0, 0, 10, 10], [1, 0.9, 0, 0, 10, 10], [0, 0.8, 50, 50, 70, 90]], "f")


def score(metric, got, expected):
    got, expected = np.array(got), np.array(expected)
    program = program_of(f"x = feed({list(expected.shape)})\nfetch(x)")
    return (
        OutputScorer(program, [expected], metric_choices(metric))
        .score([got], [expected])
        .outputs[0]
    )


def detected(rows, order):
    return [rows[order], np.array(order, "int32").reshape(-1, 1), np.array([len(order)], "int32")]


def detector_scores(got, expected):
    return OutputScorer(program_of(NMS), expected, ()).score(got, expected)


def steps(*lines):
    return np.eye(3)[list(lines)]


@pytest.mark.parametrize(
    ("metric", "got", "expected", "counts"),
    [
        ("argmax", [[1.0, 2], [5, 4]], [[1.0, 3], [4, 5]], (1, 2)),
        ("argmax:0", [[1.0, 2], [5, 6]], [[1.0, 3], [4, 5]], (2, 2)),
        ("argmax", [[math.nan, 1], [1, 2]], [[2.0, 1], [math.nan, 1]], (0, 1)),
        ("argmax", [1.0, 2], [1.0, 3], (1, 1)),
        ("argmax", [[1.0, 2]], [[1.0, 2], [1, 2]], (0, 2)),
        ("ctc", steps([1, 1, 0, 2], [1, 0, 1, 2]), steps([0, 1, 2, 2], [1, 1, 1, 2]), (1, 2)),
        ("ctc:-1", steps([0, 2, 1]), steps([0, 1, 2]), (1, 1)),
        ("order", [[1.0], [2], [2], [0]], [[1.0], [2], [3], [4]], (2, 6)),
        ("order", [[1.0, 2, 3], [6, 5, 4]], [[1.0, 1, 3], [4, 5, 6]], (2, 5)),
        ("order:0", [[1.0, 2], [2, 1]], [[1.0, 2], [2, 3]], (1, 2)),
        ("order", [math.nan, 1], [0.0, 1], (0, 1)),
        ("order", [[1.0]], [[2.0]], (0, 0)),
        ("mask", [[[0.6, 0.4, 0, 0]]], [[[0.7, 0.7, 0, 0]]], (1, 2)),
        ("mask:0.3", [[[0.6, 0.4, 0, 0]]], [[[0.7, 0.7, 0, 0]]], (2, 2)),
        ("mask", [[0.6], [0.4], [0.1]], [[0.7], [0.7], [0.2]], (2, 3)),
        ("cosine", [[2.0, 4], [1, 1], [0, 0]], [[1.0, 2], [1, 2], [0, 0]], (2, 3)),
        ("value", [100.5, 103], [100.0, 100], (1, 2)),
        ("value", [1, 2, 3], [1, 2, 4], (2, 3)),
        ("boxes", BOXES[::-1], BOXES, (3, 3)),
        ("boxes", BOXES[::-1, [2, 3, 4, 5, 1, 0]][:2], BOXES[:, [2, 3, 4, 5, 1, 0]], (2, 3)),
        ("boxes", BOXES + np.array([2, 0, 0, 0, 0, 0]), BOXES, (0, 6)),
        ("boxes", np.stack([BOXES[2:], BOXES[:1]]), np.stack([BOXES[:1], BOXES[2:]]), (0, 4)),
    ],
)
def test_each_metric_counts_its_answers(metric, got, expected, counts):
    found = score(metric, got, expected)
    assert (found.same, found.answers) == counts


@pytest.mark.parametrize(
    ("last", "first", "metric"),
    [
        ("softmax(x)", [[0.2, 0.8]], "argmax"),
        ("softmax(x, axis=1)", [[[0.2, 0.3], [0.8, 0.7]]], "argmax:1"),
        ("matmul(x, x)", [[1.0, 2], [3, 4]], "argmax"),
        ("sigmoid(x)", [[[[0.2, 0.8]]]], "mask"),
        ("sigmoid(x)", [[0.2]], "mask"),
        ("sigmoid(x)", [[0.2], [0.4]], "order"),
        ("sigmoid(x)", [[0.2] * 20], "order"),
        ("relu(x)", [3.0, 4], "order"),
        ("divide(x, x)", [[0.6, -0.8]], "cosine"),
        ("relu(x)", [[3.0]], "value"),
        ("argmax(x, as_dtype='int64')", [3], "value"),
    ],
)
def test_the_metric_is_inferred_from_the_output(last, first, metric):
    first = np.array(first)
    program = program_of(f"x = feed({list(first.shape)})\ny = {last}\nz = scale(y)\nfetch(z)")
    assert list(map(str, OutputScorer(program, [first], ()).metrics)) == [metric]


@pytest.mark.parametrize(
    ("metric", "got", "expected"),
    [
        ("argmax", [[0.4, 0.6]] * 2, [[0.51, 0.49], [0.6, 0.4]]),
        ("argmax", [[0.0, 1, -1e9]] * 3, [[5.01, 5, -1e9], [6, 5, -1e9], [5, 6, -1e9]]),
        ("ctc", [[[0.4, 0.6]]] * 2, [[[0.51, 0.49]], [[0.6, 0.4]]]),
        ("mask", [0.4, 0.4], [0.51, 0.6]),
        ("order", [1.0, 1, 3, 2], [1.0, 1.001, 2, 3]),
        # However close two probabilities are, their odds may be far apart.
        ("order", [0.1, 0.1, 1, 1], [0.1, 0.10001, 0.9999, 0.99999]),
        ("boxes", BOXES[:1], BOXES),
    ],
)
def test_a_near_tie_is_told_from_a_clear_change(metric, got, expected):
    found = score(metric, got, expected)
    assert (found.changed, found.near_ties) == (2, 1)


@pytest.mark.parametrize(("pixel", "passes"), [(2e-7, True), (0.01, False)])
def test_an_empty_map_is_not_judged_by_its_last_digits(pixel, passes):
    empty = np.full((1, 1, 8, 8), 1e-7)
    program = program_of("x = feed([1, 1, 8, 8])\ny = sigmoid(x)\nfetch(y)")
    scores = OutputScorer(program, [empty], ()).score([np.where(np.eye(8), pixel, empty)], [empty])
    assert (scores.error < 1e-2) == passes


def test_a_long_ranking_is_judged_by_a_sample_of_its_pairs():
    scores = np.arange(20_000.0)
    found = score("order", np.minimum(scores, 10_000), scores)
    assert found.answers < 2**21
    assert found.agreement == pytest.approx(0.75, abs=0.01)


IMAGE = "x = feed([1, 3, 4, 8])\nh = reshape(x, shape=[1, 8, 12], as_shape=[1, 8, 12])"
SOUND = "h = feed([1, 8, 12])"
TOKENS = "x = feed([1, 8], 'int64')\nt = weight([9, 12])\nh = embedding(x, t, as_shape=[1, 8, 12])"


@pytest.mark.parametrize("last", ["softmax(l)", "assign(l)"])
@pytest.mark.parametrize(
    ("start", "tops", "metric"),
    [
        (IMAGE, range(1, 9), "ctc"),
        (IMAGE, [11, 11, 3, 11, 4, 11, 11, 0], "ctc:-1"),
        (SOUND, [0, 0, 3, 0, 4, 4, 0, 0], "ctc"),
        (SOUND, range(1, 9), "argmax"),
        (TOKENS, [0, 0, 3, 0, 4, 4, 0, 0], "argmax"),
    ],
)
def test_a_recogniser_is_judged_by_its_lines(start, tops, metric, last):
    program = program_of(f"{start}\nw = weight([12, 12])\nl = matmul(h, w)\ny = {last}\nfetch(y)")
    first = 0.5 * np.eye(12)[None, list(tops)]
    assert list(map(str, OutputScorer(program, [first], ()).metrics)) == [metric]


def test_a_click_model_s_two_chances_are_judged_by_their_order():
    text = "x = feed([2], 'int64')\nt = weight([9, 2])\nh = embedding(x, t, as_shape=[2, 2])"
    program = program_of(f"{text}\ny = softmax(h)\nfetch(y)")
    first = np.array([[0.9, 0.1], [0.8, 0.2]])
    assert list(map(str, OutputScorer(program, [first], ()).metrics)) == ["order:0"]


def test_a_metric_goes_to_the_outputs_that_it_fits_or_names():
    def chosen(*given):
        scorer = OutputScorer(program_of(NMS), detected(BOXES, [0, 1]), metric_choices(given))
        return list(map(str, scorer.metrics))

    assert chosen("2=mask", "boxes:0.9") == ["boxes:0.9", "value", "mask"]
    with pytest.raises(InputError, match="does not fit the output count"):
        chosen("count=boxes")
    with pytest.raises(InputError, match="Did you mean boxes"):
        chosen("boxs=value")


@pytest.mark.parametrize("text", ["argmx", "mask:x", "mask:nan", "boxes:2", "argmax:1.5", ""])
def test_a_bad_metric_is_refused(text):
    with pytest.raises(InputError, match="not a valid metric"):
        metric_choices(text)


def test_the_users_function_gives_answers_or_judges_them(tmp_path):
    (file := tmp_path / "m.py").write_text(
        "def signs(output): return [str(x > 0) for x in output]\n"
        "def larger(original, converted): return converted > original\n"
        "def wrong(original, converted): return 7\n"
    )
    assert score(f"{file}:signs", [1.0, -1, 5], [2.0, 1, 1]).agreement == 2 / 3
    assert score(f"{file}:larger", [1.0, -1, 5], [2.0, 1, 1]).agreement == 1 / 3
    with pytest.raises(InputError, match="returned 7"):
        score(f"{file}:wrong", [1.0], [1.0])


def test_detections_may_change_places_in_every_output():
    scores = detector_scores(detected(BOXES, [2, 1, 0]), detected(BOXES, [0, 1, 2]))
    assert (scores.error, scores.agreement) == (0, 1)


@pytest.mark.parametrize(("confidence", "passes"), [(0.8, False), (0.005, True)])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_box_that_only_one_run_finds_is_wrong_by_its_score(confidence, passes, is_new):
    rows = np.vstack([BOXES, np.array([1, confidence, 20, 20, 40, 40], "f")])
    runs = detected(rows, [0, 1, 2]), detected(rows, [0, 3, 1, 2])
    scores = detector_scores(*(runs[::-1] if is_new else runs))
    assert (scores.error < 1e-2, scores.agreement) == (passes, 0.75)


def test_no_box_at_all_is_an_answer_too():
    nothing = [np.full((1, 1), -1, "f"), *detected(BOXES, [])[1:]]
    assert detector_scores(nothing, nothing).error == 0
    for runs in ((nothing, detected(BOXES, [0])), (detected(BOXES, [0]), nothing)):
        assert detector_scores(*runs).agreement == 0
        assert detector_scores(*runs).error > 0.5
