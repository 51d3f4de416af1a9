"""A tokenizer's VOCAB variables, which lie among the tensors in a weight file."""

import struct
from pathlib import Path
from typing import BinaryIO

from ...errors import InputError
from ...ir.model import Program
from ..desc.messages import VOCAB
from ..tensors import Record

MOST_TOKENS = 2_000_000
_SIZE = struct.Struct("<Q")
_ID_BYTES = 4


def vocabulary_names(program: Program) -> set[str]:
    if program.format != "desc" or program.source is None:
        return set()
    cells = (cell for block in program.source.declared for cell in block if cell.persistable)
    return {cell.name for cell in cells if cell.source.type.code == VOCAB}


def read_vocabulary(file: BinaryIO, path: Path, file_size: int, name: str) -> Record:
    """Moves past a count and that many tokens with their ids. The record is their bytes."""
    start = position = file.tell()
    foreign = InputError(
        f"{path} holds no vocabulary of up to {MOST_TOKENS:,} tokens where {name} should be.",
        "The file is cut short, or belongs to another model; copy or download it again.",
    )

    def size() -> int:
        nonlocal position
        if position + _SIZE.size > file_size:
            raise foreign
        file.seek(position)
        position += _SIZE.size
        return int(_SIZE.unpack(file.read(_SIZE.size))[0])

    if (count := size()) > MOST_TOKENS:
        raise foreign
    for _ in range(count):
        length = size()
        position += length + _ID_BYTES
    if position > file_size:
        raise foreign
    file.seek(position)
    return Record(name, path, "uint8", (position - start,), None, start)
