"""Reads a sparse table that Paddle's own servers saved: text files with a line for each key.

    key slot unseen_days delta_score show click w0 state... w1 ... wn state...    most accessors
    key unseen_days delta_score show click w0 state slot state w1 ... wn          CtrDoubleAccessor

A line ends before the later weights, and their state, if its key is below `embedx_threshold`.
The files name neither accessor nor optimizer. Those show in how many numbers a line has, and in
which of them are whole or cannot be negative.
"""

import re
from collections.abc import Callable, Iterator, Sequence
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
from ..partition.placement import Placement
from ..tables.usage import AGE, CLICKS, OLDEST, SHOWS
from .pieces import KeyedRows
from .saved_rows import SavedRows

_PART = re.compile(r"part-\d+-\d+(\.gz)?")
_BLOCK_CHARACTERS = 2**20
# Where the beta powers of the first weight stand in a line that Adam trained.
_BETA_POWERS = (9, 10)
_SAVED = "Give the folder of one sparse table, as fleet's servers saved it for this model."


class _Layout(NamedTuple):
    """Places in a line count from the key, which is 0."""

    optimizer: str
    # How many numbers a line has: below fleet's `embedx_threshold`, and with all its weights.
    short: int
    full: int
    second_weight: int
    # The places of the optimizer's sums of squares.
    squares: tuple[int, ...] = ()
    slot: int = 1
    # Followed by the delta score, the shows, the clicks and the first weight.
    days: int = 2

    @property
    def head(self) -> list[int]:
        """The places of the unseen days, the shows, the clicks and the first weight."""
        return [self.days, self.days + 2, self.days + 3, self.days + 4]


def _layouts(weights: int) -> list[_Layout]:
    return [
        _Layout("SGD", 7, 6 + weights, second_weight=7),
        _Layout("Adagrad", 8, 8 + weights, second_weight=8, squares=(7, 7 + weights)),
        _Layout("Adam", 11, 10 + 3 * weights, second_weight=11, squares=(8,)),
        _Layout("CtrDoubleAccessor", 8, 8 + weights, 9, squares=(6, 8), slot=7, days=1),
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
    """Reads on until one layout is left that every line fits."""
    layouts, unlikely = _layouts(weights), set[_Layout]()
    has_lines = False
    for path, lines, words in _blocks(files):
        firsts, counts = words.firsts[:-1], np.diff(words.firsts)
        if not len(counts):
            continue
        has_lines = True
        for line in np.sort(np.unique(counts, return_index=True)[1]):
            count = int(counts[line])
            if not (fitting := [each for each in layouts if count in (each.short, each.full)]):
                raise _other_length(path, lines.numbers[line], count, table, layouts)
            layouts = fitting
        parse = partial(_numbers, path, lines, words, words.between(words.starts, words.ends))
        columns = _Columns(parse, firsts, counts)
        layouts = [layout for layout in layouts if _holds_counts(layout, columns)]
        if len(layouts) > 1:
            layouts = [layout for layout in layouts if _holds_state(layout, columns)]
        if not layouts:
            cause = f"the numbers in {path} fit no layout in which fleet saves {weights} weights."
            raise InputError(cause, _SAVED)
        if len(layouts) == 1:
            return layouts[0]
        unlikely.update(each for each in layouts if _has_more_clicks_than_shows(each, columns))
    likely = [layout for layout in layouts if layout not in unlikely] or layouts
    if has_lines and len(likely) > 1:
        names = " or ".join(layout.optimizer for layout in likely)
        raise InputError(
            f"the layout of {files[0].parent} cannot be told: {names} could have written it.",
            "Give the whole table, saved with an embedx_threshold that some of its keys reach.",
        )
    return likely[0]


class _Columns(NamedTuple):
    """The numbers of some lines, by their place in a line."""

    parse: Callable[[Array, str], Array]
    firsts: Array
    counts: Array

    def at(self, place: int) -> Array:
        return self.parse(self.firsts[self.counts > place] + place, "float64")


def _holds_counts(layout: _Layout, columns: _Columns) -> bool:
    days, shows, clicks = map(columns.at, layout.head[:3])
    are_whole = all((column % 1 == 0).all() for column in (days, columns.at(layout.slot)))
    return are_whole and all((column >= 0).all() for column in (days, shows, clicks))


def _holds_state(layout: _Layout, columns: _Columns) -> bool:
    if layout.optimizer == "Adam":
        first, second = map(columns.at, _BETA_POWERS)
        if not ((first >= 0) & (first < second) & (second < 1)).all():
            return False
    return all((columns.at(place) >= 0).all() for place in layout.squares)


def _has_more_clicks_than_shows(layout: _Layout, columns: _Columns) -> bool:
    shows, clicks = map(columns.at, layout.head[1:3])
    return bool((clicks > shows).any())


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
        head = parse(firsts[:, None] + layout.head, "float64")
        rows = np.zeros((len(keys), table.shape[1]), table.dtype)
        own = rows[:, table.shape[1] - weights :]
        own[:, :1] = head[:, 3:]
        rest = firsts[is_full, None] + layout.second_weight + np.arange(weights - 1)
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
