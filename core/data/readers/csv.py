"""CSV, with commas, tabs or semicolons: a header, then one sample a line."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError
from ..samples import Samples
from ..slot_map import SlotMap
from . import Faults
from .columns import Header
from .lines import Lines, as_numpy, buffers_of, read_cells
from .text import LineParser
from .values import NUMBER

DELIMITERS = ",\t;"

# Excel's hint, as in sep=;
_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_MOST_TITLE_LINES = 20
_LINES_PROBED = 200
# After this many, the quote that is open is taken for a stray one.
_MOST_PIECES_JOINED = 16


class _Row(NamedTuple):
    """One of a file's first lines, cut into cells."""

    place: int
    delimiter: str
    cells: list[str]


def _first_rows(lines: Sequence[str]) -> list[_Row]:
    """The lines that may be the header: up to the first that is mostly numbers."""
    rows, hint = [], None
    for place, line in enumerate(lines[:_MOST_TITLE_LINES]):
        if match := _SEPARATOR.fullmatch(line):
            hint = match[1] if match[1].isascii() and match[1] != '"' else None
            continue
        delimiter = hint or max(DELIMITERS, key=line.count)
        try:
            cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))]
        except csv.Error:
            continue
        if any(cells):
            rows.append(_Row(place, delimiter, cells))
        numbers = sum(bool(re.match(NUMBER, cell)) for cell in cells)
        if numbers > 1 and 2 * numbers >= sum(map(bool, cells)):
            break
    return rows


def _header_row(rows: Sequence[_Row], slots: SlotMap) -> _Row | None:
    """The one with the most of the program's names. A value may look like a numbered slot."""
    known = {name.lower() for name in (*slots.schema.names, *(slot for slot, _ in slots.pairs))}

    def names(row: _Row) -> int:
        cells = [cell.lower() for cell in row.cells]
        is_named = known.issuperset(cells) or any(c in known and not c.isdecimal() for c in cells)
        return sum(cell in known for cell in cells) if is_named else 0

    best = max(rows, key=names, default=None)
    return best if best and names(best) else None


def has_header(lines: Sequence[str], slots: SlotMap) -> bool:
    rows = _first_rows(lines)
    row = _header_row(rows, slots)
    is_words = row and not all(cell.isdecimal() for cell in row.cells)
    return bool(is_words and row and len(row.cells) > 1) or bool(_SEPARATOR.fullmatch(lines[0]))


