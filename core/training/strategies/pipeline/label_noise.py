"""Hides the labels in the gradients that their owner sends, and measures what is left of them.

A row's gradient points one way for a positive label and the other way for a negative one, and is
longer for the rarer class. After Marvell (Li et al., ICLR 2022), each row gets Gaussian noise that
lies where the batch's gradients do, and shorter rows get more, so that lengths tell nothing either.
"""

import math
import os
from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np

from ....formats.arrays import Lod, values_of
from ....formats.tensors import Array

# At strength 1 the noise's deviation is this many times the distance between the classes' means.
_DEVIATIONS = 2.05
# How much of the running means a batch leaves.
_DECAY = 0.9
_MOST_TASKS = 32
# With fewer rows of a class, its AUC is mostly chance.
_FEWEST_ROWS = 30
# Noise along fewer rows' directions would show those, and so the classes among the rows.
_FEWEST_DIRECTIONS = 32
# The noise doubles where the measured leak is surely this much above what was aimed at.
_EXCESS_THAT_DOUBLES = 0.03


class LabelNoise:
    """For the gradients that go to one party. With a `strength` of 0 it only measures."""

    def __init__(self, strength: float) -> None:
        self._deviations = _DEVIATIONS * strength
        self._tasks: dict[tuple[str, int], _Task] = {}
        # The latest rows' directions, each of length 1.
        self._latest = np.zeros((0, 0))

    def leak(self) -> float | None:
        """The worst AUC of a label by length or direction. None if there were no two classes."""
        measured = [task for task in self._tasks.values() if task.pairs]
        ample = [task for task in measured if task.rarer_rows >= _FEWEST_ROWS]
        return max((task.leak() for task in ample or measured), default=None)

    def protected(
        self,
        gradients: Mapping[str, Array | Lod],
        labels: Mapping[str, Array | Lod],
        samples: int,
        unit: float,
    ) -> dict[str, Array | Lod]:
        """What to send in their place. They are `unit` times those of a sample's own loss."""
        arrays = {name: values_of(tensor) for name, tensor in gradients.items()}
        by_sample = [name for name, array in arrays.items() if array.shape[:1] == (samples,)]
        sent = self._rows(
            {name: arrays[name] for name in by_sample}, _classes(labels, samples), unit
        )
        for name in (name for name in arrays if name not in sent):
            # Its rows are no samples, such as a sequence's items, so their labels are not known.
            alone = LabelNoise(self._deviations / _DEVIATIONS)
            sent |= alone._rows({name: np.atleast_1d(arrays[name])}, {}, unit)
        return {name: _like(gradients[name], sent[name]) for name in gradients}

    def _rows(
        self, arrays: dict[str, Array], classes: dict[tuple[str, int], Array], unit: float
    ) -> dict[str, Array]:
        if not all(array.size for array in arrays.values()) or not arrays:
            return arrays
        columns = [array.reshape(len(array), -1) for array in arrays.values()]
        clean = np.concatenate(columns, axis=1, dtype=np.float64, casting="unsafe") / unit
        if not np.isfinite(clean).all():
            # The step is skipped, and which rows overflowed would tell of their labels.
            return {name: np.full_like(array, np.nan) for name, array in arrays.items()}
        tasks = [(self._tasks.setdefault(key, _Task()), own) for key, own in classes.items()]
        for task, is_positive in tasks:
            task.follow(clean, is_positive)
        sent = clean + self._noise(clean, tasks) if self._deviations else clean
        for task, is_positive in tasks:
            task.attack(clean, sent, is_positive)
        if not self._deviations:
            return arrays
        edges = np.cumsum([column.shape[1] for column in columns[:-1]], dtype=int)
        return dict(zip(arrays, np.split(sent * unit, edges, axis=1), strict=True))

    def _noise(self, clean: Array, tasks: Sequence[tuple["_Task", Array]]) -> Array:
        lengths = np.linalg.norm(clean, axis=1)
        # The rows' directions, with each class weighing the same however rare it is.
        weights = sum((_balanced(own) for _, own in tasks), np.full(len(clean), 1 / len(clean)))
        directions = self._directions(clean / np.maximum(lengths, 1e-300)[:, None], weights)
        if not directions.any():
            directions = np.eye(clean.shape[1])
        shape = np.asarray(np.linalg.qr(directions, mode="r")) / np.linalg.norm(directions)
        # Where the labels are not known, the longest row may be a rare class.
        apart = max(2 * lengths.mean(), lengths.max())
        needed = [task.power(shape) for task, _ in tasks] or [apart**2]
        power = max(needed) * (self._deviations * self._boost()) ** 2
        longest = max((task.longest() for task, _ in tasks), default=lengths.max())
        deviations = np.sqrt(power + np.maximum(longest**2 - lengths**2, 0))
        noise: Array = deviations[:, None] * (_secret_normal(len(clean), len(shape)) @ shape)
        return noise

    def _directions(self, units: Array, weights: Array) -> Array:
        """Those of the batch's rows. A small batch is filled up with the rows before it."""
        if self._latest.shape[1] != units.shape[1]:
            self._latest = units[:0]
        earlier = self._latest[: max(_FEWEST_DIRECTIONS - len(units), 0)]
        self._latest = np.concatenate([units[:_FEWEST_DIRECTIONS], earlier])
        own = units * np.sqrt(weights)[:, None]
        return np.concatenate([own, earlier * np.sqrt(weights.mean())])

    def _boost(self) -> float:
        """More noise, where a model leaks in a way that the means do not show."""
        aim = NormalDist().cdf(1 / (self._deviations * math.sqrt(2)))
        measured = (task for task in self._tasks.values() if task.rarer_rows >= _FEWEST_ROWS)
        # Less the AUC's standard error.
        sure = max((t.leak() - 1 / math.sqrt(12 * t.rarer_rows) for t in measured), default=aim)
        return 1 + min(max(sure - aim, 0) / _EXCESS_THAT_DOUBLES, 3)


