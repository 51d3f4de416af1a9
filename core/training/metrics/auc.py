"""The area under the ROC curve, over a stream of any length."""

from collections import deque
from typing import Literal, NamedTuple

import numpy as np

from ...formats.tensors import Array

_LEVEL_SIZE = 2**17
_RECENT_SAMPLES = 2**14
_SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")


class ClassScores(NamedTuple):
    """A batch's scores, by label. Which sample had which label is not kept."""

    positive: Array
    negative: Array

    @property
    def size(self) -> int:
        return len(self.positive) + len(self.negative)


class Ranks:
    """Stands in for any number of values, in a memory that grows with its logarithm.

    A value at level n counts 2^n times. A full level is sorted, and every other value moves up. So
    each level shifts any rank by at most 1/`size` of all the values, however they crowd together,
    which a histogram's fixed bins cannot promise.
    """

    def __init__(self, size: int = _LEVEL_SIZE) -> None:
        self._size = size
        self._levels: list[list[Array]] = []
        self._counts: list[int] = []
        self._halvings = 0

    def add(self, values: Array, level: int = 0) -> None:
        if not len(values):
            return
        if level == len(self._levels):
            self._levels.append([])
            self._counts.append(0)
        self._levels[level].append(values)
        self._counts[level] += len(values)
        if self._counts[level] > self._size:
            held = np.sort(np.concatenate(self._levels[level]))
            odd = self._counts[level] = len(held) % 2
            self._levels[level] = [held[:odd].copy()]
            self._halvings += 1
            self.add(held[odd + self._halvings % 2 :: 2].copy(), level + 1)

    def levels(self) -> list[tuple[float, Array]]:
        """Sorted values, each with what one of them counts."""
        return [(2.0**n, np.sort(np.concatenate(held))) for n, held in enumerate(self._levels)]


class Auc:
    """Exact up to `size` samples of each class. At 131,072 it is within 4e-4 up to 10^12."""

    def __init__(self, size: int = _LEVEL_SIZE) -> None:
        self._positive, self._negative = Ranks(size), Ranks(size)
        self.is_binary = True

    def add(self, scores: ClassScores | None) -> None:
        if scores is None:
            self.is_binary = False
        else:
            self._positive.add(scores.positive)
            self._negative.add(scores.negative)

    def value(self) -> float | None:
        """A tie counts half. None without both classes, or if a score is NaN."""
        won = pairs = 0.0
        negatives = self._negative.levels()
        for weight, positive in self._positive.levels():
            for other, negative in negatives:
                if np.isnan(positive[-1:]).any() or np.isnan(negative[-1:]).any():
                    return None
                below = sum(int(negative.searchsorted(positive, s).sum()) for s in _SIDES)
                won += weight * other * below / 2
                pairs += weight * other * len(positive) * len(negative)
        return won / pairs if pairs and self.is_binary else None


class RecentAuc:
    """Of the last few thousand samples."""

    def __init__(self) -> None:
        self._batches: deque[ClassScores] = deque()
        self._held = self._new = 0
        self._value: float | None = None

    def add(self, scores: ClassScores) -> None:
        self._batches.append(scores)
        self._held += scores.size
        self._new += scores.size
        while self._held - self._batches[0].size >= _RECENT_SAMPLES:
            self._held -= self._batches.popleft().size

    def value(self, is_due: bool) -> float | None:
        """Sorting is the cost, so unless it `is_due`, it waits until half the samples are new."""
        if self._new and (is_due or 2 * self._new >= self._held):
            auc = Auc()
            auc.add(ClassScores(*map(np.concatenate, zip(*self._batches, strict=True))))
            self._value, self._new = auc.value(), 0
        return self._value
