"""For `verify`: each hash table as a plain array, with a row for every key of the trial."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy

import numpy as np

from ...data.batches import Batch
from ...execution.session import Rows, Session
from ...formats.arrays import values_of
from ...formats.tensors import Array
from ...tables.hash_shard import HashShard
from ...tables.key_index import KeyIndex
from ...tables.sharded import ShardedTable
from ...training.job import Step
from ...training.roles.standalone_tables import StandaloneTables

_HELD = "@held"


class AsArrays:
    """`original` and `session` are those of the program that holds the arrays."""

    def __init__(
        self,
        tables: Sequence[ShardedTable],
        original: StandaloneTables,
        session: Session,
        batches: Iterable[Batch],
    ) -> None:
        self._original, self._session = original, session
        self._tables = tables
        self._rows = {table.name: KeyIndex() for table in tables}
        self._held: dict[str, Array] = {}
        # For each tensor, the values that only the last step's update may have changed.
        self.judged: dict[str, Array] = {}
        if tables:
            for batch in batches:
                # The padding's key leads in each batch, and so keeps its place.
                for name, keys in original.needs(session, batch).ids.items():
                    self._rows[name].add(keys[self._rows[name].find(keys) < 0])

    def held_by(self, tables: Sequence[ShardedTable]) -> "AsArrays":
        """Another's copies of some of the tables, with the rows in the same order."""
        other = copy(self)
        other._tables = [table for table in tables if table.name in self._rows]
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
        """With each key's row of the array in place of its slot."""
        if not (lookups := self._original.lookups):
            return batch
        needs = lookups.needs(self._session, batch)
        for name, keys in needs.ids.items():
            for feed in lookups.slot_feeds(name):
                slots = values_of(needs.feeds[feed])
                needs.feeds[feed] = self._rows[name].find(keys)[slots].astype(slots.dtype)
        return needs.feeds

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


def _rows(shard: HashShard, keys: Array) -> dict[str, Array]:
    return shard.read_rows(keys) | {_HELD: shard.usage.index.find(keys) >= 0}
