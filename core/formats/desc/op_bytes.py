"""Takes a ProgramDesc's ops out of its bytes, and puts them back.

Most of a file is its ops' call stacks. Protobuf would copy them several times over, and would
build a message for every two bytes of a hostile file before anything could count them.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from ..limits import Budget, MalformedError
from .messages import OpDesc, ProgramDesc

Bytes = bytes | memoryview

_BLOCKS_TAG, _OPS_TAG = 0x0A, 0x22
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10
# An op of this size cannot hold enough fields to do harm before they are counted.
_SMALL_OP_BYTES = 2**18
_COUNTED_TOGETHER = 1024


def split_ops(data: bytes, budget: Budget) -> tuple[Any, list[list[Bytes]]]:
    """The program without its ops, and the bytes of each block's ops."""
    outline, ops, view = list[Bytes](), list[list[Bytes]](), memoryview(data)
    for tag, start, contents, stop in _fields(data, 0, len(data)):
        if tag != _BLOCKS_TAG:
            budget.spend(values=1)
            outline.append(data[start:stop])
            continue
        budget.spend(blocks=1)
        own, rest = list[Bytes](), list[Bytes]()
        fields = _fields(data, contents, stop)
        while batch := list(islice(fields, _COUNTED_TOGETHER)):
            found = [view[inside:end] for tag, _, inside, end in batch if tag == _OPS_TAG]
            budget.spend(ops=len(found), values=len(batch) - len(found))
            own += found
            rest += [data[begin:end] for tag, begin, _, end in batch if tag != _OPS_TAG]
        ops.append(own)
        outline += _framed(_BLOCKS_TAG, rest)
    return ProgramDesc.FromString(b"".join(outline)), ops


def parse_op(data: Bytes, budget: Budget) -> Any:
    if len(data) > _SMALL_OP_BYTES:
        for _ in _fields(data, 0, len(data)):
            budget.spend(values=1)
    return OpDesc.FromString(data)


def join_ops(outline: Any, ops: Mapping[int, list[Bytes]]) -> list[Bytes]:
    """The inverse of `split_ops`, in pieces, with every field where protobuf would write it."""
    data, parts, index = outline.SerializeToString(), list[Bytes](), 0
    for tag, start, contents, stop in _fields(data, 0, len(data)):
        if tag != _BLOCKS_TAG:
            parts.append(data[start:stop])
            continue
        later = (at for tag, at, _, _ in _fields(data, contents, stop) if tag > _OPS_TAG)
        middle = next(later, stop)
        framed = [part for op in ops.get(index, ()) for part in (_frame(_OPS_TAG, len(op)), op)]
        parts += _framed(_BLOCKS_TAG, [data[contents:middle], *framed, data[middle:stop]])
        index += 1
    return parts


def _fields(data: Bytes, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where it starts, where its contents start, and where it stops."""
    while position < end:
        start, tag = position, data[position]
        is_usual = tag & 0x87 == _SIZED and position + 2 < end
        # Nearly all are variables and ops, whose lengths take one byte or two.
        if is_usual and (low := data[position + 1]) < 0x80:
            length, position = low, position + 2
        elif is_usual and (high := data[position + 2]) < 0x80:
            length, position = low - 0x80 + (high << 7), position + 3
        else:
            tag, position = _varint(data, position, end)
            if tag & 7 == _SIZED:
                length, position = _varint(data, position, end)
            elif tag & 7 == _VARINT:
                length = _varint(data, position, end)[1] - position
            else:
                length = {_FIXED64: 8, _FIXED32: 4}.get(tag & 7, end)
        if (stop := position + length) > end:
            raise MalformedError("its protobuf does not parse")
        yield tag, start, position, stop
        position = stop


def _varint(data: Bytes, start: int, end: int) -> tuple[int, int]:
    number = 0
    for position in range(start, min(end, start + _LONGEST_VARINT)):
        number |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return number, position + 1
    raise MalformedError("its protobuf does not parse")


def _framed(tag: int, parts: list[Bytes]) -> list[Bytes]:
    return [_frame(tag, sum(map(len, parts))), *parts]


@lru_cache(maxsize=4096)
def _frame(tag: int, length: int) -> bytes:
    frame = [tag]
    while length > 0x7F:
        frame.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*frame, length])
