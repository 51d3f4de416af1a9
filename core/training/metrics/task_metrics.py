"""What held-out scores say of one task: its loss, AUC, group AUC, calibration and errors."""

import math
from typing import NamedTuple

import numpy as np

from ...formats.tensors import Array
from ..result import TaskResult
from .auc import Auc, ClassScores

# The held-out AUC is exact up to this many samples of each label.
_EXACT_SAMPLES = 2**22
# A probability is kept this far from 0 and 1, which float32 can reach, so that its loss is finite.
_MARGIN = 1e-7


class SampleScores(NamedTuple):
    """One score and one label for each sample of a batch."""

    score: Array
    label: Array
    is_logit: bool

    @staticmethod
    def of(
        score: Array, label: Array, is_logit: bool, column: int | None = None
    ) -> "SampleScores | None":
        """None unless there is one number for each label. `column` picks one of several tasks."""
        if column is not None:
            score, label = score[..., column], label[..., column]
        elif score.ndim > 1 and score.shape[-1] == 2:
            label = label[..., 1] if label.shape == score.shape else label
            score = score[..., 1] - score[..., 0] if is_logit else score[..., 1]
        if score.size != label.size:
            return None
        return SampleScores(score.ravel().astype(np.float32, copy=False), label.ravel(), is_logit)

    def by_label(self) -> ClassScores | None:
        """None unless every label is 0 or 1."""
        scores = ClassScores(self.score[self.label == 1], self.score[self.label == 0])
        return scores if scores.size == self.score.size else None


class TaskMetrics:
    """Only the group AUC keeps every sample. The rest take a bounded memory."""

    def __init__(self, is_regression: bool) -> None:
        self._is_regression, self._auc = is_regression, Auc(_EXACT_SAMPLES)
        self._is_scored, self._count = True, 0
        self._predictions = self._labels = self._log_loss = self._squared = self._absolute = 0.0
        self._grouped: list[tuple[Array, Array, Array]] = []

    @property
    def is_binary(self) -> bool:
        return self._auc.is_binary

    def add(self, scores: SampleScores | None, groups: Array | None) -> None:
        self._auc.add(scores and scores.by_label())
        if scores is None:
            self._is_scored = False
            return
        score = scores.score.astype(np.float64)
        label = scores.label.astype(np.float64)
        with np.errstate(all="ignore"):
            predicted = 1 / (1 + np.exp(-score)) if scores.is_logit else score
            if not scores.is_logit:
                clipped = np.clip(score, _MARGIN, 1 - _MARGIN)
                score = np.log(clipped) - np.log1p(-clipped)
            self._log_loss += float(np.sum(np.logaddexp(0, score) - label * score))
            self._squared += float(np.square(predicted - label).sum())
            self._absolute += float(np.abs(predicted - label).sum())
        self._count += len(label)
        self._predictions += float(predicted.sum())
        self._labels += float(label.sum())
        if groups is not None and self.is_binary:
            # A sample may have a score for each step of a sequence.
            own = groups.repeat(len(label) // len(groups))
            self._grouped.append((own, scores.score, scores.label == 1))

    def result(self) -> TaskResult:
        if not (self._is_scored and self._count):
            return TaskResult(loss=None, auc=None, gauc=None, calibration=None, rmse=None, mae=None)
        count, has_errors = self._count, self._is_regression or not self.is_binary
        gauc = None
        if self._grouped and self.is_binary:
            gauc = group_auc(*map(np.concatenate, zip(*self._grouped, strict=True)))
        return TaskResult(
            loss=(self._squared if self._is_regression else self._log_loss) / count,
            auc=self._auc.value(),
            gauc=gauc,
            calibration=self._predictions / self._labels if self._labels else None,
            rmse=math.sqrt(self._squared / count) if has_errors else None,
            mae=self._absolute / count if has_errors else None,
        )


def group_auc(groups: Array, scores: Array, is_positive: Array) -> float | None:
    """The groups' AUCs, weighted by their samples. A group with one label has none.

    Each is the Mann-Whitney statistic: it follows from the sum of the positive samples' ranks.
    """
    if np.isnan(scores).any():
        return None
    order = np.lexsort((scores, groups))
    groups, scores, is_positive = groups[order], scores[order], is_positive[order]
    begins_group = np.append(True, groups[1:] != groups[:-1])
    begins_tie = begins_group | np.append(True, scores[1:] != scores[:-1])
    group_starts = np.flatnonzero(begins_group)
    tie_starts = np.flatnonzero(begins_tie)
    sizes, tie_sizes = (
        np.diff(starts, append=len(scores)) for starts in (group_starts, tie_starts)
    )
    # Counted from 1 within its group. Tied scores share the mean of their ranks.
    ranks = (tie_starts + (tie_sizes + 1) / 2).repeat(tie_sizes) - group_starts.repeat(sizes)
    positives = np.add.reduceat(is_positive.astype(np.float64), group_starts)
    pairs = positives * (sizes - positives)
    if not pairs.any():
        return None
    won = np.add.reduceat(ranks * is_positive, group_starts) - positives * (positives + 1) / 2
    has_both = pairs > 0
    return float(np.average(won[has_both] / pairs[has_both], weights=sizes[has_both]))
