"""Tells the format of the data from its first file, and makes that format's reader."""

import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ...errors import InputError, RunError
from ...files.inputs import unreadable
from ..schema import Schema, feeds_by_slot
from . import Reader
from .npz import NpzReader

_MAGIC = {b"PK\x03\x04": "npz", b"PK\x05\x06": "npz", b"PAR1": "parquet"}
_LINES_PROBED = 100
_PROBED_CHARACTERS = 2**17


def binary_format(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            by_name = path.suffix[1:].lower()
            return _MAGIC.get(file.read(4), by_name if by_name in _MAGIC.values() else None)
    except OSError as error:
        raise unreadable(path, error) from error


def no_samples(path: Path) -> InputError:
    return InputError(f"{path} holds no samples.", "Check that the data is complete.")


def open_reader(
    files: Sequence[Path], format: str | None, schema: Schema, slots: Sequence[str], batch_size: int
) -> Reader:
    format = format or binary_format(files[0])
    if format == "npz":
        return NpzReader(schema, slots, batch_size)
    try:
        import_module("pyarrow")
    except ImportError as error:
        cause = f"reading {files[0].name} needs pyarrow, which does not load: {error}."
        remedy = "Run `pip install pyarrow`, or beside NumPy 1, `pip install 'pyarrow<18'`."
        raise RunError(cause, remedy) from error
    from .csv import CsvReader
    from .lines import first_lines
    from .multislot import MultiSlotReader
    from .parquet import ParquetReader
    from .slots import SlotsReader

    if format == "parquet":
        return ParquetReader(files[0], schema, slots)
    path, head = next(((p, head) for p in files if (head := first_lines(p))), (files[0], None))
    if head is None:
        raise no_samples(path)
    format = format or _text_format(path, head.texts[:_LINES_PROBED].to_pylist(), schema, slots)
    if format == "csv":
        return CsvReader(path, head, schema, slots)
    if format == "multislot":
        return MultiSlotReader(path, head, schema, slots)
    return SlotsReader(path, head, schema, slots, is_reversed=format == "slots-reversed")


def _text_format(path: Path, lines: list[str], schema: Schema, slots: Sequence[str]) -> str:
    from .csv import DELIMITERS
    from .multislot import slot_counts

    if "\0" in lines[0]:
        remedy = "Give UTF-8 text, plain or gzipped, or a Parquet or .npz file."
        raise InputError(f"{path} is in no format that ampify reads.", remedy)
    words = " ".join(lines)[:_PROBED_CHARACTERS].split()
    pairs = [word.split(":") for word in words if word.count(":") == 1]
    if 2 * len(pairs) > len(words) and not re.search("[,;]", lines[0]):
        return _direction(path, pairs, list(feeds_by_slot(slots, schema)))
    if 2 * sum(slot_counts(line) is not None for line in lines) >= len(lines):
        return "multislot"
    if any(mark in lines[0] for mark in DELIMITERS) or lines[0].strip() in schema.names:
        return "csv"
    raise InputError(
        f"the format of {path} is not evident from its first lines.",
        "Name it with --data-format: slots, slots-reversed, multislot or csv.",
    )


def _direction(path: Path, pairs: list[list[str]], names: list[str]) -> str:
    """Slots may be numbers too, so the side with far more of the program's names has them."""
    from .values import NUMBER

    sides = list(zip(*pairs, strict=True))
    worded = [{word for word in side if not re.match(NUMBER, word)} for side in sides]
    evidence = (
        [len(words.intersection(names)) for words in worded],
        [sum(map(set(names).__contains__, side)) for side in sides],
        [len(words) for words in worded],
    )
    for left, right in evidence:
        if left > 2 * right or right > 2 * left:
            return "slots" if left > right else "slots-reversed"
    raise InputError(
        f"{path} could be slot:value or value:slot.",
        "Say which with --data-format slots or --data-format slots-reversed.",
    )
