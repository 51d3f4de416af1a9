"""A text file with one sample a line, indexed so that a trainer reads only the bytes it needs."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...formats.tensors import Array
from ..position import FileRecord
from ..ranges import Ranges
from ..samples import Samples, offsets_of
from . import BLOCK_BYTES, PROBED_ROWS, Block, DataFile, Faults
from .lines import Lines, LongLineError, is_gzip, read_pieces, split_lines, unpacked

# The index has an entry for each piece of about this size.
_PIECE_BYTES = 2**16
# How many pieces are counted at once. They should fit the CPU's cache.
_PIECES_COUNTED = 16


class LineParser(ABC):
    def whole_samples(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Joins pieces, where a sample may run on from one into the next."""
        return pieces

    def one_sample_a_line(self, piece: bytes) -> bytes:
        """With as many lines as before, so that they keep their numbers."""
        return piece

    def sample_lines(self, lines: Lines) -> Lines:
        """Without those that hold no sample, such as a header."""
        return lines

    @abstractmethod
    def parse(self, lines: pa.Array, faults: Faults) -> Samples:
        """A sample for each line."""


class TextFile(DataFile):
    def __init__(self, path: Path, parser: LineParser) -> None:
        self.path, self._parser = path, parser
        self.rows, self.probes = 0, ()
        # For each piece, and for the end: its offset in bytes, its first line and its first row.
        self._offsets, self._lines, self._rows = self._index()
        self.size, self.is_seekable = int(self._offsets[-1]), not is_gzip(path)
        self.segments = np.unique(self._rows)[:-1] if self.is_seekable else self._rows[:1]

    def _index(self) -> tuple[Array, Array, Array]:
        """Reads the file through, and parses nothing."""
        sizes: list[int] = []
        line_counts, row_counts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        first, last_lines = 1, list[bytes]()
        with unpacked(self.path) as file:
            unread, pieces = (
                self._parser.whole_samples(read_pieces(file, _PIECE_BYTES)),
                list[bytes](),
            )
            try:
                while True:
                    pieces += islice(unread, _PIECES_COUNTED)
                    if not pieces:
                        break
                    lines, counts = self._split(pieces, first)
                    edges = first + offsets_of(counts)
                    sizes += map(len, pieces)
                    line_counts.append(counts)
                    row_counts.append(np.diff(np.searchsorted(lines.numbers, edges)))
                    self._probe(lines)
                    last_lines += (line.as_buffer().to_pybytes() for line in lines.texts[-2:])
                    first, last_lines, pieces = int(edges[-1]), last_lines[-2:], []
            except LongLineError as error:
                before = sum(int(split_lines([piece], 1)[1][0]) for piece in pieces)
                raise error.explained(self.path, first + before) from None
        # The very last line may be half written.
        self.last_probe = zlib.crc32(last_lines[0]) if last_lines else 0
        return (
            offsets_of(np.array(sizes, np.int64)),
            offsets_of(np.concatenate(line_counts)) + 1,
            offsets_of(np.concatenate(row_counts)),
        )

    def _split(self, pieces: list[bytes], firsts: Array | int) -> tuple[Lines, Array]:
        lines, counts = split_lines(pieces, firsts, self._parser.one_sample_a_line)
        return self._parser.sample_lines(lines), counts

    def _probe(self, lines: Lines) -> None:
        """Counts the next lines, and keeps the checksums of those that are probed."""
        while (row := PROBED_ROWS[len(self.probes)] - self.rows) < len(lines.numbers):
            self.probes += (zlib.crc32(lines.texts[row].as_buffer()),)
        self.rows += len(lines.numbers)

    def has_probe(self, record: FileRecord) -> bool:
        row = max(record.rows - 2, 0)
        [(_, lines)] = self._read(Ranges.of([(row, row + 1)]))
        return zlib.crc32(lines.texts[0].as_buffer()) == record.last_probe

    def blocks(self, rows: Ranges) -> Iterator[Block]:
        for numbers, lines in self._read(rows):
            samples = self._parser.parse(lines.texts, faults := Faults())
            yield Block(numbers, samples, faults.located(self.path, "line", lines.numbers))

    def _read(self, rows: Ranges) -> Iterator[tuple[Array, Lines]]:
        if not len(rows):
            return
        # Only the pieces between the first row and the last are looked at.
        low, high = np.searchsorted(self._rows, [rows.starts[0], rows.stops[-1]], "right")
        needed = low - 1 + rows.parts_touched(self._rows[low - 1 : high + 1])
        # Where only some of their lines are wanted, more pieces make up a block.
        held = int((self._rows[needed + 1] - self._rows[needed]).sum())
        step = max(BLOCK_BYTES // _PIECE_BYTES, 1) * min(held // len(rows), 4)
        with unpacked(self.path) as file:
            for own in np.split(needed, range(step, len(needed), step)):
                pieces = []
                for start, stop in zip(self._offsets[own], self._offsets[own + 1], strict=True):
                    file.seek(int(start))
                    pieces.append(file.read(int(stop - start)))
                lines = self._split(pieces, self._lines[own])[0]
                given = Ranges(self._rows[own], self._rows[own + 1])
                if len(lines.numbers) != len(given):
                    raise self.changed()
                first = int(given.starts[0])
                numbers = rows.within(first, int(given.stops[-1])).numbers() + first
                yield numbers, lines.take(given.count_below(numbers))
