"""A long list of numbers, such as a trainer's samples, held as runs of consecutive ones."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..formats.tensors import Array
from .samples import offsets_of, spans

# How a checkpoint stores `Ranges`: the start and the stop of each.
Bounds = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Ranges:
    """The numbers from each of `starts` up to its stop, one range after another."""

    starts: Array
    stops: Array

    @staticmethod
    def of(bounds: Iterable[tuple[int, int]]) -> "Ranges":
        pairs = np.array([pair for pair in bounds if pair[0] < pair[1]], np.int64).reshape(-1, 2)
        return Ranges(pairs[:, 0], pairs[:, 1])

    @staticmethod
    def union(parts: Iterable["Ranges"]) -> "Ranges":
        """Of parts that share no number. The result rises, and has no two ranges that touch."""
        parts = [Ranges.of(()), *parts]
        starts = np.sort(np.concatenate([part.starts for part in parts]))
        stops = np.sort(np.concatenate([part.stops for part in parts]))
        gaps = np.flatnonzero(starts[1:] != stops[:-1])
        return Ranges(np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:]))

    @staticmethod
    def holding(numbers: Array) -> "Ranges":
        return Ranges.union([Ranges(numbers, numbers + 1)])

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.stops - self.starts)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def bounds(self) -> Bounds:
        return tuple(zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    def numbers(self) -> Array:
        return spans(self.starts, self.stops - self.starts)

    def at(self, places: "Ranges") -> "Ranges":
        """The numbers that stand at `places` in this list."""
        offsets = self._offsets
        first = np.searchsorted(offsets, places.starts, "right") - 1
        counts = np.searchsorted(offsets, places.stops) - first
        own = spans(first, counts)
        starts = np.maximum(offsets[own], np.repeat(places.starts, counts))
        stops = np.minimum(offsets[own + 1], np.repeat(places.stops, counts))
        shift = self.starts[own] - offsets[own]
        return Ranges(starts + shift, stops + shift)

    def after(self, count: int) -> "Ranges":
        """Without the first `count` numbers."""
        return self.at(Ranges.of([(count, len(self))]))

    def within(self, start: int, stop: int) -> "Ranges":
        """Of rising numbers, those from `start` up to `stop`, counted from `start`."""
        own = slice(np.searchsorted(self.stops, start, "right"), np.searchsorted(self.starts, stop))
        starts, stops = np.maximum(self.starts[own], start), np.minimum(self.stops[own], stop)
        is_filled = starts < stops
        return Ranges(starts[is_filled] - start, stops[is_filled] - start)

    def count_below(self, limits: Array) -> Array:
        """Of rising numbers, how many lie below each limit."""
        begun = np.searchsorted(self.starts, limits)
        beyond = np.maximum(np.append(0, self.stops)[begun] - limits, 0)
        counts: Array = self._offsets[begun] - beyond
        return counts

    def parts_touched(self, edges: Array) -> Array:
        """Of the parts between each edge and the next, those that hold one of these numbers."""
        return np.flatnonzero(np.diff(self.count_below(edges)))
