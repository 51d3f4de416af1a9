"""A role's share of every hash table: lent to its programs for a step, and kept in checkpoints."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from ..checkpoint.loading import Checkpoint
from ..checkpoint.pieces import KeyedRows
from ..errors import InputError
from ..execution.session import Session
from ..formats.tensors import Array
from ..partition.plan import Placement
from .admission import OCCURRENCES
from .eviction import slices
from .hash_shard import STATUS, HashStore
from .table import Table

# In a checkpoint, these follow a table's name.
_WAITING, _EVICTED, _DAYS = "@waiting", "@evicted", "@days"
# These have no keys, and count by being there. The seed is the one key of its piece.
_KEYED, _UNSAVED, _SEED = "@keyed", "@unsaved", "@seed"
_DECAY = "@decay"
_Answer = TypeVar("_Answer")


class StoreSettings(NamedTuple):
    # `--seed` as it was given, since a new row must not depend on the role.
    seed: int = 0
    folder: Path | None = None


class HashStores(dict[str, HashStore]):
    """By the tables' names. One process is server 0 of tables that have one shard."""

    def __init__(
        self, tables: Iterable[Placement], server: int, role: str, settings: StoreSettings
    ) -> None:
        self._server, (seed, folder) = server, settings
        for number, table in enumerate(table for table in tables if table.hashing):
            if table.shard_on(server):
                if folder:
                    folder.mkdir(parents=True, exist_ok=True)
                file = folder and folder / f"{role}.table-{number}.rows"
                self[table.name] = HashStore(table, seed, file)

    def with_store(
        self, table: str, server: int, action: Callable[[HashStore], _Answer]
    ) -> _Answer:
        return action(self[table])

    def lend(self, session: Session, keys: Mapping[str, Array]) -> dict[str, Array]:
        """Has each table and its state, in the session, be the rows of those keys.

        Unless its update is by row, all its other rows follow. Returns the keys that were lent.
        """
        lent = {}
        for name, own in keys.items():
            store = self[name]
            lent[name] = own if store.hashing.is_by_row else np.append(own, store.others(own))
            for tensor, rows in store.read_rows(lent[name]).items():
                # Paddle's optimizers do not count a step on an empty tensor.
                session.set(tensor, rows if len(rows) else np.pad(rows, ((0, 1), (0, 0))))
        return lent

    def take_back(
        self, session: Session, lent: Mapping[str, Array], tallies: Mapping[str, Array]
    ) -> None:
        for name, keys in lent.items():
            store, tally = self[name], tallies[name]
            tensors = {n: session.get(n)[: len(keys)] for n in (name, *store.table.state)}
            if len(tally) < len(keys):
                tally = np.pad(tally, ((0, len(keys) - len(tally)), (0, 0)))
            store.write_rows(keys, tensors, tally)

    def pieces(self, names: Iterable[str] | None = None) -> Iterator[KeyedRows]:
        for name, store in ((name, self[name]) for name in names or self):
            for part in slices(len(store), store.keys_at_once):
                slots = np.arange(part.start, part.stop)
                yield KeyedRows(name, store.ledger.index.keys(part), store.columns(slots))
            store.waiting.sweep()
            waiting = store.waiting.ledger
            for part in slices(len(waiting), store.keys_at_once) if len(waiting) else ():
                columns = waiting.read(np.arange(part.start, part.stop))
                yield KeyedRows(name + _WAITING, waiting.index.keys(part), columns)
            if len(store.evicted):
                yield KeyedRows(name + _EVICTED, store.evicted, {})
            if days := len(store.decays):
                yield KeyedRows(name + _DAYS, np.arange(days), {_DECAY: np.array(store.decays)})
            for mark, holds in ((_KEYED, store.is_keyed), (_UNSAVED, not store.is_saved)):
                if holds:
                    yield KeyedRows(name + mark, store.evicted[:0], {})
            yield KeyedRows(name + _SEED, np.array([store.seed]), {})

    def restore(self, checkpoint: Checkpoint, names: Iterable[str] | None = None) -> None:
        """Takes the keys that are its own, whichever role wrote them."""
        for name, store in ((name, self[name]) for name in names or self):
            for keys, columns in self._own(store, checkpoint, name, _rows_of(checkpoint, store)):
                store.load(keys, columns)
            waiting = store.waiting.ledger
            parts = checkpoint.keyed(name + _WAITING)
            for keys, columns in self._own(store, checkpoint, OCCURRENCES, parts):
                waiting.write(waiting.slots(keys), columns)
            for keys, _ in self._own(store, checkpoint, None, checkpoint.keyed(name + _EVICTED)):
                store.evicted = np.union1d(store.evicted, keys)
            store.is_keyed |= checkpoint.is_keyed(name + _KEYED)
            store.is_saved = checkpoint.is_keyed(name) and not checkpoint.is_keyed(name + _UNSAVED)
            for days in islice(checkpoint.keyed(name + _DAYS), 1):
                store.decays = days.columns.get(_DECAY, np.zeros(0)).astype(float).ravel().tolist()

    def _own(
        self,
        store: HashStore,
        checkpoint: Checkpoint,
        needed: str | None,
        parts: Iterable[KeyedRows],
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        table = store.table
        for _, given, columns, *_ in parts:
            keys = given.astype(np.int64)
            widths = {n: () if n.startswith("@") else table.shape[1:] for n in columns}
            fits = all(c.shape[1:] == widths[n] and c.dtype.kind != "c" for n, c in columns.items())
            if not fits or (needed and needed not in columns) or len(np.unique(keys)) < len(keys):
                cause = f"{checkpoint.path} holds rows of {table.name} that do not fit the program."
                raise InputError(cause, "It is damaged, or another model's checkpoint.")
            own = next(r.places for r in Table(table).routes(keys) if r.server == self._server)
            yield keys[own], {name: column[own] for name, column in columns.items()}


def seed_of(checkpoint: Checkpoint, table: str) -> int:
    """The --seed of the job that wrote it."""
    return next((int(n) for part in checkpoint.keyed(table + _SEED) for n in part.keys[:1]), 0)


def _rows_of(checkpoint: Checkpoint, store: HashStore) -> Iterator[KeyedRows]:
    """The table may have been a plain one then, whose ids now are keys."""
    name, (height, width) = store.table.name, store.table.shape
    yield from checkpoint.keyed(name)
    tensors = [tensor for tensor in (name, *store.table.state) if checkpoint.has(tensor)]
    for part in slices(height, 16 * store.keys_at_once) if name in tensors else ():
        keys = np.arange(part.start, part.stop)
        columns = {tensor: np.empty((len(keys), width), store.table.dtype) for tensor in tensors}
        for tensor, rows in columns.items():
            checkpoint.fill(tensor, rows, part)
        yield KeyedRows(name, keys, {**columns, STATUS: np.zeros(len(keys), np.uint8)})
