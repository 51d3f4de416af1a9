"""A reader for each format of training data. All but `npz` need pyarrow."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from ...formats.tensors import Array
from ..samples import Samples


class Faults(dict[int, str]):
    """What is wrong with each bad row. The first cause found is the one that is kept."""

    def add(self, rows: Array, cause: Callable[[int], str]) -> None:
        """`cause` describes the fault of `rows[n]`, given `n`."""
        distinct, places = np.unique(rows, return_index=True)
        for row, place in zip(distinct.tolist(), places.tolist(), strict=True):
            if row not in self:
                self[row] = cause(place)


@dataclass(frozen=True)
class SampleBlock:
    """Some samples of one file, not yet parsed, since they may be another trainer's."""

    path: Path
    # What the file calls a sample, and the number by which it knows each.
    unit: str
    numbers: Array
    # Gives a sample for each of these rows, which rise. That of a bad row holds anything.
    parse: Callable[[Array, Faults], Samples]


class Reader(Protocol):
    @property
    def warnings(self) -> Sequence[str]: ...

    def blocks(self, path: Path, size: int) -> Iterator[SampleBlock]:
        """The file's samples, about `size` bytes at a time."""
