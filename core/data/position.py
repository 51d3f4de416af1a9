"""Which trainer takes which sample, and how far each has come.

An epoch is one sequence of samples, whatever the number of trainers. It is dealt out a batch at a
time, so a count for each trainer says exactly which samples are used up. Under another batch size
or number of trainers, what is left is dealt out anew.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..formats.tensors import Array
from .feeds import Feeds

_ALL = np.iinfo(np.int64).max
_MOST_BATCH = 2**40


@dataclass(frozen=True)
class Mark:
    """How far one trainer has come. `samples` counts those of this epoch, bad lines included."""

    epoch: int = 0
    samples: int = 0
    bad_lines: int = 0
    last_bad_line: str = ""
    # Where a trainer has files of its own: their digest.
    identity: str = ""


@dataclass(frozen=True)
class Deal:
    """One way to deal the samples out, with a mark for each trainer."""

    batch_size: int
    marks: tuple[Mark, ...]

    def owners(self, epoch: int, numbers: Array) -> Array:
        # Each epoch begins with the next trainer, so that none always gets the odd batch.
        owners: Array = (numbers // self.batch_size + epoch) % len(self.marks)
        return owners

    def unused(self, epoch: int, numbers: Array) -> Array:
        used = [_ALL if m.epoch > epoch else m.samples * (m.epoch == epoch) for m in self.marks]
        rounds, within = numbers // (self.batch_size * len(self.marks)), numbers % self.batch_size
        turns = rounds * self.batch_size + within
        unused: Array = turns >= np.array(used)[self.owners(epoch, numbers)]
        return unused


@dataclass(frozen=True)
class Position:
    """What a checkpoint keeps of its data. Each deal shares out what the ones before it left."""

    # A digest of the data, which tells it from another day's.
    identity: str = ""
    # The seed of the order, or None for the files' own.
    shuffle: int | None = None
    deals: tuple[Deal, ...] = ()

    def dealt(self, batch_size: int, trainers: int) -> "Position":
        """This position, with a last deal for that layout."""
        if self.deals and self._last_layout() == (batch_size, trainers):
            return self
        return replace(self, deals=(*self.deals, Deal(batch_size, (Mark(self.epoch),) * trainers)))

    def advanced(self, batch_size: int, marks: Sequence[Mark]) -> "Position":
        """Where the data stands once the trainers that began here have reached `marks`."""
        earlier = self.dealt(batch_size, len(marks)).deals[:-1]
        return replace(self, deals=(*earlier, Deal(batch_size, tuple(marks))))

    @property
    def is_sound(self) -> bool:
        """Whether one that was read from a file can be dealt on."""
        counts = (n for mark in self.marks for n in (mark.epoch, mark.samples, mark.bad_lines))
        deals = all(deal.marks and 0 < deal.batch_size <= _MOST_BATCH for deal in self.deals)
        return deals and all(0 <= n <= _ALL for n in (*counts, self.shuffle or 0))

    @property
    def epoch(self) -> int:
        """The first epoch with samples left."""
        return min(mark.epoch for mark in self.deals[-1].marks) if self.deals else 0

    @property
    def marks(self) -> list[Mark]:
        return [mark for deal in self.deals for mark in deal.marks]

    @property
    def bad_lines(self) -> int:
        return sum(mark.bad_lines for mark in self.marks)

    def _last_layout(self) -> tuple[int, int]:
        return self.deals[-1].batch_size, len(self.deals[-1].marks)


class Share:
    """Picks one trainer's unused samples of an epoch, as the samples come by."""

    def __init__(self, position: Position, epoch: int, rank: int) -> None:
        self._deals, self._epoch, self._rank = position.deals, epoch, rank
        self._seen = [0] * len(position.deals)

    def among_next(self, count: int) -> Array:
        places = np.arange(count)
        for depth, deal in enumerate(self._deals):
            numbers = np.arange(self._seen[depth], self._seen[depth] + len(places))
            self._seen[depth] += len(places)
            kept = deal.unused(self._epoch, numbers)
            if depth == len(self._deals) - 1:
                kept &= deal.owners(self._epoch, numbers) == self._rank
            places = places[kept]
        return places


class Reading(Iterator[Feeds]):
    """One trainer's batches. `mark` is the place behind the last one that was handed out."""

    def __init__(self, mark: Mark, marked: Iterator[tuple[Feeds | None, Mark]]) -> None:
        self.mark, self._marked = mark, marked

    def __next__(self) -> Feeds:
        batch = None
        while batch is None:
            batch, self.mark = next(self._marked)
        return batch
