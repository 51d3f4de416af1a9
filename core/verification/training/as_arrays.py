"""For `verify`: each hash table as a plain array, with a row for every key of the trial."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy

import numpy as np

from ...data.batches import Batch
from ...execution.session import Rows, Session
from ...formats.arrays import values_of
from ...formats.tensors import Array
from ...partition.plan import Placement
from ...tables.hash_shard import HashStore
from ...tables.key_index import KeyIndex
from ...tables.sharded import ShardedTable, StoreHost
from ...training.job import Step
from ...training.roles.local_tables import LocalTables

_HELD = "@held"


class AsArrays:
    """`original` and `session` are those of the program that holds the arrays."""

    def __init__(
        self,
        host: StoreHost,
        tables: Sequence[Placement],
        original: LocalTables,
        session: Session,
        batches: Iterable[Batch],
    ) -> None:
        self._original, self._session = original, session
        self._tables = [ShardedTable(table, host) for table in tables]
        self._rows = {table.name: KeyIndex() for table in tables}
        self._held: dict[str, Array] = {}
        # For each tensor, the values that only the last step's update may have changed.
        self.judged: dict[str, Array] = {}
        for batch in batches if tables else ():
            # The padding's key leads in each batch, and so keeps its place.
            for name, keys in original.look_up(session, batch).keys.items():
                self._rows[name].add(keys[self._rows[name].find(keys) < 0])

    def held_by(self, host: StoreHost, tables: Sequence[Placement]) -> "AsArrays":
        """Another's copies of some of the tables, with the rows in the same order."""
        other = copy(self)
        other._tables = [ShardedTable(table, host) for table in tables if table.name in self._rows]
        other._held, other.judged = {}, {}
        return other

    def state(self) -> Iterator[tuple[str, Array]]:
        for table in self._tables:
            hashing, found = table.placement.hashing, table.gather(self._keys(table), _rows)
            assert hashing
            held = found.pop(_HELD)
            # A key that had to wait starts from its first row, and not from its update.
            updated = self._held.get(table.name, held) if hashing.filters else held
            is_weight = np.arange(table.placement.shape[1]) >= 2 * hashing.has_counters
            self.judged |= dict.fromkeys(found, updated[:, None] & is_weight)
            self._held[table.name] = held
            yield from found.items()

    def feeds(self, batch: Batch) -> Batch:
        feeds, keys, _ = self._original.look_up(self._session, batch)
        for name, own in keys.items():
            for lookup in self._original.lookups[name]:
                slots = values_of(feeds[lookup.slots])
                feeds[lookup.slots] = self._rows[name].find(own)[slots].astype(slots.dtype)
        return feeds

    def step(self, step: Step) -> Step:
        """With the gradients of the arrays."""
        gradients = dict(step.gradients)
        for name, rows in self._rows.items():
            if isinstance(keyed := gradients.get(name), Rows):
                places = rows.find(keyed.rows)
                gradients[name] = Rows(places[places >= 0], keyed.values[places >= 0], len(rows))
        return step._replace(gradients=gradients)

    def _keys(self, table: ShardedTable) -> Array:
        return self._rows[table.name].keys()


def _rows(store: HashStore, keys: Array) -> dict[str, Array]:
    return store.read_rows(keys) | {_HELD: store.ledger.index.find(keys) >= 0}
