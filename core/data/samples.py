"""Samples in columns, and the batches that they become."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..formats.arrays import Lod
from ..formats.tensors import Array
from .feeds import Feeds


def offsets_of(counts: Array) -> Array:
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def run_sums(numbers: Array, lengths: Array) -> Array:
    """The sum of each run of `lengths[n]` numbers."""
    return np.diff(offsets_of(numbers)[offsets_of(lengths)])


def spans(starts: Array, counts: Array) -> Array:
    """`counts[n]` numbers from each `starts[n]` up, one run after another."""
    offsets = offsets_of(counts)
    found: Array = np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])
    return found


@dataclass(slots=True)
class FeedColumn:
    """One feed's values. With `levels` of offsets, outermost first, a sample is a sequence."""

    values: Array
    levels: tuple[Array, ...] = ()
    # What a batch fills its sequences up with. With None, it carries their offsets instead.
    padding: float | None = None

    @staticmethod
    def of(tensor: Array | Lod) -> "FeedColumn":
        if isinstance(tensor, Lod):
            return FeedColumn(tensor.values, tuple(map(np.array, tensor.offsets)))
        return FeedColumn(tensor)

    @staticmethod
    def joined(columns: Sequence["FeedColumn"]) -> "FeedColumn":
        by_level = zip(*(column.levels for column in columns), strict=True)
        levels = (offsets_of(np.concatenate([np.diff(o) for o in level])) for level in by_level)
        values = np.concatenate([column.values for column in columns])
        return FeedColumn(values, tuple(levels), columns[0].padding)

    def __len__(self) -> int:
        return len(self.levels[0]) - 1 if self.levels else len(self.values)

    def take(self, rows: Array) -> "FeedColumn":
        levels = []
        for offsets in self.levels:
            counts = offsets[rows + 1] - offsets[rows]
            levels.append(offsets_of(counts))
            rows = spans(offsets[rows], counts)
        return FeedColumn(self.values.take(rows, axis=0), tuple(levels), self.padding)

    def slice(self, start: int, stop: int) -> "FeedColumn":
        levels = []
        for offsets in self.levels:
            levels.append(offsets[start : stop + 1] - offsets[start])
            start, stop = offsets[start], offsets[stop]
        return FeedColumn(self.values[start:stop], tuple(levels), self.padding)

    def tensor(self) -> Array | Lod:
        if not self.levels:
            return self.values
        if self.padding is None:
            return Lod(self.values, tuple(tuple(level.tolist()) for level in self.levels))
        counts = np.diff(self.levels[0])
        shape = len(counts), counts.max(), *self.values.shape[1:]
        padded = np.full(shape, self.padding, self.values.dtype)
        padded[np.arange(counts.max()) < counts[:, None]] = self.values
        return padded


@dataclass(frozen=True)
class Samples:
    columns: dict[str, FeedColumn]
    # Tensors that belong to no sample and go into every batch, such as a rate.
    whole: Feeds

    @staticmethod
    def joined(parts: Sequence["Samples"]) -> "Samples":
        if len(parts) == 1:
            return parts[0]
        columns = {
            n: FeedColumn.joined([part.columns[n] for part in parts]) for n in parts[0].columns
        }
        return Samples(columns, parts[-1].whole)

    def take(self, rows: Array) -> "Samples":
        return Samples({name: c.take(rows) for name, c in self.columns.items()}, self.whole)

    def slice(self, start: int, stop: int) -> "Samples":
        return Samples({name: c.slice(start, stop) for name, c in self.columns.items()}, self.whole)

    def batch(self) -> Feeds:
        return {name: column.tensor() for name, column in self.columns.items()} | self.whole
