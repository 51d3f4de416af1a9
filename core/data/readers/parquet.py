"""Parquet, with a column of numbers, or of lists of them, for each feed."""

import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError
from ...formats.tensors import Array
from ..ranges import Ranges
from ..samples import offsets_of
from ..slot_map import SlotMap
from . import BLOCK_BYTES, PROBED_ROWS, Block, DataFile, Faults
from .columns import Header

ROW_VALUES = 2**22

_BUFFER_BYTES = 2**16
_VALUE_BYTES = 4
# Later rows are not probed, since it would take decoding the file to get at them.
_MOST_PROBED_ROWS = 256


class ParquetFile(DataFile):
    is_seekable = False

    def __init__(self, path: Path, slots: SlotMap) -> None:
        self.path = path
        with _opened(path) as file:
            names = file.schema_arrow.names
            self._header, repeats = Header(path, names, slots), Counter(names)
            self._names = {place: names[place] for place in self._header.used}
            if any(repeats[name] > 1 for name in self._names.values()):
                raise InputError(f"{path} has two columns of one name.", "Rename one of them.")
            kept = {name: at for name, at in self._header.kept.items() if at < len(names)}
            self.kept_types = {name: file.schema_arrow.types[at] for name, at in kept.items()}
            groups = range(file.num_row_groups)
            self._row_bytes = [_VALUE_BYTES * _row_values(path, file, group) for group in groups]
            counts = np.array([file.metadata.row_group(g).num_rows for g in groups], np.int64)
            if (counts < 0).any():
                raise pa.ArrowInvalid("a row group has fewer than no rows")
            self._firsts = offsets_of(counts)
            self.rows, self.size = int(self._firsts[-1]), int(counts @ self._row_bytes)
            self.segments = np.unique(self._firsts)[:-1]
            self.probes = self._probed(file) if self.rows else ()

    def _probed(self, file: pq.ParquetFile) -> tuple[int, ...]:
        count = min(BLOCK_BYTES // max(self._row_bytes) + 1, _MOST_PROBED_ROWS)
        wanted = list(self._names.values())
        for head in file.iter_batches(count, columns=wanted, use_threads=False):
            head.validate(full=True)
            rows = (head.slice(row, 1) for row in PROBED_ROWS if row < len(head))
            return tuple(zlib.crc32(repr(row.to_pydict()).encode()) for row in rows)
        return ()

    def blocks(self, rows: Ranges) -> Iterator[Block]:
        with _opened(self.path) as file:
            if file.num_row_groups != len(self._row_bytes):
                raise self.changed()
            for group in rows.parts_touched(self._firsts).tolist():
                yield from self._group_blocks(file, group, rows)

    def _group_blocks(self, file: pq.ParquetFile, group: int, rows: Ranges) -> Iterator[Block]:
        first, end = self._firsts[group : group + 2].tolist()
        end = first + int(rows.within(first, end).stops[-1])
        size, wanted = BLOCK_BYTES // self._row_bytes[group] + 1, list(self._names.values())
        for table in file.iter_batches(size, [group], wanted, use_threads=False):
            table.validate(full=True)
            if len(own := rows.within(first, min(first + len(table), end)).numbers()):
                yield self._block(table, own, first)
            if (first := first + len(table)) >= end:
                return
        raise pa.ArrowInvalid("it has fewer rows than it says")

    def _block(self, table: pa.RecordBatch, rows: Array, first: int) -> Block:
        def cells(place: int) -> pa.Array:
            return table[self._names[place]].slice(rows[0], count)

        # Rows are chosen once they are numbers, since pyarrow cannot take from every type.
        count, faults = int(rows[-1] - rows[0]) + 1, Faults()
        samples = self._header.samples(cells, count, faults)
        numbers = first + rows[0] + np.arange(count)
        block = Block(numbers, samples, faults.located(self.path, "row", numbers + 1))
        return block if count == len(rows) else block.take(rows - rows[0])


def _row_values(path: Path, file: pq.ParquetFile, number: int) -> int:
    """How many values the mean row has. A few bytes of Parquet can hold billions."""
    # On damaged metadata `column` aborts the process, while a read of no rows raises.
    next(file.reader.iter_batches(0, [number], use_threads=False), None)
    group = file.metadata.row_group(number)
    values: int = sum(group.column(place).num_values for place in range(group.num_columns))
    if values > ROW_VALUES * max(group.num_rows, 1):
        cause = f"{path} has more than {ROW_VALUES:,} values a row, which is ampify's limit."
        raise InputError(cause, "Check that each row is one sample.")
    return max(values // max(int(group.num_rows), 1), 1)


@contextmanager
def _opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError) as error:
        cause = f"{path} is not a valid Parquet file: {' '.join(str(error).split()).rstrip('.')}."
        raise InputError(cause, "Copy it again, or name its format with --data-format.") from error
