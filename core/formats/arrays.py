"""Reads a user's .npz, trusting neither its sizes nor its contents."""

import math
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..errors import InputError
from ..files.inputs import require_file, unreadable
from .limits import most_expanded
from .tensors import Array

_MOST_ARRAYS = 100_000
_CHUNK_BYTES = 2**22
# Whoever sorts rows keeps a few numbers for each.
_LEAST_ROW_BYTES = 64
_RESAVE = "Save the arrays again with numpy.savez(path, NAME=array)."
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError),
    *(SyntaxError, TokenError, TypeError),
)


class Lod(NamedTuple):
    """Rows that form sequences, with the offsets at which those start, outermost level first."""

    values: Array
    offsets: tuple[tuple[int, ...], ...]


def values_of(tensor: Array | Lod) -> Array:
    return tensor.values if isinstance(tensor, Lod) else tensor


def lod_offsets(given: Any, rows: int) -> tuple[int, ...] | None:
    """One level of offsets, if these are whole numbers that rise from 0 to `rows`."""
    offsets = np.squeeze(given)
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or not offsets.size:
        return None
    rises = offsets[0] == 0 and offsets[-1] == rows and all(offsets[1:] >= offsets[:-1])
    return tuple(offsets.tolist()) if rises else None


def would_wrap(array: Array, dtype: np.dtype[Any]) -> bool:
    """Whether `array` holds integers beyond the range of the integer `dtype`."""
    if not (array.size and array.dtype.kind in "iu" and dtype.kind in "iu"):
        return False
    return int(array.min()) < np.iinfo(dtype).min or int(array.max()) > np.iinfo(dtype).max


def read_arrays(path: Path, admits_text: bool = False) -> dict[str, Array]:
    """Every array of an .npz, by name: numbers and booleans, and never pickled objects."""
    with closing(ArrayFile(path, admits_text)) as file:
        return {name: file.read(name) for name in file.members}


class ArrayFile:
    """An open .npz, of which single arrays can be read, or a few rows at a time."""

    def __init__(self, path: Path, admits_text: bool = False) -> None:
        self._path, self._kinds = path, "biufcSU" if admits_text else "biufc"
        with self._explaining():
            require_file(path)
            self._archive = zipfile.ZipFile(path)
            _check_sizes(path, members := self._archive.infolist())
        self.members = {member.filename.removesuffix(".npy"): member for member in members}

    def close(self) -> None:
        self._archive.close()

    def headers(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Each array's shape and dtype."""
        found = {}
        for name in self.members:
            with self._opened(name) as (_, shape, _, dtype):
                found[name] = shape, dtype.name
        return found

    def read(self, name: str) -> Array:
        with self._opened(name) as (file, shape, is_fortran, dtype):
            array = _values(file, name, math.prod(shape), dtype)
            return np.asarray(array.reshape(shape, order="F" if is_fortran else "C"), order="C")

    def rows(self, name: str, shape: tuple[int, ...]) -> Iterator[Array]:
        """The array, which must have that shape, as runs of flat rows."""
        with self._opened(name) as (file, found, is_fortran, dtype):
            if (found or (1,)) != shape:
                raise ValueError(f"{name!r} is not the {list(shape)} array that is expected")
            width = math.prod(shape[1:])
            if is_fortran:
                yield self.read(name).reshape(shape[0], width)
                return
            at_once = max(_CHUNK_BYTES // max(width * dtype.itemsize, _LEAST_ROW_BYTES), 1)
            for start in range(0, shape[0], at_once):
                count = min(at_once, shape[0] - start)
                yield _values(file, name, count * width, dtype).reshape(count, width)

    @contextmanager
    def _opened(
        self, name: str
    ) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[Any]]]:
        with self._explaining():
            if name not in self.members:
                raise ValueError(f"it lacks {name!r}")
            with self._archive.open(member := self.members[name]) as file:
                shape, is_fortran, dtype = _header(file)
                if dtype.kind not in self._kinds or not dtype.itemsize:
                    what = "pickled objects" if dtype.hasobject else f"{dtype} values"
                    cause = f"{self._path} holds {what} under {name!r}, not numbers."
                    raise InputError(cause, _RESAVE)
                nbytes = math.prod(shape) * dtype.itemsize
                if min(shape, default=0) < 0 or nbytes != member.file_size - file.tell():
                    cause = f"{name!r} does not hold the {list(shape)} values that it claims"
                    raise ValueError(cause)
                yield file, shape, is_fortran, dtype

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        path = self._path
        try:
            yield
        except OSError as error:
            raise unreadable(path, error) from error
        except _DAMAGE as error:
            raise InputError(f"{path} is not a valid .npz file: {error}.", _RESAVE) from error
        except MemoryError:
            raise InputError(f"{path} does not fit in memory.", "Split it into several.") from None


def array_files(path: Path) -> list[Path]:
    """`path` itself, or the .npz files in that folder."""
    try:
        if not path.is_dir():
            return [path]
        found = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npz")
    except OSError as error:
        raise unreadable(path, error) from error
    if not found:
        raise InputError(f"{path} holds no .npz file.", _RESAVE)
    return found


def _check_sizes(path: Path, members: list[zipfile.ZipInfo]) -> None:
    if len(members) > _MOST_ARRAYS:
        raise ValueError(f"it holds more than {_MOST_ARRAYS:,} arrays")
    # Python unpacks the other methods without a bound on each step's output.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("it is compressed in a way that NumPy does not write")
    packed, expanded = path.stat().st_size, sum(member.file_size for member in members)
    if expanded > most_expanded(packed):
        raise InputError(
            f"{path} would expand from {packed:,} to {expanded:,} bytes, past ampify's limit.",
            "If the data is real, save it uncompressed with numpy.savez, or in several files.",
        )


def _values(file: IO[bytes], name: str, count: int, dtype: np.dtype[Any]) -> Array:
    data = np.empty(count * dtype.itemsize, np.uint8)
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES]
        if file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
            raise ValueError(f"{name!r} is cut short")
    return np.asarray(data.view(dtype), dtype.newbyteorder("="))


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    # NumPy writes the later versions only for records, and they let a header be 4 GB long.
    version = npy.read_magic(file)
    if version != (1, 0) and any(file.peek(4)[2:4]):  # type: ignore[attr-defined]
        raise ValueError("an array's header is too long")
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        header: tuple[tuple[int, ...], bool, np.dtype[Any]] = read(file)
    return header
