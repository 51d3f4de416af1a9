"""The batches of `--data`: rows of an .npz, or what a user's generator yields."""

import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..formats.arrays import Lod, read_arrays, values_of
from ..formats.tensors import Array, numpy_dtype
from ..ir.dtypes import FP32, LOW
from ..ir.model import Program, Value
from .feeds import Feeds, checked_feeds

Batch = Feeds

_GENERATOR = re.compile(r"(.+):([^\W\d]\w*)")


def needed_feeds(program: Program) -> list[Value]:
    """The feeds that some op reads."""
    read = {value for op in program.walk() for value in op.operands()}
    return [value for value in program.feeds() if value in read]


def id_limits(program: Program) -> dict[str, int]:
    """The height of the smallest table in which each feed is looked up."""
    limits: dict[str, int] = {}
    for op in program.walk():
        ids, table = op.input("x"), op.input("weight")
        if op.kind == "embedding" and ids and table and table.shape and table.shape[0] > 0:
            limits[ids.name] = min(table.shape[0], limits.get(ids.name, table.shape[0]))
    return limits


def open_data(
    data: str, feeds: Sequence[Value], batch_size: int, limits: Mapping[str, int] | None = None
) -> "Table | Generator":
    """Reads and checks an .npz at once. A generator is imported only when asked for batches."""
    if _GENERATOR.fullmatch(data) and not os.path.lexists(data):
        return Generator(data, feeds, limits or {})
    return Table(data, read_arrays(Path(data)), feeds, batch_size, limits or {})


class Table:
    def __init__(
        self,
        origin: str,
        arrays: Mapping[str, Any],
        feeds: Sequence[Value],
        batch_size: int,
        limits: Mapping[str, int],
    ) -> None:
        self.batch_size = batch_size
        self.columns = _columns(origin, arrays, feeds, limits)
        self.whole = {v.name for v in feeds if _is_whole(self.columns[v.name], v, batch_size)}
        lengths = {n: _length(c) for n, c in self.columns.items() if n not in self.whole}
        if len(set(lengths.values())) > 1 or 0 in lengths.values():
            counts = ", ".join(f"{name} has {length:,}" for name, length in lengths.items())
            remedy = "Give every feed the same number of rows, and at least one."
            raise InputError(f"{origin} has no whole rows: {counts}.", remedy)
        self.rows = next(iter(lengths.values()), batch_size)
        for feed in feeds:
            fixed = feed.shape[0] if feed.shape and not feed.lod_level else -1
            if feed.name not in self.whole and fixed not in (-1, batch_size):
                cause = f"the program takes {feed.name} in batches of {fixed}, not {batch_size}."
                raise InputError(cause, f"Give --batch-size {fixed}.")

    def steps(self, asked: int | None, trainers: int = 1) -> int:
        """The step at which to stop: by default, after one pass."""
        return -(-self.rows // (self.batch_size * trainers)) if asked is None else asked

    def batches(
        self, rank: int = 0, trainers: int = 1, start: int = 0, steps: int | None = None
    ) -> Iterator[Batch]:
        for step in range(start, self.steps(steps, trainers)):
            first = (step * trainers + rank) * self.batch_size % self.rows
            rows = np.arange(first, first + self.batch_size) % self.rows
            yield {n: c if n in self.whole else _take(c, rows) for n, c in self.columns.items()}


class Generator:
    def __init__(self, origin: str, feeds: Sequence[Value], limits: Mapping[str, int]) -> None:
        self.origin, self.feeds, self.limits = origin, feeds, limits

    def steps(self, asked: int | None, trainers: int = 1) -> int | None:
        return asked

    def batches(
        self, rank: int = 0, trainers: int = 1, start: int = 0, steps: int | None = None
    ) -> Iterator[Batch]:
        """Ends early where the generator does."""
        for given in islice(self._yielded(rank, trainers), start, steps):
            if not isinstance(given, Mapping):
                cause = f"{self.origin} yielded a {type(given).__name__}."
                raise InputError(cause, "Yield a dict with an array for each feed.")
            yield _columns(self.origin, given, self.feeds, self.limits)

    def _yielded(self, rank: int, trainers: int) -> Iterator[Any]:
        module, _, function = self.origin.rpartition(":")
        folder = Path.cwd()
        if module.endswith(".py"):
            folder, module = Path(module).absolute().parent, Path(module).stem
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        try:
            yield from getattr(importlib.import_module(module), function)(rank, trainers)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"--data {self.origin} failed: {type(error).__name__}: {error}",
                "Give an .npz, or module:function where function(rank, trainers) yields feeds.",
            ) from error


def _columns(
    origin: str, given: Mapping[str, Any], feeds: Sequence[Value], limits: Mapping[str, int]
) -> Batch:
    """Any number of rows for each feed."""
    wanted = {feed.name: _column_of(feed) for feed in feeds}
    arrays = {str(key): held for key, held in given.items()}
    arrays |= {n: _array(origin, arrays[n], feed) for n, feed in wanted.items() if n in arrays}
    columns = checked_feeds(origin, arrays, list(wanted.values()))
    for name in sorted(limits.keys() & columns.keys()):
        ids = values_of(columns[name])
        if ids.size and not 0 <= ids.min() <= ids.max() < limits[name]:
            cause = f"{origin} holds {name} from {ids.min()} to {ids.max()}"
            raise InputError(f"{cause}, for a table of {limits[name]:,} rows.", "Check the ids.")
    return columns


def _column_of(feed: Value) -> Value:
    """Offsets are optional: many programs declare a LoD level that none of their ops reads."""
    shape = (-1, *feed.shape[1:]) if feed.shape else feed.shape
    return replace(feed, dtype=FP32 if feed.dtype in LOW else feed.dtype, shape=shape, lod_level=0)


def _array(origin: str, held: Any, feed: Value) -> Array:
    """Admits what people write for labels: lists, a flat column, flags, integers for floats."""
    try:
        array = np.asarray(held)
    except ValueError as error:
        raise InputError(f"{origin} holds no array under {feed.name}.", "Pad its rows.") from error
    if feed.shape and feed.shape[array.ndim :] == (1,):
        array = array[..., None]
    if array.dtype.kind in ("biu" if feed.is_float else "b"):
        array = array.astype(numpy_dtype(str(feed.dtype)))
    return array


def _is_whole(column: Array | Lod, feed: Value, batch_size: int) -> bool:
    """Whether this is no column of samples but one tensor for every step, such as a rate."""
    if isinstance(column, Lod):
        return False
    return not feed.shape or (column.shape == feed.shape and feed.shape[0] != batch_size)


def _length(column: Array | Lod) -> int:
    return len(column.offsets[0]) - 1 if isinstance(column, Lod) else len(column)


def _take(column: Array | Lod, rows: Array) -> Array | Lod:
    if not isinstance(column, Lod):
        return column[rows]
    taken, levels = rows.tolist(), []
    for offsets in column.offsets:
        spans = [range(offsets[row], offsets[row + 1]) for row in taken]
        levels.append((0, *accumulate(map(len, spans))))
        taken = list(chain.from_iterable(spans))
    return Lod(column.values[taken], tuple(levels))
