"""Tells the format of the data, opens every file in it, and checks them before the first step."""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from ...errors import InputError, RunError
from ...files.inputs import unreadable
from ...options.train import ReadingOptions
from ..ranges import Ranges
from ..schema import Schema
from ..slot_map import SlotMap
from . import DataFile, is_text_among_ids
from .npz import NpzFile

_File = TypeVar("_File", bound=DataFile)

_MAGIC = {b"PK\x03\x04": "npz", b"PK\x05\x06": "npz", b"PAR1": "parquet"}
_LINES_PROBED = 100
_PROBED_CHARACTERS = 2**17
_ROWS_CHECKED = 16
_MOST_THREADS = 8


def binary_format(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            by_name = path.suffix[1:].lower()
            return _MAGIC.get(file.read(4), by_name if by_name in _MAGIC.values() else None)
    except OSError as error:
        raise unreadable(path, error) from error


def open_files(
    paths: Sequence[Path], schema: Schema, batch_size: int, options: ReadingOptions
) -> tuple[Sequence[DataFile], list[str]]:
    """The files that hold samples, and warnings."""
    slots, warnings = SlotMap(options.slots, schema), list[str]()
    format = _common_format(paths, options.data_format)
    files: Sequence[DataFile]
    if format == "npz":
        files = [NpzFile(path, slots, batch_size, is_kept=len(paths) == 1) for path in paths]
    elif format == "parquet":
        _require_pyarrow(paths[0])
        from .parquet import ParquetFile

        files = _in_parallel(lambda path: ParquetFile(path, slots), paths)
    else:
        _require_pyarrow(paths[0])
        files, warnings = _text_files(paths, format, slots)
    if not files:
        raise _no_samples(paths[0])
    for file in files:
        if format != "npz":
            _check_first_rows(file, options.max_bad_lines)
    return files, warnings


def _no_samples(path: Path) -> InputError:
    return InputError(f"{path} holds no samples.", "Check that the data is complete.")


def _common_format(paths: Sequence[Path], given: str | None) -> str | None:
    """None for text whose format is yet to be told."""
    formats = {path: binary_format(path) for path in paths}
    first = next((path for path in paths if formats[path]), paths[0])
    format = given or formats[first]
    expected = format if format in _MAGIC.values() else None
    for path, own in formats.items():
        if own != expected:
            reason = f"--data-format is {given}" if given else f"{first} is {format}"
            raise InputError(
                f"{path} is {own or 'not ' + str(expected)}, and {reason}.",
                "Give --data only files of one format, as with a glob such as 'day/*.parquet'.",
            )
    return format


def _require_pyarrow(path: Path) -> None:
    try:
        import_module("pyarrow")
    except ImportError as error:
        cause = f"reading {path.name} needs pyarrow, which does not load: {error}."
        remedy = "Run `pip install pyarrow`, or beside NumPy 1, `pip install 'pyarrow<18'`."
        raise RunError(cause, remedy) from error


def _in_parallel(opened: Callable[[Path], _File | None], paths: Sequence[Path]) -> list[_File]:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "ampify-index")
    try:
        return [file for file in pool.map(opened, paths) if file and file.rows]
    finally:
        pool.shutdown(cancel_futures=True)


def _text_files(
    paths: Sequence[Path], format: str | None, slots: SlotMap
) -> tuple[Sequence[DataFile], list[str]]:
    from .csv import CsvParser
    from .lines import Lines, first_lines
    from .multislot import MultiSlotParser
    from .slots import SlotsFile, check_slots
    from .text import TextFile

    def each(opened: Callable[[Path, Lines], _File]) -> list[_File]:
        return _in_parallel(lambda p: opened(p, own) if (own := first_lines(p)) else None, paths)

    path, head = next(((p, head) for p in paths if (head := first_lines(p))), (paths[0], None))
    if head is None:
        raise _no_samples(path)
    format = format or _text_format(path, head.texts[:_LINES_PROBED].to_pylist(), slots)
    if format == "csv":
        return each(lambda path, head: TextFile(path, CsvParser(path, head, slots))), []
    if format == "multislot":
        parser = MultiSlotParser(path, head, slots)
        return each(lambda path, _: TextFile(path, parser)), parser.warnings
    files = each(lambda path, head: SlotsFile(path, head, slots, format == "slots-reversed"))
    return files, check_slots(files, slots)


def _check_first_rows(file: DataFile, max_bad_lines: int) -> None:
    """A file that begins with nothing but bad lines is refused now, and not hours later."""
    rows = min(file.rows, _ROWS_CHECKED)
    blocks = file.blocks(Ranges.of([(0, rows)]))
    faults = [block.faults[row] for block in blocks for row in sorted(block.faults)]
    if len(faults) == rows > max_bad_lines:
        if is_text_among_ids(faults[0]):
            raise InputError(f"{faults[0]}.", "A range names many feeds, as in C1..C26=hash.")
        raise InputError(
            f"{faults[0]}.",
            "If this file is no data, leave it out of --data. Otherwise mend it, or skip such "
            "lines with --max-bad-lines N.",
        )


def _text_format(path: Path, lines: list[str], slots: SlotMap) -> str:
    from .csv import DELIMITERS, has_header
    from .multislot import slot_counts

    if "\0" in lines[0]:
        remedy = "Give UTF-8 text, plain or gzipped, or a Parquet or .npz file."
        raise InputError(f"{path} is in no format that ampify reads.", remedy)
    if has_header(lines, slots):
        return "csv"
    words = " ".join(lines)[:_PROBED_CHARACTERS].split()
    pairs = [word.split(":") for word in words if word.count(":") == 1]
    # A line of CSV with a time of day in it is one word with a colon, too.
    is_cells = [bool(re.search("[,;]", side)) for pair in pairs for side in pair]
    if 2 * len(pairs) > len(words) and 4 * sum(is_cells) < len(is_cells):
        return _direction(path, pairs, list(slots.by_slot))
    if 2 * sum(slot_counts(line) is not None for line in lines) >= len(lines):
        return "multislot"
    has_cells = any(mark in line for line in (lines[0], lines[-1]) for mark in DELIMITERS)
    if has_cells or lines[0].strip() in slots.schema.names:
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
