"""One party's rows by their ids, and those of them that all parties have as a source of batches."""

import hashlib
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..formats.tensors import Array
from .epoch_schedule import Batching
from .position import Position
from .ranges import Ranges
from .readers import BLOCK_BYTES, Block, DataFile
from .samples import Samples
from .schema import keys_in
from .sources import Files
from .stream import too_many_bad_lines
from .unread_files import continued

# A shuffle's windows follow from a sample's size, and must be the same for all parties.
_SAMPLE_BYTES = 64


@dataclass(frozen=True)
class PartyRows:
    """All the good rows of some files, in memory. `keys` has each one's id, or its hash."""

    files: Files
    samples: Samples
    keys: Array
    # Each one's place among all the files' rows, bad ones included.
    numbers: Array

    @classmethod
    def read(cls, files: Files, column: str) -> "PartyRows":
        parts, numbers, first, bad_lines = [], [], 0, 0
        for file in files.files.values():
            for block in file.blocks(Ranges.of([(0, file.rows)])):
                for _, fault in sorted(block.faults.items()):
                    if (bad_lines := bad_lines + 1) > files.options.max_bad_lines:
                        raise too_many_bad_lines(fault, files.options.max_bad_lines)
                good = block.take(np.setdiff1d(np.arange(len(block.numbers)), list(block.faults)))
                parts.append(good.samples)
                numbers.append(first + good.numbers)
            first += file.rows
        samples = Samples.joined(parts)
        ids = keys_in(samples.columns, column) if column in samples.columns else None
        if not ids or ids.values.size != len(ids) or ids.values.dtype.kind not in "iu":
            cause = f"--id-column {column} does not give one whole number or text for each row."
            raise InputError(cause, "Name a column that tells the rows apart.")
        rows = cls(files, samples, ids.values.ravel().astype(np.int64), np.concatenate(numbers))
        rows._refuse_repeats(column)
        return rows

    @property
    def bad_lines(self) -> int:
        return self.files.rows - len(self.keys)

    def places_of(self, keys: Array) -> Array:
        order = np.argsort(self.keys)
        return order[np.searchsorted(self.keys, keys, sorter=order)]

    def matched(self, keys: Array, batching: Batching) -> Files:
        """The rows of those keys, in that order, as if they were the one file of `--data`."""
        file = _HeldRows(self.files.paths[0], self.samples.take(self.places_of(keys)), len(keys))
        source = copy(self.files)
        source.files, source.rows, source.batching = {file.digest(): file}, file.rows, batching
        source.sample_bytes = _SAMPLE_BYTES
        source.start = continued(Position(), source.files, source.options)
        return source

    def _refuse_repeats(self, column: str) -> None:
        order = np.argsort(self.keys, kind="stable")
        repeats = np.flatnonzero(np.diff(self.keys[order]) == 0)
        if len(repeats):
            first, second = (self._place(self.numbers[order[repeats[0] + n]]) for n in (0, 1))
            raise InputError(
                f"{first} and {second} have the same {column}, so it is not clear which of them "
                "another party's row belongs to.",
                "Give --id-column a column that has each value once, or remove the repeats.",
            )

    def _place(self, number: int) -> str:
        for file in self.files.files.values():
            if number < file.rows:
                break
            number -= file.rows
        return f"sample {number + 1:,} of {file.path.name}"


class _HeldRows(DataFile):
    def __init__(self, path: Path, samples: Samples, rows: int) -> None:
        self.path, self._samples, self.rows = path, samples, rows
        self.size = sum(column.values.nbytes for column in samples.columns.values())
        self.segments, self.is_seekable, self.probes = np.zeros(1, np.int64), True, ()
        self.whole_feeds = set(samples.whole)

    def digest(self) -> str:
        """What a checkpoint knows them by."""
        digest = hashlib.sha256()
        for _, column in sorted(self._samples.columns.items()):
            digest.update(np.ascontiguousarray(column.values).data)
        return digest.hexdigest()[:20]

    def blocks(self, rows: Ranges) -> Iterator[Block]:
        step = BLOCK_BYTES * self.rows // (self.size + 1) + 1
        for first in range(0, len(rows), step):
            numbers = rows.at(Ranges.of([(first, min(first + step, len(rows)))])).numbers()
            yield Block(numbers, self._samples.take(numbers), {})
