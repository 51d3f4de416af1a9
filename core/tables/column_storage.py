"""Arrays that grow at their end, in memory or in a file."""

import errno
import mmap
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from ..errors import RunError
from ..formats.tensors import Array

_LEAST_WINDOW_BYTES, _MOST_WINDOWS = 2**25, 256


class Column(Protocol):
    def take(self, places: Array) -> Array: ...

    def put(self, places: Array, values: Array) -> None: ...

    def append(self, values: Array) -> None: ...

    def truncate(self, count: int) -> None: ...


class MemoryColumn:
    """It grows in place and by little, since doubling would double a table's peak memory."""

    def __init__(self, dtype: Any, shape: tuple[int, ...] = ()) -> None:
        self._room: Array = np.zeros((1, *shape), dtype)
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def values(self) -> Array:
        """Its own memory, which must not be kept past the next `append`."""
        return self._room[: self._count]

    def take(self, places: Array) -> Array:
        return self._room.take(places, axis=0)

    def put(self, places: Array, values: Array) -> None:
        self._room[places] = values

    def append(self, values: Array) -> None:
        start, self._count = self._count, self._count + len(values)
        if self._count > len(self._room):
            height = self._count + max(self._count // 64, 256)
            self._room.resize((height, *self._room.shape[1:]), refcheck=False)
        self._room[start : self._count] = values

    def truncate(self, count: int) -> None:
        self._count = count


def _new_file(path: Path) -> IO[bytes]:
    """One that a role of an earlier attempt cannot write to."""
    if sys.platform == "win32":
        # That role may still have its file open, which Windows then cannot remove.
        return tempfile.TemporaryFile(buffering=0, prefix=f"{path.name}-", dir=path.parent)
    path.unlink(missing_ok=True)
    return path.open("x+b", buffering=0)


class DiskColumn:
    """Rows in a file, of which one window is mapped at a time.

    So neither the resident memory nor the address space follows the file's size.
    """

    def __init__(self, path: Path, dtype: Any, width: int) -> None:
        self._path, self._dtype, self._width = path, np.dtype(dtype), width
        self._row_bytes, self._count = self._dtype.itemsize * width, 0
        self._file = _new_file(path)
        self._mapped: tuple[range, Array] | None = None

    def __del__(self) -> None:
        if file := getattr(self, "_file", None):
            file.close()

    def take(self, places: Array) -> Array:
        found = np.empty((len(places), self._width), self._dtype)
        for own, window, rows in self._windows(places):
            found[own] = window.take(rows, axis=0)
        return found

    def put(self, places: Array, values: Array) -> None:
        for own, window, rows in self._windows(places):
            window[rows] = values[own]

    def append(self, values: Array) -> None:
        """Writes, since a full disk ends a process that stores into a mapping with SIGBUS."""
        data = np.ascontiguousarray(values, self._dtype).reshape(-1).view(np.uint8).data
        done = 0
        try:
            self._file.seek(self._count * self._row_bytes)
            while done < len(data):
                done += self._file.write(data[done:])
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            cause = f"{self._path} cannot grow: {error.strerror}."
            raise RunError(cause, "Free some space, or name another --table-dir.") from error
        self._count += len(values)

    def truncate(self, count: int) -> None:
        self._mapped, self._count = None, count
        self._file.truncate(count * self._row_bytes)

    def _windows(self, places: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each window: which of the places lie in it, its rows, and their places in it."""
        least = _LEAST_WINDOW_BYTES // self._row_bytes
        height = 1 << max(least, self._count // _MOST_WINDOWS, 1).bit_length() - 1
        order = np.argsort(places)
        ordered = places[order]
        for start in (np.unique(ordered // height) * height).tolist():
            span = range(start, min(start + height, self._count))
            first, last = ordered.searchsorted([span.start, span.stop])
            yield order[first:last], self._window(span), ordered[first:last] - start

    def _window(self, span: range) -> Array:
        if not self._mapped or self._mapped[0] != span:
            self._mapped = None
            offset, size = span.start * self._row_bytes, len(span) * self._row_bytes
            skipped = offset % mmap.ALLOCATIONGRANULARITY
            memory = mmap.mmap(self._file.fileno(), size + skipped, offset=offset - skipped)
            if sys.platform != "win32":
                memory.madvise(mmap.MADV_RANDOM)
            rows = np.frombuffer(memory, self._dtype, offset=skipped).reshape(-1, self._width)
            self._mapped = span, rows
        return self._mapped[1]
