"""A reader for each format of training data. All but `npz` need pyarrow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...formats.tensors import Array
from ..position import FileRecord
from ..ranges import Ranges
from ..samples import Samples, offsets_of

# About how much is parsed at once.
BLOCK_BYTES = 2**21
# The rows by whose checksums a changed file is known again. Checkpoints depend on this list.
PROBED_ROWS = sorted({0, *(2**n for n in range(48)), *(3 * 2**n for n in range(47))})
_TO_HASH = "to read text as ids, convert the model with"


def hashing_advice(feed: str) -> str:
    return f"{_TO_HASH} --feature {feed}=hash"


def is_text_among_ids(fault: str) -> bool:
    """Whether it has the `hashing_advice`. To skip such lines could drop most of a raw log."""
    return _TO_HASH in fault


class Faults(dict[int, str]):
    """What is wrong with each bad row. The first cause found is the one that is kept."""

    def add(self, rows: Array, cause: Callable[[int], str]) -> None:
        """`cause` describes the fault of `rows[n]`, given `n`."""
        distinct, places = np.unique(rows, return_index=True)
        for row, place in zip(distinct.tolist(), places.tolist(), strict=True):
            if row not in self:
                self[row] = cause(place)

    def located(self, path: Path, unit: str, numbers: Array) -> dict[int, str]:
        """With the line or row by which the file knows each."""
        return {row: f"{path}, {unit} {numbers[row]}: {cause}" for row, cause in self.items()}


@dataclass(frozen=True)
class Block:
    """Parsed samples, and their rising `numbers`. A row that has a fault holds anything."""

    numbers: Array
    samples: Samples
    faults: dict[int, str]

    @staticmethod
    def joined(blocks: Sequence["Block"]) -> "Block":
        firsts = offsets_of(np.array([len(block.numbers) for block in blocks])).tolist()
        return Block(
            np.concatenate([block.numbers for block in blocks]),
            Samples.joined([block.samples for block in blocks]),
            {
                first + row: cause
                for first, block in zip(firsts, blocks, strict=False)
                for row, cause in block.faults.items()
            },
        )

    def take(self, rows: Array) -> "Block":
        bad = np.flatnonzero(np.isin(rows, list(self.faults))).tolist() if self.faults else []
        faults = {place: self.faults[int(rows[place])] for place in bad}
        return Block(self.numbers[rows], self.samples.take(rows), faults)


class DataFile(ABC):
    """A file whose samples are counted, so that any of them can be read by its number."""

    path: Path
    rows: int
    # Its bytes once it is unpacked.
    size: int
    # The rows at which reading can begin, with nothing before them to unpack.
    segments: Array
    # Whether it is cheap to read a few rows from all over it.
    is_seekable: bool
    # The checksums of the first of `PROBED_ROWS`, and of a row near its end.
    probes: tuple[int, ...]
    last_probe: int = 0
    # The feeds for which it has one tensor for every step, such as a rate.
    whole_feeds: Collection[str] = ()
    # The Arrow type of each kept column, in a format that has types.
    kept_types: Mapping[str, object] = {}

    @abstractmethod
    def blocks(self, rows: Ranges) -> Iterator[Block]:
        """Those rows, which rise."""

    def has_probe(self, record: FileRecord) -> bool:
        """Whether, as far as can be told, it still has the end that it had then."""
        return True

    def changed(self) -> InputError:
        return InputError(
            f"{self.path} has changed since the job began.",
            "Leave the data as it is while a job reads it, and run the job again.",
        )
