"""A shard of a hash table: its keys, their rows, and their optimizer's state."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..execution.session import Session
from ..formats.tensors import Array, numpy_dtype
from ..partition.placement import Placement, hash_tables_of
from .column_storage import Column, DiskColumn, MemoryColumn
from .draws import Draws
from .shard import Loan, lend_copies
from .usage import AGE, CLICKS, SHOWS, Ageing, Usage, Waiting, slices

# How a row stands to the last save.
STATUS = "@status"
NEW, CHANGED, SAVED = 0, 1, 2
_VALUES_AT_ONCE = 2**21


class ShardSettings(NamedTuple):
    # `--seed` as it was given, since a new row must not depend on the role.
    seed: int = 0
    # Where the rows lie. None is in memory.
    folder: Path | None = None


class HashShard:
    """A `TableShard`. Keys are int64, and distinct within a call. Reading changes nothing.

    A row and its state lie side by side in `_data`, so that on disk they share a page.
    """

    def __init__(
        self, table: Placement, seed: int, file: Path | None = None, server: int = 0
    ) -> None:
        assert table.hashing
        self.server = server
        self.table, self.hashing, self._width = table, table.hashing, table.shape[1]
        self._tensors, self._dtype = table.tensors, numpy_dtype(table.dtype)
        self._draws = Draws(table.name, table.hashing, self._width, seed)
        self._data: Column = (
            DiskColumn(file, self._dtype, self._width)
            if file
            else MemoryColumn(self._dtype, (self._width,))
        )
        self.usage = Usage({STATUS: np.uint8})
        self.waiting = Waiting(self._draws)
        # The keys of the last save that have been evicted since.
        self.evicted: Array = np.zeros(0, np.int64)
        # The decay of each day that has ended since then.
        self.decays: list[float] = []
        # Whether it has just been saved. Until it changes, the same delta can be written again.
        self.is_saved = False
        self._saves_counts = table.hashing.has_counters
        self.keys_at_once = max(_VALUES_AT_ONCE // (self._width * len(self._tensors)), 1)

    def __len__(self) -> int:
        return len(self.usage)

    def pull(self, keys: Array, trains: bool = True) -> Array:
        """A key without a row reads zeros, or in training the row that a push would give it."""
        return self._read(keys, 1, trains)[:, 0]

    def read_rows(self, keys: Array) -> dict[str, Array]:
        """The rows as in training, and each tensor of their state."""
        found = self._read(keys, len(self._tensors), True)
        return {name: found[:, n].copy() for n, name in enumerate(self._tensors)}

    def write_rows(self, keys: Array, tensors: Mapping[str, Array], tally: Array | None) -> None:
        """Counts and admits the keys, and keeps what a step made of `read_rows`, if anything.

        A key that read zeros starts from its first row once it is admitted.
        """
        assert tally is not None
        self._leave_save()
        slots, is_seen = self.usage.index.find(keys), tally[:, 0] > 0
        is_new = (slots < 0) & is_seen
        if self.hashing.filters and is_new.any():
            waits = np.flatnonzero(is_new)[self._draws.occurrences_needed(keys[is_new]) > 1]
            is_new[waits] = False
            admitted, so_far = self.waiting.count(keys[waits], tally[waits])
            self.usage.write(self._add(admitted, self._first(admitted)), so_far)
        old = np.flatnonzero(slots >= 0)
        if not tensors:
            fresh = self._first(keys[is_new])
        else:
            data = np.stack([tensors[name] for name in self._tensors], axis=1)
            fresh = data[is_new]
            # An update of all the rows leaves those alone that have no momentum.
            unseen = old[~is_seen[old]]
            moved = (self._take(slots[unseen], 1)[:, 0] != data[unseen, 0]).any(axis=1)
            self._note_changes(slots[unseen[moved]])
            self._put(slots[old], data if len(old) == len(keys) else data[old])
        if tensors or self._saves_counts:
            self._note_changes(slots[old[is_seen[old]]])
        slots[is_new] = self._add(keys[is_new], fresh)
        self.usage.count(slots[slots >= 0], tally[slots >= 0])

    def lend(self, session: Session, loan: Loan) -> AbstractContextManager[Array]:
        """A server that only merges deltas goes by row, whatever the trainers' optimizer does."""
        is_by_row = loan.is_by_row or self.hashing.is_by_row
        return lend_copies(self, session, loan._replace(is_by_row=is_by_row))

    def others(self, keys: Array) -> Array:
        return self.usage.others(keys)

    def load(self, keys: Array, columns: Mapping[str, Array]) -> None:
        """Takes rows as they were saved, with what there is of their state and their counts."""
        rows, slots = columns[self.table.name], self.usage.index.find(keys)
        data = self._blank(len(keys), len(self._tensors))
        for n, name in enumerate(self._tensors):
            data[:, n] = columns.get(name, data[:, n])
        self._put(slots[slots >= 0], data[slots >= 0])
        slots[slots < 0] = self._add(keys[slots < 0], data[slots < 0])
        known = {STATUS: np.array(SAVED), AGE: np.array(1)}
        if self.hashing.has_counters:
            known |= {SHOWS: rows[:, 0], CLICKS: rows[:, 1]}
        self.usage.write(slots, {**known, **columns})

    def columns(self, slots: Array) -> dict[str, Array]:
        """All that `load` takes."""
        return self.read_rows(self.usage.index.keys(slots)) | self.usage.read(slots)

    def keys(self, changed: bool = False) -> Array:
        """All of them, or those whose rows are not as they were last saved."""
        return self.usage.index.keys(self.usage[STATUS] != SAVED if changed else slice(None))

    def keys_gone(self) -> Array:
        return np.asarray(self.evicted[self.usage.index.find(self.evicted) < 0])

    def note_save(self) -> None:
        self.is_saved = True

    def save_counts(self) -> None:
        """From now on a key's shows and clicks are saved, so that they too make it changed."""
        self._saves_counts = True

    def end_day(self, ageing: Ageing) -> int:
        """Returns how many rows that evicts."""
        self._leave_save()
        self.decays.append(ageing.decay)
        usage = self.usage
        if self.hashing.has_counters and ageing.decay != 1:
            self._note_changes(np.flatnonzero((usage[SHOWS] != 0) | (usage[CLICKS] != 0)))
        self.waiting.end_day(ageing)
        going = usage.end_day(ageing)
        were_saved = going[usage[STATUS][going] != NEW]
        self.evicted = np.union1d(self.evicted, usage.index.keys(were_saved))
        self._remove(going)
        return len(going)

    def catch_up(self, decays: Sequence[float], evicted: Array) -> None:
        """Does what a delta says of the days since its base, beside the rows that it changes."""
        for decay in decays:
            self.usage.end_day(Ageing(decay))
        slots = self.usage.index.find(evicted)
        self._remove(slots[slots >= 0])

    def _leave_save(self) -> None:
        if self.is_saved:
            self.usage[STATUS][:] = SAVED
            self.evicted, self.decays, self.is_saved = self.evicted[:0], [], False

    def _read(self, keys: Array, depth: int, fills: bool) -> Array:
        slots = self.usage.index.find(keys)
        is_held = slots >= 0
        if is_held.all():
            found = self._take(slots, depth)
        else:
            found = self._blank(len(keys), depth)
            found[is_held] = self._take(slots[is_held], depth)
            new = np.flatnonzero(~is_held & fills)
            if self.hashing.filters:
                new = new[self._draws.occurrences_needed(keys[new]) <= 1]
            found[new, 0] = self._draws.first_rows(keys[new])
        if self.hashing.has_counters:
            # The usage's are the ones that count, whatever weight decay did to the row's.
            found[:, 0, :2] = 0
            for column, name in enumerate((SHOWS, CLICKS)):
                found[is_held, 0, column] = self.usage[name][slots[is_held]]
        return found

    def _blank(self, count: int, depth: int) -> Array:
        blank = np.empty((count, depth, self._width), self._dtype)
        blank[:] = np.array((0, *self.hashing.fills)[:depth])[:, None]
        return blank

    def _first(self, keys: Array) -> Array:
        data = self._blank(len(keys), len(self._tensors))
        data[:, 0] = self._draws.first_rows(keys)
        return data

    def _places(self, slots: Array, depth: int) -> Array:
        return np.asarray(slots[:, None] * len(self._tensors) + np.arange(depth)).ravel()

    def _take(self, slots: Array, depth: int) -> Array:
        return self._data.take(self._places(slots, depth)).reshape(-1, depth, self._width)

    def _put(self, slots: Array, data: Array) -> None:
        self._data.put(self._places(slots, len(self._tensors)), data.reshape(-1, self._width))

    def _add(self, keys: Array, data: Array) -> Array:
        self._data.append(data.reshape(-1, self._width))
        return self.usage.add(keys)

    def _note_changes(self, slots: Array) -> None:
        status = self.usage[STATUS]
        status[slots] = np.minimum(status[slots], CHANGED)

    def _remove(self, slots: Array) -> None:
        if not len(slots):
            return
        sources, holes = self.usage.remove(slots)
        for part in slices(len(holes), self.keys_at_once):
            self._put(holes[part], self._take(sources[part], len(self._tensors)))
        self._data.truncate(len(self) * len(self._tensors))


def open_hash_shards(
    parameters: Sequence[Placement], server: int, role: str, settings: ShardSettings
) -> dict[str, HashShard]:
    """That server's empty shard of each hash table. One process is server 0 of all its tables."""
    shards, folder = {}, settings.folder
    for number, table in enumerate(hash_tables_of(parameters)):
        if table.shard_on(server):
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            file = folder and folder / f"{role}.table-{number}.rows"
            shards[table.name] = HashShard(table, settings.seed, file, server)
    return shards
