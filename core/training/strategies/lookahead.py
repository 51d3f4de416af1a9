"""A trainer's batches, read some steps early, so that it knows which rows it is about to need."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...data.batches import Batch
from ...data.position import Mark, Reading
from ...errors import AmpifyError
from ...formats.arrays import Lod
from ...tables.lookups import Lookups, Needs

_STEPS = 8


class _Read(NamedTuple):
    batch: Batch
    mark: Mark
    # Of each task.
    needs: list[Needs]


class Lookahead(Reading):
    """Its mark, and a fault in the data, come with the batch that is handed out."""

    def __init__(self, batches: Reading, lookups: Sequence[Lookups]) -> None:
        super().__init__(batches.mark, self._handed_out())
        self._batches, self._lookups = batches, lookups
        self._window: deque[_Read] = deque()
        self.taken = 0

    def needs(self) -> list[list[Needs]]:
        """For the batch that was handed out last, and then for those that follow it."""
        return [read.needs for read in self._window]

    def _handed_out(self) -> Iterator[tuple[Batch | None, Mark]]:
        fault = None
        try:
            for batch in self._batches:
                # A generator may fill the same arrays again.
                own = _copied(batch)
                needs = [each.needs(own) for each in self._lookups]
                self._window.append(_Read(own, self._batches.mark, needs))
                yield from self._down_to(_STEPS)
        except AmpifyError as error:
            fault = error
        yield from self._down_to(0)
        if fault:
            raise fault
        yield None, self._batches.mark

    def _down_to(self, count: int) -> Iterator[tuple[Batch, Mark]]:
        while len(self._window) > count:
            self.taken += 1
            yield self._window[0].batch, self._window[0].mark
            self._window.popleft()


def _copied(batch: Batch) -> Batch:
    return {
        name: own._replace(values=own.values.copy()) if isinstance(own, Lod) else own.copy()
        for name, own in batch.items()
    }
