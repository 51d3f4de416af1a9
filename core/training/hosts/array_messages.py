"""Messages of plain values and arrays, as MessagePack. Reading one runs no code of its sender's."""

from functools import cache
from typing import Any, TypeVar

import msgspec
import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import ITEM_SIZE

_Message = TypeVar("_Message")


def encoded(message: object) -> bytes:
    return _ENCODER.encode(message)


def decoded(data: bytes | memoryview, kind: type[_Message]) -> _Message:
    """Raises `msgspec.DecodeError` for anything that is not of that type."""
    found: _Message = _decoder(kind).decode(data)  # type: ignore[arg-type]
    return found


def _from_array(array: object) -> tuple[str, tuple[int, ...], memoryview]:
    if not isinstance(array, np.ndarray | np.generic):
        raise NotImplementedError(type(array))  # what msgspec expects of its hooks
    return array.dtype.name, array.shape, np.ascontiguousarray(array).ravel().view(np.uint8).data


def _to_array(kind: type, fields: Any) -> Array:
    dtype, shape, data = fields
    if dtype not in ITEM_SIZE:
        raise ValueError(f"{dtype!r} is no dtype of a tensor")
    return np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_from_array)


@cache
def _decoder(kind: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(kind, dec_hook=_to_array)
