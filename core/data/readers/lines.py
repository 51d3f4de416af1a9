"""The lines of a text file, plain or gzipped, and the words in them."""

import gzip
import re
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from ...files.inputs import unreadable
from ...formats.tensors import Array
from ..samples import spans

try:  # It unpacks three times as fast, and the extras install it.
    _gzip, _zlib = import_module("isal.igzip"), import_module("isal.isal_zlib")
except ImportError:
    _gzip, _zlib = gzip, zlib

LINE_BYTES = 2**24

_GZIP_MAGIC = b"\x1f\x8b"
_LINE_END = re.compile(rb"[\r\n]")
_HEAD_BYTES = 2**17
_SPACE, _NEWLINE = 32, 10
_CHARACTERS_SHOWN = 40


def as_numpy(given: pa.Array) -> Array:
    found: Array = given.to_numpy(zero_copy_only=False)
    return found


def strings(data: Array, offsets: Array) -> pa.Array:
    """The bytes between each offset and the next, without a copy."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def buffers_of(texts: pa.Array) -> tuple[Array, Array]:
    """The reverse of `strings`."""
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], ends - ends[0]


@dataclass(frozen=True)
class Lines:
    """Lines that are not blank, each with its newline, and their numbers in the file."""

    texts: pa.Array
    numbers: Array

    def where(self, kept: Array) -> "Lines":
        return self if kept.all() else Lines(self.texts.filter(pa.array(kept)), self.numbers[kept])

    def take(self, rows: Array) -> "Lines":
        """`rows` rise."""
        if rows[-1] - rows[0] == len(rows) - 1:
            return Lines(self.texts.slice(rows[0], len(rows)), self.numbers[rows])
        return Lines(self.texts.take(rows), self.numbers[rows])


def split_lines(
    pieces: Sequence[bytes], firsts: Array | int, prepared: Callable[[bytes], bytes] = bytes
) -> tuple[Lines, Array]:
    """The lines of some pieces of a file, and how many each piece has, blank ones included.

    `firsts` has the number of each piece's first line. One number is for pieces that adjoin.
    """
    pieces = [prepared(_plain(piece)) for piece in pieces]
    data = np.frombuffer(b"".join(pieces), np.uint8)
    ends = np.flatnonzero(data == _NEWLINE) + 1
    counts = np.diff(np.searchsorted(ends, np.cumsum(list(map(len, pieces))), "right"), prepend=0)
    numbers = firsts + np.arange(len(ends)) if isinstance(firsts, int) else spans(firsts, counts)
    offsets = np.append(0, ends)
    lines = Lines(strings(data, offsets), numbers)
    if (data[offsets[:-1]] <= _SPACE).any():
        lines = lines.where(~as_numpy(pc.ascii_is_space(lines.texts)))
    return lines, counts


def _plain(piece: bytes) -> bytes:
    """As valid UTF-8, with a newline at the end of every line."""
    if not piece.isascii():
        # Files that were joined with `cat` have a byte-order mark for each part.
        text = piece.decode(errors="replace")
        piece = text.replace("\ufeff", "").replace("\xa0", " ").replace("\u2212", "-").encode()
    if b"\r" in piece:
        piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return piece if piece.endswith(b"\n") else piece + b"\n"


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            yield _gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw
    except (gzip.BadGzipFile, _zlib.error, EOFError) as error:
        cause = f"{path} is not a valid gzip file: {error}."
        raise InputError(cause, "It is cut short or damaged; copy it again.") from error
    except OSError as error:
        raise unreadable(path, error) from error


def is_gzip(path: Path) -> bool:
    with unpacked(path) as file:
        return isinstance(file, gzip.GzipFile)


class LongLineError(Exception):
    def explained(self, path: Path, number: int) -> InputError:
        return InputError(
            f"{path}, line {number}: it is longer than {LINE_BYTES:,} bytes, which is ampify's "
            "limit.",
            "Check that this is text with one sample a line.",
        )


def read_pieces(file: IO[bytes], size: int) -> Iterator[bytes]:
    """The bytes as they are, about `size` at a time, cut at the ends of lines."""
    begun: list[bytes] = []
    while data := file.read(size):
        room = max(LINE_BYTES - sum(map(len, begun)), 0)
        if room < len(data) and not _LINE_END.search(data, 0, room + 1):
            raise LongLineError
        # A last \r may be the first half of a line's end.
        if end := data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1:
            yield b"".join([*begun, memoryview(data)[:end]])
            begun = []
        begun.append(data[end:])
    if rest := b"".join(begun):
        yield rest


def read_lines(path: Path, size: int) -> Generator[Lines, None, None]:
    first = 1
    with unpacked(path) as file:
        try:
            for piece in read_pieces(file, size):
                lines, counts = split_lines([piece], first)
                first += int(counts[0])
                if len(lines.numbers):
                    yield lines
        except LongLineError as error:
            raise error.explained(path, first) from None


def first_lines(path: Path) -> Lines | None:
    with closing(read_lines(path, _HEAD_BYTES)) as found:
        return next(found, None)


def read_cells(
    lines: pa.Array, width: int, types: Mapping[int, str], **dialect: str | bool
) -> dict[int, pa.Array]:
    """The columns in `types`, of lines with `width` cells each. Raises ArrowInvalid."""
    data, _ = buffers_of(lines)
    wanted = {str(place): kind for place, kind in types.items()}
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        pyarrow.csv.ReadOptions(
            column_names=list(map(str, range(width))), use_threads=False, block_size=len(data) + 1
        ),
        pyarrow.csv.ParseOptions(ignore_empty_lines=False, **dialect),
        pyarrow.csv.ConvertOptions(
            column_types=wanted, include_columns=list(wanted), null_values=[], check_utf8=False
        ),
    )
    return {place: column.chunk(0) for place, column in zip(types, table.columns, strict=True)}


class Words:
    """The words of some lines: word `n` is `data[starts[n]:ends[n]]`."""

    def __init__(self, lines: pa.Array) -> None:
        self.data, offsets = buffers_of(lines)
        self.ends = np.flatnonzero(self.data <= _SPACE).astype(np.int32)
        self.starts = np.zeros_like(self.ends)
        np.add(self.ends[:-1], 1, out=self.starts[1:])
        if not (filled := self.starts < self.ends).all():
            self.starts, self.ends = self.starts[filled], self.ends[filled]
        # Line `n` has the words from `firsts[n]` up to `firsts[n + 1]`.
        self.firsts = np.searchsorted(self.starts, offsets.astype(np.int32))

    def between(self, *edges: Array) -> pa.Array:
        """Every word in `len(edges)` pieces, each of which runs from its edge to the next."""
        offsets = np.empty(len(edges) * len(self.starts) + 1, np.int64)
        offsets[-1] = len(self.data)
        for place, edge in enumerate(edges):
            offsets[place : -1 : len(edges)] = edge
        return strings(self.data, offsets)

    def shown(self, word: int) -> str:
        return quoted(self.data[self.starts[word] : self.ends[word]].tobytes().decode())


def quoted(value: object) -> str:
    text = str(value)
    return repr(text) if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]!r}..."
