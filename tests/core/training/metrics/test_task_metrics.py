import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ampify.core.training.metrics.task_metrics import SampleScores, TaskMetrics, group_auc


def pairwise_auc(scores, labels):
    differences = scores[labels][:, None] - scores[~labels]
    return np.mean((differences > 0) + (differences == 0) / 2)


@given(st.lists(st.tuples(st.integers(-2, 2), st.integers(0, 3), st.booleans()), min_size=1))
def test_the_group_auc_is_the_groups_aucs_weighted_by_their_samples(samples):
    groups, scores, labels = map(np.array, zip(*samples, strict=True))
    members = (groups == group for group in set(groups))
    mixed = [own for own in members if 0 < labels[own].sum() < own.sum()]
    expected = None
    if mixed:
        aucs = [pairwise_auc(scores[own], labels[own]) for own in mixed]
        expected = pytest.approx(np.average(aucs, weights=[own.sum() for own in mixed]))
    assert group_auc(groups, scores.astype(np.float32), labels) == expected


@pytest.mark.parametrize("is_logit", [False, True])
def test_logits_and_probabilities_give_the_same_loss_and_calibration(is_logit):
    chance, labels = np.array([0.2, 0.9, 0.6, 0.3]), np.array([0, 1, 0, 1])
    metrics = TaskMetrics(is_regression=False)
    for part in (slice(0, 1), slice(1, 4)):
        score = np.log(chance / (1 - chance)) if is_logit else chance
        metrics.add(SampleScores.of(score[part], labels[part], is_logit), None)
    loss = -np.log([0.8, 0.9, 0.4, 0.3]).mean()
    expected = {"loss": loss, "auc": 0.75, "calibration": 1.0}
    assert metrics.result() == pytest.approx(expected | dict.fromkeys(("gauc", "rmse", "mae")))


def test_a_label_that_is_a_number_has_errors_and_no_auc():
    metrics = TaskMetrics(is_regression=True)
    metrics.add(SampleScores.of(np.array([1.0, 6.0]), np.array([4.0, 2.0]), False), None)
    expected = {"loss": 12.5, "rmse": 12.5**0.5, "mae": 3.5, "calibration": 7 / 6}
    assert metrics.result() == pytest.approx(expected | {"auc": None, "gauc": None})