class _Task:
    """One question about the label, with running sums for the negative and the positive rows."""

    def __init__(self) -> None:
        self._counts, self._lengths = np.zeros(2), np.zeros(2)
        self._sums, self._summed = np.zeros((2, 0)), np.zeros(2)
        # Of all pairs of a positive and a negative row in one batch: in how many the positive one
        # was longer, and lay more in the positive direction.
        self._won, self.pairs, self._rows = np.zeros(2), 0, np.zeros(2)

    @property
    def rarer_rows(self) -> float:
        return float(self._rows.min())

    def leak(self) -> float:
        if not self.pairs:
            return 0.5
        return 0.5 + float(np.abs(self._won / self.pairs - 0.5).max())

    def follow(self, clean: Array, is_positive: Array) -> None:
        members = np.stack([~is_positive, is_positive]).astype(np.float64)
        if self._sums.shape[1] != clean.shape[1]:  # a padded sequence has another length
            self._sums = np.zeros((2, clean.shape[1]))
            self._summed = np.zeros(2)
        self._counts = _DECAY * self._counts + members.sum(axis=1)
        self._lengths = _DECAY * self._lengths + members @ np.linalg.norm(clean, axis=1)
        self._summed = _DECAY * self._summed + members.sum(axis=1)
        self._sums = _DECAY * self._sums + members @ clean

    def longest(self) -> float:
        return float(self._mean_lengths().max())

    def power(self, shape: Array) -> float:
        """The variance that noise of this shape needs to be as large as the classes are apart."""
        means = self._sums / np.maximum(self._summed, 1e-300)[:, None]
        apart = means[1] - means[0]
        along = np.linalg.norm(shape @ apart) ** 2
        # A class that this batch lacks may lie where the noise does not. Then no row needs it.
        share = max(along / max(apart @ apart, 1e-300), 1 / len(shape))
        return max(float(apart @ apart / share), float(self._mean_lengths().sum()) ** 2)

    def attack(self, clean: Array, sent: Array, is_positive: Array) -> None:
        """The attacker knows the label and the clean gradient of every row but the one in hand."""
        positives = int(is_positive.sum())
        if not 0 < positives < len(clean):
            return
        own = is_positive.astype(int)
        others = np.maximum(self._summed[own] - 1, 1e-9)[:, None]
        same = (self._sums[own] - clean) / others * (others > 1e-6)
        opposite = self._sums[1 - own] / self._summed[1 - own][:, None]
        toward_positive = np.where(is_positive[:, None], same - opposite, opposite - same)
        lengths = np.linalg.norm(sent, axis=1)
        norms = np.maximum(lengths * np.linalg.norm(toward_positive, axis=1), 1e-300)
        cosines = np.einsum("ij,ij->i", sent, toward_positive) / norms
        self._won += [_pairs_won(scores, is_positive) for scores in (lengths, cosines)]
        self.pairs += positives * (len(clean) - positives)
        self._rows += [len(clean) - positives, positives]

    def _mean_lengths(self) -> Array:
        """A class that has not been seen is taken to be like the other."""
        overall = self._lengths.sum() / self._counts.sum()
        is_seen = self._counts > 1e-30
        return np.where(is_seen, self._lengths / np.maximum(self._counts, 1e-30), overall)


def _classes(labels: Mapping[str, Array | Lod], samples: int) -> dict[tuple[str, int], Array]:
    """Which rows are positive: for each column of 0 and 1, each class, or a number's upper half."""
    found: dict[tuple[str, int], Array] = {}
    for name, tensor in labels.items():
        values = values_of(tensor)
        if values.shape[:1] != (samples,) or not values.size:
            continue
        columns = values.reshape(samples, -1).astype(np.float64).T
        if values.dtype.kind in "iu" and len(columns) == 1:
            present = np.unique(columns[0][columns[0] > 1]).astype(int).tolist()
            found |= {(name, n): columns[0] == n for n in (1, *present) if n < _MOST_TASKS}
            continue
        for number, column in enumerate(columns[:_MOST_TASKS]):
            is_share = column.min() >= 0 and column.max() <= 1
            found[name, number] = column > (0.5 if is_share else np.median(column))
    return found


def _balanced(is_positive: Array) -> Array:
    sizes = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
    weights: Array = 1 / sizes
    return weights


def _pairs_won(scores: Array, is_positive: Array) -> float:
    negative, positive = np.sort(scores[~is_positive]), scores[is_positive]
    below = negative.searchsorted(positive, "left") + negative.searchsorted(positive, "right")
    return float(below.sum()) / 2


def _secret_normal(rows: int, columns: int) -> Array:
    """Straight from the operating system: a seeded generator's state can be worked out."""
    words = np.frombuffer(os.urandom(8 * rows * columns), np.uint32).reshape(2, rows, columns)
    radius, angle = (words + 0.5) / 2**32
    normal: Array = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
    return normal


def _like(tensor: Array | Lod, values: Array) -> Array | Lod:
    values = values.reshape(values_of(tensor).shape)
    return tensor._replace(values=values) if isinstance(tensor, Lod) else values
