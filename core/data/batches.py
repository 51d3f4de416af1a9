"""Opens what `--data` names, for the feeds that a program needs."""

import os
from collections.abc import Callable, Mapping, Sequence

from ..formats.user_functions import UserFunction
from ..ir.model import Program, Value
from ..options.train import ReadingOptions
from .data_files import CLIENT
from .feeds import Feeds
from .generators import Generator
from .program_needs import id_limits, needed_feeds
from .schema import Schema
from .sources import BatchSource, ClientFiles, Files

__all__ = [
    "Batch",
    "BatchSource",
    "generator_of",
    "id_limits",
    "needed_feeds",
    "open_data",
    "open_source",
]

Batch = Feeds
FileReader = Callable[[Sequence[str], Schema, int, ReadingOptions], BatchSource]


def generator_of(names: Sequence[str]) -> UserFunction | None:
    """The function that `--data` names, if it names no files."""
    if len(names) != 1 or os.path.lexists(names[0]):
        return None
    return UserFunction.parse(names[0], may_be_module=True)


def open_data(
    data: str | Sequence[str],
    feeds: Sequence[Value],
    batch_size: int,
    limits: Mapping[str, int] | None = None,
    options: ReadingOptions | None = None,
    program: Program | None = None,
    paddings: Mapping[str, int] | None = None,
) -> BatchSource:
    """Checks every file at once. A generator is loaded only when asked for batches.

    The `program` tells which feeds are labels, and in which order they were declared. It also tells
    their `paddings`, unless it is a split's.
    """
    names, options = [data] if isinstance(data, str) else data, options or ReadingOptions()
    return open_source(
        names, Schema.of(feeds, limits or {}, program, paddings), batch_size, options
    )


def open_source(
    names: Sequence[str], schema: Schema, batch_size: int, options: ReadingOptions
) -> BatchSource:
    if function := generator_of(names):
        return Generator(function, schema, batch_size, options)
    if any(CLIENT in name for name in names):
        return ClientFiles(names, schema, batch_size, options)
    reader: FileReader = options.file_reader or Files
    return reader(names, schema, batch_size, options)
