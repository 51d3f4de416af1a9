"""Hash tables in saved state: a role's share in a checkpoint, and whole tables in saved files."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..formats.streamed import Streamed
from ..formats.tensors import Array, numpy_dtype
from ..partition.placement import Placement
from ..tables.hash_shard import STATUS, HashShard
from ..tables.sharded import ShardedTable
from ..tables.table import table_of
from ..tables.usage import OCCURRENCES, slices
from .lineage import Link, rows_checksum, table_digest
from .loading import Checkpoint
from .parameter_files import is_finite, not_finite
from .pieces import KeyedRows, TableState
from .saved_rows import COUNTS, DECAYS, EVICTED, KEYS, SavedRows

_VALUES_AT_ONCE = 2**21


def table_pieces(shards: Mapping[str, HashShard]) -> Iterator[KeyedRows | TableState]:
    """What a role writes of its hash tables into a checkpoint."""
    for name, shard in shards.items():
        for part in slices(len(shard), shard.keys_at_once):
            slots = np.arange(part.start, part.stop)
            yield KeyedRows(name, shard.usage.index.keys(part), shard.columns(slots))
        shard.waiting.sweep()
        waiting = shard.waiting.usage
        for part in slices(len(waiting), shard.keys_at_once) if len(waiting) else ():
            columns = waiting.read(np.arange(part.start, part.stop))
            yield KeyedRows(name, waiting.index.keys(part), columns, "waiting")
        if len(shard.evicted):
            yield KeyedRows(name, shard.evicted, {}, "evicted")
        yield TableState(name, shard.is_saved, tuple(shard.decays))


def restore_tables(shards: Mapping[str, HashShard], checkpoint: Checkpoint) -> None:
    """Gives a role the keys that are its own, whichever role wrote them."""
    for name, shard in shards.items():
        own = partial(_own_rows, shard.table, shard.server, checkpoint.path)
        for keys, columns in own(_rows_of(checkpoint, shard.table), name):
            shard.load(keys, columns)
        waiting = shard.waiting.usage
        for keys, columns in own(checkpoint.keyed(name, "waiting"), OCCURRENCES):
            waiting.write(waiting.slots(keys), columns)
        for keys, _ in own(checkpoint.keyed(name, "evicted"), None):
            shard.evicted = np.union1d(shard.evicted, keys)
        if state := checkpoint.table_state(name):
            shard.is_saved, shard.decays = state.is_saved, list(state.decays)


def checkpoint_rows(checkpoint: Checkpoint, table: Placement) -> SavedRows:
    """A checkpoint's table as a saved file would give it: as the base of the deltas that follow."""

    def parts() -> Iterator[KeyedRows]:
        for rows in _checked(table, checkpoint.path, _rows_of(checkpoint, table), table.name):
            rows.columns.pop(STATUS, None)
            yield rows

    return SavedRows(table.name, parts, has_counts=checkpoint.is_keyed(table.name))


def _own_rows(
    table: Placement, server: int, path: Path, parts: Iterable[KeyedRows], needed: str | None
) -> Iterator[tuple[Array, dict[str, Array]]]:
    for rows in _checked(table, path, parts, needed):
        own = next(r.places for r in table_of(table).routes(rows.keys) if r.server == server)
        yield rows.keys[own], {name: column[own] for name, column in rows.columns.items()}


def _checked(
    table: Placement, path: Path, parts: Iterable[KeyedRows], needed: str | None
) -> Iterator[KeyedRows]:
    for part in parts:
        keys, columns = part.keys.astype(np.int64), part.columns
        widths = {n: () if n.startswith("@") else table.shape[1:] for n in columns}
        fits = all(c.shape[1:] == widths[n] and c.dtype.kind != "c" for n, c in columns.items())
        if not fits or (needed and needed not in columns) or len(np.unique(keys)) < len(keys):
            cause = f"{path} holds rows of {table.name} that do not fit the program."
            raise InputError(cause, "It is damaged, or another model's checkpoint.")
        yield part._replace(keys=keys)


