"""A trainer's own copy of some rows of a table, which it updates and later gives back.

Geo mode, the row cache, a federated client and fleet's geo mode all keep their rows in one.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from ..execution.session import Session
from ..formats.tensors import Array
from .key_index import KeyedColumns
from .shard import Loan, lend_copies
from .table import Table, Tensors

_BASE, _TALLY, _CHANGED, _USES = "@base", "@tally", "@changed", "@uses"


class Changes(NamedTuple):
    """The rows that steps have written since they were added, or last given back."""

    ids: Array
    tensors: Tensors
    tally: Array | None


class Replica:
    """A `TableShard` whose rows go by the table's ids. It holds only those that were added.

    With `gives_deltas`, the table's own tensor goes back as how far each row has moved, so that
    other trainers' updates are not overwritten.
    """

    def __init__(self, table: Table, state: Sequence[str] = (), gives_deltas: bool = True) -> None:
        self.table, self._gives_deltas = table, gives_deltas
        self._tensors = (table.name, *state)
        columns = dict.fromkeys(self._tensors, table.zeros(0))
        if gives_deltas:
            columns[_BASE] = table.zeros(0)
        if table.tally_width:
            columns[_TALLY] = np.zeros((0, table.tally_width), np.float32)
        columns |= {_CHANGED: np.zeros(0, bool), _USES: np.zeros(0, np.float32)}
        self._columns = KeyedColumns(columns)

    def __len__(self) -> int:
        return len(self._columns)

    def ids(self) -> Array:
        return self._columns.index.keys()

    def missing(self, ids: Array) -> Array:
        return np.unique(ids[self._find(ids) < 0])

    def add(self, ids: Array, tensors: Mapping[str, Array]) -> None:
        """Takes rows that it lacks, as the servers have them. State that is not given is zero."""
        self._columns.write(self._columns.add(ids), {**tensors, _BASE: tensors[self.table.name]})

    def remove(self, ids: Array) -> None:
        self._columns.remove(self._find(ids))

    def pull(self, rows: Array, trains: bool = True) -> Array:
        slots = self._find(rows)
        self._columns[_USES][slots] += 1
        return self._columns[self.table.name].take(slots, axis=0)

    def read_rows(self, rows: Array) -> Tensors:
        return self._columns.read(self._find(rows), self._tensors)

    def write_rows(self, rows: Array, tensors: Mapping[str, Array], tally: Array | None) -> None:
        slots = self._find(rows)
        self._columns.write(slots, tensors)
        self._columns[_CHANGED][slots] = True
        if tally is not None:
            self._columns[_TALLY][slots] += tally

    def lend(self, session: Session, loan: Loan) -> AbstractContextManager[Array]:
        return lend_copies(self, session, loan)

    def others(self, rows: Array) -> Array:
        return self._columns.others(rows)

    def take_changes(self, ids: Array | None = None) -> Changes:
        """Of those ids, or of all. Afterwards they count as unchanged."""
        columns, name = self._columns, self.table.name
        slots = np.arange(len(self)) if ids is None else self._find(ids)
        slots = slots[columns[_CHANGED][slots]]
        tensors, tally = columns.read(slots, self._tensors), None
        if self._gives_deltas:
            tensors[name] -= columns[_BASE][slots]
            columns[_BASE][slots] = columns[name][slots]
        if self.table.tally_width:
            tally = columns[_TALLY][slots]
            columns[_TALLY][slots] = 0
        columns[_CHANGED][slots] = False
        return Changes(columns.index.keys(slots), tensors, tally)

    def uses(self, spared: Array) -> Array:
        """How often each of `ids()` was pulled. Those among `spared` count as infinitely often."""
        uses, slots = self._columns[_USES].copy(), self._find(spared)
        uses[slots[slots >= 0]] = np.inf
        return uses

    def halve_uses(self) -> None:
        self._columns[_USES][:] /= 2

    def _find(self, ids: Array) -> Array:
        return self._columns.index.find(ids)
