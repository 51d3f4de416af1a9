"""Parquet, with a column of numbers, or of lists of them, for each feed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError
from ...formats.tensors import Array
from ..samples import Samples
from ..schema import Schema
from . import Faults, SampleBlock
from .columns import Header

ROW_VALUES = 2**22

_BUFFER_BYTES = 2**16
_VALUE_BYTES = 4


class ParquetReader:
    def __init__(self, path: Path, schema: Schema, slots: Sequence[str]) -> None:
        self._schema, self._slots = schema, slots
        with _opened(path) as file:
            self.warnings = Header(path, file.schema_arrow.names, schema, slots).warnings

    def blocks(self, path: Path, size: int) -> Iterator[SampleBlock]:
        with _opened(path) as file:
            names, first = file.schema_arrow.names, 1
            header = Header(path, names, self._schema, self._slots)
            wanted = list(dict.fromkeys(names[place] for place in header.used))
            if len(wanted) < len(header.used):
                raise InputError(f"{path} has two columns of one name.", "Rename one of them.")
            for group in range(file.num_row_groups):
                rows = size // (_VALUE_BYTES * _row_values(path, file, group))
                for table in file.iter_batches(rows + 1, [group], wanted, use_threads=False):
                    table.validate(full=True)
                    numbers = np.arange(first, first + len(table))
                    first += len(table)
                    yield SampleBlock(path, "row", numbers, partial(_parsed, header, names, table))


def _parsed(
    header: Header, names: list[str], table: pa.RecordBatch, rows: Array, faults: Faults
) -> Samples:
    return header.samples(lambda place: table[names[place]].take(rows), len(rows), faults)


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
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = f"{path} is not a valid Parquet file: {' '.join(str(error).split()).rstrip('.')}."
        raise InputError(cause, "Copy it again, or name its format with --data-format.") from error
