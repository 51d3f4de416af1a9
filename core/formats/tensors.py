"""Paddle's record of one saved tensor: a header, then the raw elements."""

import math
import os
import struct
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from ..errors import InputError
from ..ir.dtypes import BF16, ITEM_SIZE
from .desc.messages import DTYPE_CODES, DTYPES, TensorDesc
from .limits import RANK

Array = NDArray[Any]

_LOD_LEVELS = 16
_LOD_BYTES = 2**24
_DESC_BYTES = 4096


def numpy_dtype(dtype: str) -> np.dtype[Any]:
    if dtype == BF16 or dtype.startswith("float8"):
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, dtype))
        return extended
    return np.dtype(dtype)


class Record(Struct, frozen=True, eq=False):
    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    # The bytes before the tensor's description: versions and LoD. A vocabulary has neither.
    prefix: bytes | None
    data_start: int
    # A pass's changes, made as the tensor is read: elements that replace those on disk, and
    # factors, each of which multiplies an equal run of the elements.
    held: Array | None = None
    factors: Array | None = None
    # Whether each slice along the first axis is a filter, to be rounded so that its errors cancel.
    is_balanced: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZE[self.dtype]

    def read(self) -> Array:
        if self.held is not None:
            return self.held.copy()
        flat = np.fromfile(self.path, numpy_dtype(self.dtype), self.size, offset=self.data_start)
        self.scale(flat, 0)
        return flat.reshape(self.shape)

    def holding(self, array: Array) -> "Record":
        """For a small tensor, which then stays in memory."""
        return replace(self, dtype=array.dtype.name, shape=array.shape, held=array, factors=None)

    def scaled(self, factors: Array) -> "Record":
        if self.held is None:
            return replace(self, factors=factors)
        runs = self.held.reshape(len(factors), -1) * factors[:, None]
        return self.holding(runs.reshape(self.shape))

    def scale(self, elements: Array, start: int) -> None:
        """Applies the factors, in place, to the elements from number `start` on."""
        if self.factors is not None:
            run = self.size // len(self.factors)
            first, skipped = divmod(start, run)
            factors = self.factors[first : (start + len(elements) - 1) // run + 1]
            elements *= factors.repeat(run)[skipped : skipped + len(elements)]


@lru_cache(maxsize=256)
def header(dtype: str, shape: tuple[int, ...], prefix: bytes | None = bytes(16)) -> bytes:
    if prefix is None:
        return b""
    desc: bytes = TensorDesc(data_type=DTYPE_CODES[dtype], dims=shape).SerializeToString()
    return prefix + struct.pack("<i", len(desc)) + desc


def encode_tensor(array: Array) -> bytes:
    return header(array.dtype.name, array.shape) + array.tobytes()


def read_record(file: BinaryIO, path: Path, file_size: int, name: str) -> Record:
    """Reads the header at the file's position, and moves past the tensor."""
    left = file_size - file.tell()

    def spend(count: int) -> int:
        nonlocal left
        if count > left:
            raise InputError(
                f"{path} ends inside {name} (needs {count:,} bytes, has {left:,}).",
                "The file is cut short, or belongs to another model; copy or download it again.",
            )
        left -= count
        return count

    prefix = file.read(spend(12))
    if prefix.startswith(b"version htt"):
        raise InputError(
            f"{path} is a Git LFS pointer.", "Fetch the real file with `git lfs pull`."
        )
    version, levels = struct.unpack("<IQ", prefix)
    if version != 0 or levels > _LOD_LEVELS:
        raise _foreign(path, name)
    for _ in range(levels):
        prefix += file.read(spend(8))
        if (length := int.from_bytes(prefix[-8:], "little")) > _LOD_BYTES:
            raise _foreign(path, name)
        prefix += file.read(spend(length))
    version, length = struct.unpack("<Ii", file.read(spend(8)))
    if version != 0 or not 0 < length <= _DESC_BYTES:
        raise _foreign(path, name)
    if (described := _described(file.read(spend(length)))) is None:
        raise _foreign(path, name)
    record = Record(name, path, *described, prefix + bytes(4), file_size - left)
    file.seek(spend(record.nbytes), os.SEEK_CUR)
    return record


@lru_cache(maxsize=256)
def _described(data: bytes) -> tuple[str, tuple[int, ...]] | None:
    try:
        desc = TensorDesc.FromString(data)
    except DecodeError:
        return None
    shape = tuple(desc.dims)
    is_sound = desc.data_type in DTYPES and len(shape) <= RANK and min(shape, default=0) >= 0
    return (DTYPES[desc.data_type], shape) if is_sound else None


def _foreign(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} holds no Paddle tensor where {name} should be.",
        "Give the weight file that was saved with this program, with --params.",
    )
