"""What a job does to its hash tables beside the steps: it fills, ages and saves them."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path

import numpy as np

from ..checkpoint.parameter_files import is_finite, not_finite
from ..checkpoint.saved_rows import COUNTS, DECAYS, EVICTED, KEYS, SavedRows
from ..errors import InputError
from ..formats.streamed import Streamed
from ..formats.tensors import Array, numpy_dtype
from ..partition.plan import Placement
from ..tables.eviction import Ageing, slices
from ..tables.hash_shard import HashStore
from ..tables.sharded import ShardedTable, StoreHost
from .options import TrainOptions
from .result import TableCounts

_AGEING = ("show_click_decay", "evict_below", "evict_after_days")
_VALUES_AT_ONCE = 2**21


class Upkeep:
    def __init__(self, host: StoreHost, tables: Sequence[Placement], options: TrainOptions) -> None:
        self._tables, self._options = [ShardedTable(table, host) for table in tables], options
        self._host, self._ages = host, bool(options.among(*_AGEING))
        self._evicted = dict.fromkeys((table.name for table in tables), 0)
        if not tables and (flag := options.among("table_dir", "save_delta", *_AGEING)):
            cause = f"{flag} is for hash tables, and the program has none."
            raise InputError(cause, "Convert with --hash-tables, and not for --runtime fleet.")

    def warnings(self, rows: Sequence[SavedRows]) -> Iterator[str]:
        for table in (each.placement for each in self._tables):
            assert table.hashing
            if self._options.table_dir and not table.hashing.is_by_row:
                yield (
                    f"each step reads all of {table.name} from --table-dir into memory, since its "
                    "update changes every row; convert with --table-optimizer"
                )
            uncounted = any(saved.table == table.name and not saved.has_counts for saved in rows)
            if self._options.evict_below and uncounted and not table.hashing.has_counters:
                yield (
                    f"--init has no shows or clicks for {table.name}, so --evict-below judged its "
                    "rows by this run alone"
                )

    def fill(self, rows: Sequence[SavedRows]) -> None:
        """After the roles have started."""
        load_rows(self._host, [table.placement for table in self._tables], rows)
        for table in self._tables if self._ages else ():
            table.each(partial(HashStore.keep_keys, counts=True))

    def agree(self) -> None:
        """Once any server has met a key beyond the declared size, the table is no array."""
        for table in self._tables:
            if not is_array(table):
                table.each(HashStore.keep_keys)

    def end_day(self) -> None:
        options = self._options
        ageing = Ageing(
            options.show_click_decay or 1.0, options.evict_below, options.evict_after_days
        )
        for table in self._tables:
            self._evicted[table.name] = sum(table.each(partial(HashStore.end_day, ageing=ageing)))

    def note_save(self) -> None:
        for table in self._tables if self._options.save or self._options.save_delta else ():
            table.each(HashStore.note_save)

    def saved(self, path: Path, is_delta: bool) -> Iterator[tuple[str, Array | Streamed]]:
        """What that file holds of the tables. Keys rise, so that no layout shows in it."""
        for table in self._tables:
            if not is_delta and is_array(table):
                yield table.name, _rows(table, range(table.placement.shape[0]), path)
                continue
            keys = table.joined(partial(HashStore.keys, changed=is_delta))
            yield table.name, _rows(table, keys, path)
            yield table.name + KEYS, keys.view(np.uint64)
            for suffix, column in COUNTS.items() if self._ages else ():
                runs = (table.read(keys[part], column) for part in slices(len(keys), 2**18))
                yield (
                    table.name + suffix,
                    Streamed(keys.shape, table.read(keys[:0], column).dtype, runs),
                )
            if is_delta:
                yield table.name + EVICTED, table.joined(HashStore.keys_gone).view(np.uint64)
            if is_delta and self._ages:
                yield table.name + DECAYS, np.array(table.each(attrgetter("decays"))[0], float)

    def counts(self) -> dict[str, TableCounts]:
        found = {}
        for table in self._tables:
            rows, waiting = table.each(len), sum(table.each(_waiting))
            evicted = self._evicted[table.name]
            found[table.name] = TableCounts(
                rows=sum(rows), rows_by_server=rows, waiting=waiting, evicted=evicted
            )
        return found


def load_rows(host: StoreHost, tables: Sequence[Placement], rows: Sequence[SavedRows]) -> None:
    by_name = {table.name: ShardedTable(table, host) for table in tables}
    for saved in rows:
        table = by_name[saved.table]
        if len(saved.evicted) or (saved.is_keyed and not saved.is_delta):
            table.each(HashStore.keep_keys)
        if saved.is_delta:
            table.each(partial(HashStore.catch_up, decays=saved.decays, evicted=saved.evicted))
        for part in saved.parts():
            table.load(part.keys, part.columns)


def is_array(table: ShardedTable) -> bool:
    return not any(table.each(attrgetter("is_keyed")))


def _waiting(store: HashStore) -> int:
    store.waiting.sweep()
    return len(store.waiting.ledger)


def _rows(table: ShardedTable, keys: Array | range, path: Path) -> Streamed:
    width = table.placement.shape[1]

    def runs() -> Iterator[Array]:
        for part in slices(len(keys), max(_VALUES_AT_ONCE // width, 1)):
            own = np.arange(part.start, part.stop) if isinstance(keys, range) else keys[part]
            if not is_finite(rows := table.read(own)):
                raise not_finite(table.name, path)
            yield rows

    return Streamed((len(keys), width), numpy_dtype(table.placement.dtype), runs())
