"""What CSV and Parquet share: named columns, whose cells hold one value, several or none."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ...formats.tensors import Array
from ..samples import Samples, offsets_of
from ..schema import Schema, absence_warnings, feeds_by_column, feeds_by_slot
from . import Faults
from .lines import as_numpy, buffers_of, strings
from .values import column_of

_SPACE = ord(" ")
# Lists are written as 1 2, 1|2 or [1, 2].
_SPACED = np.frombuffer(bytes.maketrans(b"\t\r\n,;|[]", b" " * 8), np.uint8)


class Header:
    """Which of a file's columns fill each feed."""

    def __init__(
        self, path: Path, names: Sequence[str], schema: Schema, slots: Sequence[str]
    ) -> None:
        self._path, self._names, self._fields = path, names, schema.fields()
        self._places = feeds_by_column(names, feeds_by_slot(slots, schema))
        self.used = sorted(place for places in self._places.values() for place in places)
        self.warnings = absence_warnings(str(path), names, self._places, schema)

    def samples(self, cells: Callable[[int], pa.Array], rows: int, faults: Faults) -> Samples:
        absent = [(pa.array([], pa.int64()), np.zeros(rows, np.int64))]
        columns = {}
        for field in self._fields:
            parts = [self._values(cells(n), n) for n in self._places.get(field.name, ())]
            columns[field.name] = column_of(field, parts or absent, faults)
        return Samples(columns, {})

    def _values(self, cells: pa.Array, place: int) -> tuple[pa.Array, Array]:
        """The values in the cells, and how many each cell has."""
        kind, types = cells.type, pa.types
        if types.is_dictionary(kind):
            return self._values(cells.dictionary_decode(), place)
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            values, counts = self._values(cells.flatten(), place)
            return values, _sums(counts, as_numpy(pc.list_value_length(cells).fill_null(0)))
        if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
            return cells.drop_null(), as_numpy(cells.is_valid()).astype(np.int64)
        if kind in (pa.string(), pa.large_string(), pa.null()) or types.is_decimal(kind):
            return _words(cells.cast(pa.large_string()).fill_null(""))
        raise InputError(
            f"{self._path} holds {kind} in the column {self._names[place]}.",
            "Save it as numbers, or as lists of numbers.",
        )


def _words(cells: pa.Array) -> tuple[pa.Array, Array]:
    data, offsets = buffers_of(cells)
    data = _SPACED.take(data)
    words, counts = cells, np.ones(len(cells), np.int64)
    if (data == _SPACE).any():
        lists = pc.ascii_split_whitespace(strings(data, offsets))
        words, counts = lists.flatten(), np.diff(as_numpy(lists.offsets))
    filled = np.diff(buffers_of(words)[1]) > 0
    if filled.all():
        return words, counts.astype(np.int64, copy=False)
    return words.filter(pa.array(filled)), _sums(filled, counts)


def _sums(numbers: Array, lengths: Array) -> Array:
    """The sum of each run of `lengths[n]` numbers."""
    return np.diff(offsets_of(numbers)[offsets_of(lengths)])
