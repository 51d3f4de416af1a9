"""Takes a ProgramDesc's ops out of its bytes, and puts them back.

Most of a file is its ops' call stacks. Protobuf would copy them several times over, and would
build a message for every two bytes of a hostile file before anything could count them.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from .desc_schema import OpDesc, ProgramDesc
from .limits import Budget, MalformedError

_BLOCKS_TAG, _OPS_TAG = 0x0A, 0x22
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10
# An op of this size cannot hold enough fields to do harm before they are counted.
_SMALL_OP_BYTES = 2**18


def split_ops(data: bytes, budget: Budget) -> tuple[Any, list[list[bytes]]]:
    """The program without its ops, and the bytes of each block's ops."""
    outline, ops = [], list[list[bytes]]()
    for tag, start, contents, stop in _fields(data, 0, len(data)):
        if tag != _BLOCKS_TAG:
            budget.spend(values=1)
            outline.append(data[start:stop])
            continue
        budget.spend(blocks=1)
        ops.append([])
        rest = []
        for tag, field_start, op_start, field_stop in _fields(data, contents, stop):
            budget.spend(ops=tag == _OPS_TAG, values=tag != _OPS_TAG)
            if tag == _OPS_TAG:
                ops[-1].append(data[op_start:field_stop])
            else:
                rest.append(data[field_start:field_stop])
        outline += _framed(_BLOCKS_TAG, rest)
    return ProgramDesc.FromString(b"".join(outline)), ops


def parse_op(data: bytes, budget: Budget) -> Any:
    if len(data) > _SMALL_OP_BYTES:
        for _ in _fields(data, 0, len(data)):
            budget.spend(values=1)
    op = OpDesc.FromString(data)
    budget.spend(attributes=len(op.attrs) + len(op.inputs) + len(op.outputs))
    return op


def join_ops(outline: Any, ops: Mapping[int, list[bytes]]) -> bytes:
    """The inverse of `split_ops`, with every field where protobuf would write it."""
    data, parts, index = outline.SerializeToString(), [], 0
    for tag, start, contents, stop in _fields(data, 0, len(data)):
        if tag != _BLOCKS_TAG:
            parts.append(data[start:stop])
            continue
        later = (at for tag, at, _, _ in _fields(data, contents, stop) if tag > _OPS_TAG)
        middle = next(later, stop)
        framed = [part for op in ops.get(index, ()) for part in _framed(_OPS_TAG, [op])]
        parts += _framed(_BLOCKS_TAG, [data[contents:middle], *framed, data[middle:stop]])
        index += 1
    return b"".join(parts)


def _fields(data: bytes, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and where it starts, where its contents start, and where it stops."""
    while position < end:
        start = position
        tag, position = _varint(data, position, end)
        if tag & 7 == _SIZED:
            length, position = _varint(data, position, end)
        elif tag & 7 == _VARINT:
            length = _varint(data, position, end)[1] - position
        else:
            length = {_FIXED64: 8, _FIXED32: 4}.get(tag & 7, end)
        if position + length > end:
            raise MalformedError("its protobuf does not parse")
        yield tag, start, position, position + length
        position += length


def _varint(data: bytes, start: int, end: int) -> tuple[int, int]:
    number = 0
    for position in range(start, min(end, start + _LONGEST_VARINT)):
        number |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return number, position + 1
    raise MalformedError("its protobuf does not parse")


def _framed(tag: int, parts: list[bytes]) -> list[bytes]:
    frame, length = [tag], sum(map(len, parts))
    while length > 0x7F:
        frame.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*frame, length]), *parts]
