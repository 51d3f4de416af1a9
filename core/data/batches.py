"""Opens what `--data` names, for the feeds that a program needs."""

import os
import re
from collections.abc import Container, Mapping, Sequence

from ..ir.model import Program, Value
from .data_files import find_data_files
from .feeds import Feeds
from .own_files import CLIENT, OwnFiles
from .reading_options import ReadingOptions
from .schema import Schema
from .sources import Arrays, BatchSource, Files, Generator, is_one_npz

__all__ = ["Batch", "BatchSource", "id_limits", "is_generator", "needed_feeds", "open_data"]

Batch = Feeds

_GENERATOR = re.compile(r"(.+):([^\W\d]\w*)")


def needed_feeds(program: Program) -> list[Value]:
    """The feeds that some op reads."""
    read = {value for op in program.walk() for value in op.operands()}
    return [value for value in program.feeds() if value in read]


def id_limits(program: Program, hashed: Container[str] = ()) -> dict[str, int]:
    """The height of the smallest table in which each feed is looked up. Hash tables have none."""
    limits: dict[str, int] = {}
    for op in program.walk():
        ids, table = op.input("x"), op.input("weight")
        if op.kind != "embedding" or not (ids and table) or table.name in hashed:
            continue
        if table.shape and table.shape[0] > 0:
            limits[ids.name] = min(table.shape[0], limits.get(ids.name, table.shape[0]))
    return limits


def is_generator(names: Sequence[str]) -> bool:
    return (
        len(names) == 1 and bool(_GENERATOR.fullmatch(names[0])) and not os.path.lexists(names[0])
    )


def open_data(
    data: str | Sequence[str],
    feeds: Sequence[Value],
    batch_size: int,
    limits: Mapping[str, int] | None = None,
    options: ReadingOptions | None = None,
    program: Program | None = None,
) -> BatchSource:
    """Checks the start of the data at once. A generator is imported only when asked for batches.

    The `program` tells which feeds are labels, and in which order they were declared.
    """
    names, options = [data] if isinstance(data, str) else data, options or ReadingOptions()
    schema = Schema.of(feeds, limits or {}, program)
    if is_generator(names):
        return Generator(names[0], schema, batch_size, options)
    if any(CLIENT in name for name in names):
        return OwnFiles(names, schema, batch_size, options)
    files = find_data_files(names)
    return (Arrays if is_one_npz(names, files, options) else Files)(
        files, schema, batch_size, options
    )
