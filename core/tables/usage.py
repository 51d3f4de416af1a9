"""How much and how lately each key of a hash table was seen, for admission and for eviction."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ..formats.tensors import Array
from .draws import Draws
from .key_index import KeyedColumns
from .tallies import counts_shows_clicks

SHOWS, CLICKS, AGE = "@shows", "@clicks", "@age"
OCCURRENCES = "@occurrences"
_DTYPES = {SHOWS: np.float64, CLICKS: np.float64, AGE: np.uint16}
OLDEST = 2**16 - 2
# What a show without a click adds to the score, as in fleet. A click adds 1.
_UNCLICKED = 0.1
_KEYS_AT_ONCE = 2**18


class Ageing(NamedTuple):
    """What the end of a day does."""

    decay: float = 1.0
    least_score: float | None = None
    most_days: int | None = None


class Usage(KeyedColumns):
    """Each key's shows, clicks and age: the number of days that have ended since it was seen."""

    def __init__(self, more: Mapping[str, DTypeLike]) -> None:
        super().__init__({name: np.zeros(0, dtype) for name, dtype in {**_DTYPES, **more}.items()})

    def count(self, slots: Array, tally: Array) -> None:
        counts, shows, clicks = counts_shows_clicks(tally)
        self[SHOWS][slots] += shows
        if clicks.any():
            self[CLICKS][slots] += clicks
        self[AGE][slots[counts > 0]] = 0

    def end_day(self, ageing: Ageing) -> Array:
        """Returns the slots of the keys that are to go."""
        going = [np.zeros(0, np.int64)]
        for part in slices(len(self), _KEYS_AT_ONCE):
            shows, clicks, ages = self[SHOWS][part], self[CLICKS][part], self[AGE][part]
            shows *= ageing.decay
            clicks *= ageing.decay
            goes = ages >= (ageing.most_days or OLDEST + 1)
            if ageing.least_score is not None:
                # Rounding must not evict a key whose score is just the least.
                goes |= _UNCLICKED * (shows - clicks) + clicks < ageing.least_score * (1 - 1e-9)
            ages[ages < OLDEST] += 1
            going.append(part.start + np.flatnonzero(goes))
        return np.concatenate(going)


class Waiting:
    """The keys that the table's entry has not admitted yet. They are counted, and have no rows."""

    def __init__(self, draws: Draws) -> None:
        self._draws, self.usage = draws, Usage({OCCURRENCES: np.float64})
        # Admitted keys stay, with no occurrences, until enough of them are worth a sweep.
        self._stale = 0

    def count(self, keys: Array, tally: Array) -> tuple[Array, dict[str, Array]]:
        """Returns the keys that this admits, with their shows and clicks so far."""
        usage = self.usage
        slots = usage.slots(keys)
        usage.count(slots, tally)
        usage[OCCURRENCES][slots] += tally[:, 0]
        is_due = usage[OCCURRENCES][slots] >= self._draws.occurrences_needed(keys)
        so_far = usage.read(slots[is_due])
        usage[OCCURRENCES][slots[is_due]] = 0
        self._stale += int(is_due.sum())
        if 4 * self._stale > len(usage):
            self.sweep()
        return keys[is_due], so_far

    def end_day(self, ageing: Ageing) -> None:
        """Only days unseen count, or a key that gathers its count over days would never get in."""
        self.usage[OCCURRENCES][self.usage.end_day(ageing._replace(least_score=None))] = 0
        self.sweep()

    def sweep(self) -> None:
        self._stale = 0
        if len(stale := np.flatnonzero(self.usage[OCCURRENCES] == 0)):
            self.usage.remove(stale)


def slices(count: int, at_once: int) -> Iterator[slice]:
    """At least one, so that what is empty is written too."""
    return (slice(start, min(start + at_once, count)) for start in range(0, count or 1, at_once))
