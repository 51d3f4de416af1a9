"""Reads a sparse table that Paddle's own servers saved: text files with a line for each key.

    key slot unseen_days delta_score show click w0 state... w1 ... wn state...

The files name no optimizer, which shows only in how many numbers a line has.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..data.readers.lines import Lines, Words, as_numpy, read_lines
from ..errors import InputError
from ..files.inputs import unreadable
from ..formats.tensors import Array
from ..partition.plan import Placement
from ..tables.eviction import AGE, CLICKS, OLDEST, SHOWS
from .pieces import KeyedRows
from .saved_rows import SavedRows

_PART = re.compile(r"part-\d+-\d+(\.gz)?")
_DAYS, _SHOW, _CLICK, _FIRST_WEIGHT = 2, 4, 5, 6
_BLOCK_CHARACTERS, _BLOCKS_PROBED = 2**20, 16
_SAVED = "Give the folder of one sparse table, as fleet's servers saved it for this model."


class _Layout(NamedTuple):
    """How many numbers a line has: below fleet's `embedx_threshold`, and with all its weights."""

    optimizer: str
    short: int
    full: int


def _layouts(weights: int) -> list[_Layout]:
    states = {"SGD": (0, 0), "Adagrad": (1, 1), "Adam": (4, 2 * weights)}
    return [
        _Layout(name, _FIRST_WEIGHT + 1 + first, _FIRST_WEIGHT + weights + first + rest)
        for name, (first, rest) in states.items()
    ]


def table_folders(root: Path) -> list[Path]:
    """`root` itself, or the folders in it, that hold a sparse table."""
    if _parts_in(root):
        return [root]
    return [folder for folder in _listed(root) if folder.is_dir() and _parts_in(folder)]


def fleet_rows(folder: Path, table: Placement) -> tuple[SavedRows, str]:
    """Also the optimizer that trained it."""
    assert table.hashing
    files, weights = _parts_in(folder), table.shape[1] - 2 * table.hashing.has_counters
    layout = _layout(files, table, weights)
    parts = partial(_read, files, table, weights, layout)
    return SavedRows(table.name, parts, has_counts=True), layout.optimizer


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError as error:
        raise unreadable(folder, error) from error


def _parts_in(folder: Path) -> list[Path]:
    return [path for path in _listed(folder) if _PART.fullmatch(path.name) and path.is_file()]


def _blocks(files: Sequence[Path]) -> Iterator[tuple[Path, Lines, Words]]:
    for path in files:
        with closing(read_lines(path, _BLOCK_CHARACTERS)) as blocks:
            yield from ((path, lines, Words(lines.texts)) for lines in blocks)


def _layout(files: Sequence[Path], table: Placement, weights: int) -> _Layout:
    layouts, seen, characters = _layouts(weights), set[int](), 0
    for path, lines, words in _blocks(files):
        counts = np.diff(words.firsts)
        for line in np.sort(np.unique(counts, return_index=True)[1]):
            count = int(counts[line])
            if not (fitting := [each for each in layouts if count in (each.short, each.full)]):
                raise _other_length(path, lines.numbers[line], count, table, layouts)
            layouts = fitting
            seen.add(count)
        characters += len(words.data)
        if len(layouts) == 1 or characters > _BLOCKS_PROBED * _BLOCK_CHARACTERS:
            break
    # One optimizer's short line can be as long as another's full one, which is the likelier.
    return max(layouts, key=lambda layout: layout.full in seen)


def _other_length(
    path: Path, line: int, count: int, table: Placement, layouts: Sequence[_Layout]
) -> InputError:
    known = ", or ".join(f"{each.full} with {each.optimizer}" for each in layouts)
    cause = f"{path}, line {line}: it has {count} numbers, and a row of {table.name} has {known}."
    return InputError(cause, _SAVED)


def _read(
    files: Sequence[Path], table: Placement, weights: int, layout: _Layout
) -> Iterator[KeyedRows]:
    for path, lines, words in _blocks(files):
        firsts, counts = words.firsts[:-1], np.diff(words.firsts)
        is_full = counts == layout.full
        for line in islice(np.flatnonzero(~is_full & (counts != layout.short)), 1):
            raise _other_length(path, lines.numbers[line], counts[line], table, [layout])
        parse = partial(_numbers, path, lines, words, words.between(words.starts, words.ends))
        keys = parse(firsts, "uint64").view(np.int64)
        head = parse(firsts[:, None] + [_DAYS, _SHOW, _CLICK, _FIRST_WEIGHT], "float64")
        rows = np.zeros((len(keys), table.shape[1]), table.dtype)
        own = rows[:, table.shape[1] - weights :]
        own[:, :1] = head[:, 3:]
        rest = firsts[is_full, None] + layout.short + np.arange(weights - 1)
        own[is_full, 1:] = parse(rest, "float64")
        ages = np.clip(head[:, 0] + 1, 1, OLDEST).astype(np.uint16)
        columns = {table.name: rows, AGE: ages, SHOWS: head[:, 1], CLICKS: head[:, 2]}
        # Of two lines for a key the later one counts, as it does across files.
        last = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
        yield KeyedRows(table.name, keys[last], {n: c[last] for n, c in columns.items()})


def _numbers(
    path: Path, lines: Lines, words: Words, pieces: pa.Array, wanted: Array, dtype: str
) -> Array:
    """The words at these places. In `pieces`, each word is followed by its gap."""

    def parsed(places: Array) -> Array | None:
        try:
            found = as_numpy(pieces.take(2 * places).cast(dtype))
        except pa.ArrowInvalid:
            return None
        return found if (np.abs(found) <= np.finfo(np.float32).max).all() else None

    places = wanted.ravel()
    if (found := parsed(places)) is not None:
        return found.reshape(wanted.shape)
    while len(places) > 1:
        first, second = np.array_split(places, 2)
        places = first if parsed(first) is None else second
    line = lines.numbers[np.searchsorted(words.firsts, places[0], "right") - 1]
    what = "key from 0 to 2^64 - 1" if dtype == "uint64" else "finite number"
    raise InputError(f"{path}, line {line}: {words.shown(places[0])} is no {what}.", _SAVED)
