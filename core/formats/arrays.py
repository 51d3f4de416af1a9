"""Reads a user's .npz, trusting neither its sizes nor its contents."""

import math
import warnings
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ..errors import InputError
from .files import require_file, unreadable
from .limits import most_expanded
from .tensors import Array

_MOST_ARRAYS = 100_000
_CHUNK_BYTES = 2**22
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


def read_arrays(path: Path) -> dict[str, Array]:
    """Every array of an .npz, by name. Only numbers and booleans are admitted."""
    try:
        require_file(path)
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            _check_sizes(path, members)
            return {m.filename.removesuffix(".npy"): _read(path, archive, m) for m in members}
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


def _read(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    name = member.filename.removesuffix(".npy")
    with archive.open(member) as file:
        shape, is_fortran, dtype = _header(file)
        if dtype.kind not in "biufc":
            what = "pickled objects" if dtype.hasobject else f"{dtype} values"
            raise InputError(f"{path} holds {what} under {name!r}, not numbers.", _RESAVE)
        nbytes = math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or nbytes != member.file_size - file.tell():
            raise ValueError(f"{name!r} does not hold the {list(shape)} values that it claims")
        data = np.empty(nbytes, np.uint8)
        for start in range(0, nbytes, _CHUNK_BYTES):
            chunk = data[start : start + _CHUNK_BYTES]
            if file.readinto(chunk) != len(chunk):  # type: ignore[attr-defined]
                raise ValueError(f"{name!r} is cut short")
    array = data.view(dtype).reshape(shape, order="F" if is_fortran else "C")
    return np.asarray(array, dtype.newbyteorder("="), order="C")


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
