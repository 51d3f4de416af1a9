"""The lines of a text file, plain or gzipped, and the words in them."""

import gzip
import io
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...errors import InputError
from ...files.inputs import unreadable
from ...formats.tensors import Array
from ..samples import Samples
from . import Faults, SampleBlock

LINE_CHARACTERS = 2**24
GZIP_MAGIC = b"\x1f\x8b"

_HEAD_CHARACTERS = 2**18
_SPACE, _NEWLINE = 32, 10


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

    def block(self, path: Path, parse: Callable[[pa.Array, Faults], Samples]) -> SampleBlock:
        return SampleBlock(path, "line", self.numbers, partial(self._parsed, parse))

    def _parsed(
        self, parse: Callable[[pa.Array, Faults], Samples], rows: Array, faults: Faults
    ) -> Samples:
        return parse(self.texts if len(rows) == len(self.texts) else self.texts.take(rows), faults)


def read_lines(path: Path, size: int) -> Generator[Lines, None, None]:
    first = 1
    for text in _texts(path, size):
        if len(text) - text.rfind("\n", 0, -1) > LINE_CHARACTERS:
            number = first + text.count("\n", 0, -1)
            raise InputError(
                f"{path}, line {number}: it is longer than {LINE_CHARACTERS:,} characters, which "
                "is ampify's limit.",
                "Check that this is text with one sample a line.",
            )
        # Files that were joined with `cat` have a byte-order mark for each part.
        text = text.replace("\ufeff", "").replace("\xa0", " ")
        data = np.frombuffer((text if text.endswith("\n") else text + "\n").encode(), np.uint8)
        texts = strings(data, np.append(0, np.flatnonzero(data == _NEWLINE) + 1))
        lines = Lines(texts, np.arange(first, first + len(texts)))
        first += len(texts)
        lines = lines.where(~as_numpy(pc.ascii_is_space(texts)))
        if len(lines.numbers):
            yield lines


def first_lines(path: Path) -> Lines | None:
    with closing(read_lines(path, _HEAD_CHARACTERS)) as found:
        return next(found, None)


def _texts(path: Path, size: int) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            is_gzip = raw.peek(2).startswith(GZIP_MAGIC)
            binary = gzip.GzipFile(fileobj=raw) if is_gzip else raw
            with io.TextIOWrapper(binary, "utf-8", errors="replace") as file:
                while text := file.read(size):
                    yield text + file.readline(LINE_CHARACTERS)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = f"{path} is not a valid gzip file: {error}."
        raise InputError(cause, "It is cut short or damaged; copy it again.") from error
    except OSError as error:
        raise unreadable(path, error) from error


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


def quoted(text: object) -> str:
    return repr(f"{text}"[:40]) + "..." * (len(f"{text}") > 40)