class CsvParser(LineParser):
    """How one file is written, as its first lines show."""

    def __init__(self, path: Path, head: Lines, slots: SlotMap) -> None:
        lines = head.texts[:_MOST_TITLE_LINES].to_pylist()
        if not (rows := _first_rows(lines)):
            cause = f"{path}, line {head.numbers[0]}: it is no header."
            raise InputError(cause, "Begin the file with the names of its columns.")
        row = _header_row(rows, slots)
        kept: dict[str, int] | None
        if row is None and len(slots.pairs) == len(rows[0].cells):
            # Without a header, --slots lists the columns.
            row, names, above = rows[0], slots.order, rows[0].place
            kept = slots.kept_places(path)
            slots = SlotMap([f"={feed}" for feed in slots.may_lack], slots.schema)
        else:
            row = row or max(rows, key=lambda row: sum(map(bool, row.cells)))
            names, above, kept = row.cells, row.place + 1, None
        self._delimiter, self._width = row.delimiter, len(names)
        self._titles = pa.array(lines[:above], pa.large_string())
        self._header = Header(path, names, slots, kept)
        probed = self.sample_lines(head).texts[:_LINES_PROBED]
        if len(probed):
            self._header.learn_decimal_mark(self._cells(probed, Faults()).__getitem__)

    def whole_samples(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """A piece with an odd number of quotes may end within a cell."""
        held, quotes = [], 0
        for piece in pieces:
            held.append(piece)
            quotes += piece.count(b'"') if b'"' in piece else 0
            if quotes % 2 == 0 or len(held) == _MOST_PIECES_JOINED:
                yield b"".join(held)
                held, quotes = [], 0
        if held:
            yield b"".join(held)

    def one_sample_a_line(self, piece: bytes) -> bytes:
        """A quoted cell may hold newlines. They become spaces, and blank lines behind its row."""
        if b'"' not in piece:
            return piece
        data = np.frombuffer(piece, np.uint8)
        starts = np.append(0, np.flatnonzero(data == ord("\n")) + 1)
        quotes = np.diff(np.searchsorted(np.flatnonzero(data == ord('"')), starts))
        cell = f'(?:"[^"]*(?:""[^"]*)*"|[^"{self._mark}\\n][^{self._mark}\\n]*|)'
        row = re.compile(f"{cell}(?:{self._mark}{cell}){{{self._width - 1}}}\\n".encode())
        parts, done = [], 0
        for start in starts[:-1][quotes % 2 == 1].tolist():
            if start >= done and (found := row.match(piece, start)):
                ends = b"\n" * found[0].count(b"\n")
                parts += [piece[done:start], found[0][:-1].replace(b"\n", b" "), ends]
                done = found.end()
        return b"".join([*parts, piece[done:]])

    def sample_lines(self, lines: Lines) -> Lines:
        """Without titles and the header, which joined files repeat, and a sheet's empty rows."""
        data, offsets = buffers_of(lines.texts)
        titles, title_offsets = buffers_of(self._titles)
        first_bytes = [*titles[title_offsets[:-1]], *f' \t"{self._delimiter}'.encode()]
        doubted = np.flatnonzero(np.isin(data[offsets[:-1]], first_bytes))
        if not len(doubted):
            return lines
        texts, kept = lines.texts.take(doubted), np.ones(len(lines.numbers), bool)
        is_empty = pc.match_substring_regex(texts, f'^[\\s"{self._mark}]*$')
        kept[doubted] = ~as_numpy(pc.or_(is_empty, pc.is_in(texts, self._titles)))
        return lines.where(kept)

    @property
    def _mark(self) -> str:
        """The delimiter, for a regular expression."""
        return f"\\x{ord(self._delimiter):02x}"

    def parse(self, lines: pa.Array, faults: Faults) -> Samples:
        return self._header.samples(self._cells(lines, faults).__getitem__, len(lines), faults)

    def _cells(self, lines: pa.Array, faults: Faults) -> dict[int, pa.Array]:
        types = dict.fromkeys(self._header.used or [0], "large_string")
        mended = self._mended(lines, faults)
        return read_cells(mended, self._width, types, delimiter=self._delimiter)

    def _wrong_width(self, cells: int) -> str:
        cause = f"it has {cells} cells, not {self._width}"
        if cells > self._width and self._delimiter == ",":
            return f"{cause}; a list or a decimal comma needs quotes"
        return cause

    def _mended(self, lines: pa.Array, faults: Faults) -> pa.Array:
        """Empties the lines that the parser would refuse, or would join to the next."""
        mark, bare = self._mark, lines
        is_bad = np.zeros(len(lines), bool)
        if (buffers_of(lines)[0] == ord('"')).any():
            bare = pc.replace_substring_regex(lines, f'(^|{mark})"(?:[^"]|"")*"', r"\1_")
            is_bad = as_numpy(pc.match_substring_regex(bare, f'(^|{mark})"|(^|{mark})_"'))
            faults.add(np.flatnonzero(is_bad), lambda _: "a quote is not closed")
        data, offsets = buffers_of(bare)
        cells = np.diff(np.searchsorted(np.flatnonzero(data == ord(self._delimiter)), offsets)) + 1
        wrong = np.flatnonzero(cells != self._width)
        faults.add(wrong, lambda n: self._wrong_width(cells[wrong[n]]))
        is_bad = is_bad | (cells != self._width)
        empty = self._delimiter * (self._width - 1) + "\n"
        return pc.if_else(is_bad, empty, lines) if faults else lines
