"""What a job does to its hash tables beside the steps: it ages and counts them."""

from collections.abc import Iterator, Sequence
from functools import partial

from ..checkpoint.saved_rows import SavedRows
from ..errors import InputError
from ..options.train import HashTableOptions
from ..partition.placement import Placement, hashings_of
from ..tables.hash_shard import HashShard
from ..tables.sharded import ShardedTable
from ..tables.usage import Ageing
from .result import TableCounts


class TableMaintenance:
    """Each run that finishes is one day, at whose end counts decay and keys are evicted."""

    def __init__(self, tables: Sequence[Placement], options: HashTableOptions) -> None:
        self._hashings, self._options = hashings_of(tables), options
        self._tables: Sequence[ShardedTable] = ()
        self.ages = options.ages
        self._evicted = dict.fromkeys(self._hashings, 0)

    def warnings(self) -> Iterator[str]:
        for name, hashing in self._hashings.items():
            if self._options.table_dir and not hashing.is_by_row:
                yield (
                    f"each step reads all of {name} from --table-dir into memory, since its "
                    "update changes every row; convert with --table-optimizer"
                )

    def check(self, rows: Sequence[SavedRows]) -> None:
        """Refuses to judge trained rows by shows and clicks that were never saved with them."""
        counting = {name for name, hashing in self._hashings.items() if hashing.has_counters}
        uncounted = [s.table for s in rows if not s.has_counts and s.table not in counting]
        if self._options.evict_below and uncounted:
            raise InputError(
                f"--init has no shows or clicks for {uncounted[0]}, so --evict-below would evict "
                "its trained rows as if they had never been seen.",
                "Give --init a checkpoint, or a file that was saved with --show-click-decay or an "
                "--evict option. Or leave --evict-below out until the keys have been counted.",
            )

    def begin(self, tables: Sequence[ShardedTable]) -> None:
        """After the roles have started."""
        self._tables = tables
        if self.ages:
            for table in tables:
                table.each(HashShard.save_counts)

    def end_day(self) -> None:
        options = self._options
        ageing = Ageing(
            options.show_click_decay or 1.0, options.evict_below, options.evict_after_days
        )
        for table in self._tables:
            self._evicted[table.name] = sum(table.each(partial(HashShard.end_day, ageing=ageing)))

    def counts(self) -> dict[str, TableCounts]:
        found = {}
        for table in self._tables:
            rows, waiting = table.each(len), sum(table.each(_waiting))
            evicted = self._evicted[table.name]
            found[table.name] = TableCounts(
                rows=sum(rows), rows_by_server=rows, waiting=waiting, evicted=evicted
            )
        return found


def _waiting(shard: HashShard) -> int:
    shard.waiting.sweep()
    return len(shard.waiting.usage)
