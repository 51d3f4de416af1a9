"""The keys that a table's entry has not admitted yet. They are counted, and have no rows."""

import numpy as np

from ..formats.tensors import Array
from .draws import Draws
from .eviction import Ageing, Usage

OCCURRENCES = "@occurrences"


class Waiting:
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
