"""The epochs that one run goes through, and where the data stands once it has come some way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .epochs import Assignment, Epoch, Shuffle, shards_for
from .position import Cursor, Position
from .readers import DataFile
from .samples import offsets_of

# Up to this size it costs little that every trainer reads all the data.
_SMALL_BYTES = 2**22


@dataclass(frozen=True)
class Batching:
    size: int
    # A shorter last batch is joined to the one before it.
    smallest: int = 1
    # Whether the program takes no other size, so that a short batch is left out.
    is_fixed: bool = False
    # Whether the trainers take batches in turn, however large the data is.
    always_in_turn: bool = False


@dataclass(frozen=True)
class EpochSchedule:
    """Epochs come by their numbers. So a new file catches up, and is then read with the others."""

    start: Position
    files: Mapping[str, DataFile]
    batching: Batching
    shuffle: Shuffle | None
    trainers: int

    @cached_property
    def _steady_number(self) -> int:
        """From this number on, each epoch is new and has all the files."""
        return max(record.epochs for record in self.start.files)

    @cached_property
    def uneven(self) -> list[tuple[int, Epoch | None]]:
        """The number of each epoch before those, with what is left of it if it was begun."""
        behind = range(min(record.epochs for record in self.start.files), self._steady_number)
        begun = [(epoch.number, epoch) for epoch in self.start.unfinished]
        return sorted([*begun, *((number, None) for number in behind)], key=lambda pair: pair[0])

    def number(self, index: int) -> int:
        if index < len(self.uneven):
            return self.uneven[index][0]
        return self._steady_number + index - len(self.uneven)

    def epoch(self, index: int) -> Epoch:
        number, begun = (
            self.uneven[index] if index < len(self.uneven) else (self.number(index), None)
        )
        if begun:
            return begun.reassigned(self._assignment([key for key in begun.files if key]))
        keys = tuple(record.key for record in self.start.files if record.epochs <= number)
        rows = tuple(self.files[key].rows for key in keys)
        assignment, everything = self._assignment(keys), ((0, sum(rows)),)
        shards: tuple[tuple[tuple[int, int], ...], ...] = (everything,)
        if not assignment.in_turn:
            firsts = offsets_of(np.array(rows))
            segments = [
                first + self.files[k].segments for first, k in zip(firsts, keys, strict=False)
            ]
            quotas = assignment.quotas(sum(rows), number)
            shards = shards_for(quotas, np.concatenate(segments), self.shuffle is not None)
        return Epoch(number, keys, rows, shards, self.shuffle, everything, assignment)

    def _assignment(self, keys: Sequence[str]) -> Assignment:
        files, batching = [self.files[key] for key in keys], self.batching
        # Nobody can read just a part of one gzipped file, but each can shuffle just its own part.
        is_one_piece = len(files) == len(files[0].segments) == 1
        is_one_piece &= files[0].is_seekable or self.shuffle is None
        is_small = sum(file.size for file in files) <= _SMALL_BYTES
        in_turn = is_small or is_one_piece or self.trainers == 1 or batching.always_in_turn
        return Assignment(batching.size, batching.smallest, in_turn, (0,) * self.trainers)

    def steps(self, epochs: int) -> int:
        """How many batches the busiest trainer has before that epoch, if no line is bad."""
        counts, index = np.zeros(self.trainers, np.int64), 0
        while self.number(index) < epochs:
            epoch = self.epoch(index)
            for rank, left in enumerate(epoch.counts_left()):
                is_fixed = self.batching.is_fixed
                counts[rank] += (
                    left // self.batching.size if is_fixed else epoch.assignment.batch_count(left)
                )
            index += 1
        return int(counts.max())

    def position(self, cursors: Sequence[Cursor]) -> Position:
        finished = min(cursor.epochs for cursor in cursors)
        begun = max(cursor.epochs + (cursor.samples > 0) for cursor in cursors)
        advanced = (self._advanced(index, cursors) for index in range(finished, begun))
        smallest = self.batching.size if self.batching.is_fixed else 1
        unfinished = [epoch for epoch in advanced if max(epoch.counts_left()) >= smallest]
        unfinished += [epoch for _, epoch in self.uneven[begun:] if epoch]
        planned = (
            i for i in reversed(range(begun)) if i >= len(self.uneven) or not self.uneven[i][1]
        )
        epochs = next((self.number(index) + 1 for index in planned), 0)
        return replace(
            self.start,
            files=tuple(replace(r, epochs=max(r.epochs, epochs)) for r in self.start.files),
            unfinished=tuple(unfinished),
            bad_lines=self.start.bad_lines + sum(cursor.bad_lines for cursor in cursors),
        )

    def _advanced(self, index: int, cursors: Sequence[Cursor]) -> Epoch:
        epoch = self.epoch(index)
        counts = epoch.counts_left()
        for rank, cursor in enumerate(cursors):
            if cursor.epochs <= index:
                counts[rank] = cursor.samples if cursor.epochs == index else 0
        return epoch.advanced(counts)