def _rows_of(checkpoint: Checkpoint, table: Placement) -> Iterator[KeyedRows]:
    """The table may have been a plain one then, whose ids now are keys."""
    name, (height, width) = table.name, table.shape
    yield from checkpoint.keyed(name)
    tensors = [tensor for tensor in (name, *table.state) if checkpoint.has(tensor)]
    for part in slices(height, max(_VALUES_AT_ONCE * 4 // width, 1)) if name in tensors else ():
        keys = np.arange(part.start, part.stop, dtype=np.int64)
        columns = {tensor: np.empty((len(keys), width), table.dtype) for tensor in tensors}
        for tensor, rows in columns.items():
            checkpoint.fill(tensor, rows, part)
        yield KeyedRows(name, keys, {**columns, STATUS: np.zeros(len(keys), np.uint8)})


def load_rows(tables: Sequence[ShardedTable], rows: Sequence[SavedRows]) -> None:
    """Gives the running roles the rows of some files, in their order."""
    by_name = {table.name: table for table in tables}
    for saved in rows:
        table = by_name[saved.table]
        if saved.is_delta:
            table.each(partial(HashShard.catch_up, decays=saved.decays, evicted=saved.evicted))
        for part in saved.parts():
            table.load(part.keys, part.columns)


class DeltaChain:
    """Keeps track of the state of each hash table that its next delta follows."""

    def __init__(self, tables: Sequence[ShardedTable], links: Mapping[str, Link]) -> None:
        """`links` are those of the tables that came from a checkpoint."""
        self._tables = tables
        self._links = {table.name: links[table.name] for table in tables if table.name in links}

    def begin(self) -> None:
        """The other tables' first delta follows whatever they have been given."""
        for table in self._tables:
            if table.name not in self._links:
                self._links[table.name] = Link(table_digest(table.each(_checksum)))

    def links(self) -> dict[str, Link]:
        """A table that has not changed since it was saved can give the same delta again."""
        for table in self._tables:
            saved = self._links[table.name].digest
            if saved and not all(table.each(attrgetter("is_saved"))):
                self._links[table.name] = Link(saved)
        return dict(self._links)

    def note_save(self) -> None:
        links = self.links()
        for table in self._tables:
            table.each(HashShard.note_save)
            digest = table_digest(table.each(_checksum))
            self._links[table.name] = Link(links[table.name].parent, digest)

    def saved_arrays(
        self, path: Path, is_delta: bool, with_counts: bool
    ) -> Iterator[tuple[str, Array | Streamed]]:
        for table in self._tables:
            yield from _saved_arrays(table, path, is_delta, with_counts)


def _checksum(shard: HashShard) -> int:
    keys = shard.keys()
    runs = (keys[part] for part in slices(len(keys), shard.keys_at_once))
    return sum(rows_checksum(shard.table, run, shard.pull(run, trains=False)) for run in runs)


def _saved_arrays(
    table: ShardedTable, path: Path, is_delta: bool, with_counts: bool
) -> Iterator[tuple[str, Array | Streamed]]:
    """What the file `path` holds of a table. Keys rise, so that no layout shows in it."""
    keys = table.joined(partial(HashShard.keys, changed=is_delta))
    yield table.name, _streamed_rows(table, keys, path)
    yield table.name + KEYS, keys.view(np.uint64)
    for suffix, column in COUNTS.items() if with_counts else ():
        runs = (table.read(keys[part], column) for part in slices(len(keys), 2**18))
        yield table.name + suffix, Streamed(keys.shape, table.read(keys[:0], column).dtype, runs)
    if is_delta:
        yield table.name + EVICTED, table.joined(HashShard.keys_gone).view(np.uint64)
    if is_delta and with_counts:
        yield table.name + DECAYS, np.array(table.each(attrgetter("decays"))[0], float)


def _streamed_rows(table: ShardedTable, keys: Array, path: Path) -> Streamed:
    width = table.placement.shape[1]

    def runs() -> Iterator[Array]:
        for part in slices(len(keys), max(_VALUES_AT_ONCE // width, 1)):
            if not is_finite(rows := table.read(keys[part])):
                raise not_finite(table.name, path)
            yield rows

    return Streamed((len(keys), width), numpy_dtype(table.placement.dtype), runs())
