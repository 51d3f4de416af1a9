"""CSV, with commas, tabs or semicolons: a header, then one sample a line."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..samples import Samples
from ..schema import Schema, parse_slots
from . import Faults, SampleBlock
from .columns import Header
from .lines import Lines, as_numpy, buffers_of, read_cells, read_lines

DELIMITERS = ",\t;"


class CsvReader:
    def __init__(self, path: Path, head: Lines, schema: Schema, slots: Sequence[str]) -> None:
        self._schema, self._slots = schema, slots
        self.warnings = _Dialect(path, head, schema, slots).header.warnings

    def blocks(self, path: Path, size: int) -> Iterator[SampleBlock]:
        dialect = None
        for lines in read_lines(path, size):
            dialect = dialect or _Dialect(path, lines, self._schema, self._slots)
            if len((rows := dialect.rows(lines)).numbers):
                yield rows.block(path, dialect.parse)


class _Dialect:
    """How one file is written, as its first line shows."""

    def __init__(self, path: Path, head: Lines, schema: Schema, slots: Sequence[str]) -> None:
        first = head.texts[0].as_py()
        self._delimiter = max(DELIMITERS, key=first.count)
        try:
            names = [name.strip() for name in next(csv.reader([first], delimiter=self._delimiter))]
        except csv.Error as error:
            cause = f"{path}, line {head.numbers[0]}: it is no header ({error})."
            raise InputError(cause, "Begin the file with the names of its columns.") from error
        pairs = parse_slots(slots, schema)
        known = {*schema.names, *(slot for slot, _ in pairs)}
        self._title = first
        # Without a header, --slots lists the columns. A value may look like a numbered slot.
        words = (name for name in names if not name.isdecimal())
        if len(pairs) == len(names) and not known.issuperset(names) and known.isdisjoint(words):
            self._title, names, slots = "", [feed or slot for slot, feed in pairs], ()
        self._width = len(names)
        self.header = Header(path, names, schema, slots)

    def rows(self, lines: Lines) -> Lines:
        """Without the header, which joined files repeat, and a spreadsheet's empty rows."""
        is_empty = pc.match_substring_regex(lines.texts, f'^[\\s"{self._delimiter}]*$')
        return lines.where(~as_numpy(pc.or_(is_empty, pc.equal(lines.texts, self._title))))

    def parse(self, lines: pa.Array, faults: Faults) -> Samples:
        types = dict.fromkeys(self.header.used, "large_string")
        cells = read_cells(
            self._mended(lines, faults), self._width, types, delimiter=self._delimiter
        )
        return self.header.samples(cells.__getitem__, len(lines), faults)

    def _mended(self, lines: pa.Array, faults: Faults) -> pa.Array:
        """Empties the lines that the parser would refuse, or would join to the next."""
        mark, bare = self._delimiter, lines
        is_bad = np.zeros(len(lines), bool)
        if (buffers_of(lines)[0] == ord('"')).any():
            bare = pc.replace_substring_regex(lines, f'(^|{mark})"(?:[^"]|"")*"', r"\1_")
            is_bad = as_numpy(pc.match_substring_regex(bare, f'(^|{mark})"|(^|{mark})_"'))
            faults.add(np.flatnonzero(is_bad), lambda _: "a quote is not closed on this line")
        data, offsets = buffers_of(bare)
        cells = np.diff(np.searchsorted(np.flatnonzero(data == ord(mark)), offsets)) + 1
        wrong = np.flatnonzero(cells != self._width)
        faults.add(wrong, lambda n: f"it has {cells[wrong[n]]} cells, not {self._width}")
        is_bad = is_bad | (cells != self._width)
        return pc.if_else(is_bad, mark * (self._width - 1) + "\n", lines) if faults else lines
