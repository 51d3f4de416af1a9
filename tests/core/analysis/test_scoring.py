import pytest

from ampify.core.analysis.scoring import find_scorings, label_feeds, predictions

from support.text_programs import program_of

START = """
x = feed([-1, 4])
y = feed([-1, 1])
w = weight([4, 1])
a = matmul(x, w)
b = tanh(a)
"""
LOGISTIC = "l = sigmoid_cross_entropy_with_logits(a, y)\n"


@pytest.mark.parametrize(
    ("rest", "scores", "served"),
    [
        (LOGISTIC, [("a", True)], ["a"]),
        (LOGISTIC + "p = sigmoid(a)", [("a", True)], ["p"]),
        (LOGISTIC + "p = sigmoid(b)\nm = auc(p, y)", [("p", False)], ["p"]),
        (LOGISTIC + "k = log_loss(b, y)", [("a", True), ("b", False)], ["a", "b"]),
        ("d = subtract(y, b)\nl = square(d)", [("b", False)], ["b"]),
        (
            "p = sigmoid(a)\nq = scale(p, bias=1e-6)\nk = log(q)\nl = multiply(y, k)",
            [("p", False)],
            ["p"],
        ),
    ],
)
def test_the_score_is_what_auc_reads_or_else_the_loss(rest, scores, served):
    program = program_of(START + rest)
    assert [(s.score.name, s.is_logit) for s in find_scorings(program)] == scores
    assert [value.name for value in predictions(program)] == served
    assert [feed.name for feed in label_feeds(program)] == ["y"]


def test_a_smoothed_label_is_scored_as_it_was_fed():
    program = program_of(START + "z = label_smooth(y)\n" + LOGISTIC.replace("y)", "z)"))
    assert [scoring.label.name for scoring in find_scorings(program)] == ["y"]


def test_a_loss_without_labels_has_no_score():
    assert predictions(program_of(START + "l = square(b)")) == []
