import numpy as np
import pytest

from ampify.core.training.metrics.auc import Auc, Ranks, RecentAuc
from ampify.core.training.metrics.task_metrics import SampleScores

from support.exact_auc import exact_auc

SCORES = {
    "spread": lambda signal: signal,
    "untrained": lambda signal: 0.5 + 1e-6 * signal,
    "rare": lambda signal: np.exp(signal - 20),
    "crowd and outliers": lambda signal: np.where(abs(signal) > 1, 10**signal, 1 + 1e-5 * signal),
    "tied": np.round,
    "drifting": lambda signal: signal + np.linspace(0, 3, len(signal)),
}


def by_label(*arrays):
    scores = SampleScores.of(*arrays)
    return scores and scores.by_label()


@pytest.mark.parametrize("rate", [0.5, 0.001])
@pytest.mark.parametrize("kind", SCORES)
def test_it_is_near_the_exact_one_however_the_scores_crowd(kind, rate):
    random = np.random.default_rng(0)
    labels = random.random(200_000) < rate
    scores = SCORES[kind](random.normal(size=len(labels)) + labels).astype(np.float32)
    auc = Auc(size=2**12)
    for batch in np.split(np.arange(len(labels)), 200):
        auc.add(by_label(scores[batch], labels[batch], False))
    assert auc.value() == pytest.approx(exact_auc(scores, labels), abs=1e-3)


def test_a_thousand_times_the_values_take_ten_more_levels():
    ranks = Ranks(size=100)
    for _ in range(1000):
        ranks.add(np.arange(101))
    levels = ranks.levels()
    assert sum(weight * len(values) for weight, values in levels) == 101_000
    assert (len(levels), max(len(values) for _, values in levels) <= 100) == (11, True)


@pytest.mark.parametrize(
    ("score", "label", "is_logit", "expected"),
    [
        ([[0.1], [0.9], [0.5]], [0, 1, 0], False, 1),
        ([[0.9, 0.1], [0.2, 0.8]], [[0], [1]], False, 1),
        ([[0.9, 0.1], [0.2, 0.8]], [[0, 1], [1, 0]], False, 0),
        ([[9, 5], [0, 1]], [0, 1], True, 1),
        ([1, 1], [0, 1], False, 0.5),
        ([1, 2], [1, 1], False, None),
        ([1, 2, 3], [0, 1, 2], False, None),
        ([1, np.nan], [0, 1], False, None),
    ],
)
def test_scores_and_labels_as_programs_have_them(score, label, is_logit, expected):
    auc = Auc()
    auc.add(by_label(np.array(score), np.array(label), is_logit))
    assert auc.value() == expected


def test_the_recent_auc_forgets():
    recent, labels = RecentAuc(), np.arange(1000) % 2
    for scores in [-labels] * 50 + [labels] * 17:
        recent.add(by_label(scores, labels, False))
    assert recent.value(is_due=True) == 1
