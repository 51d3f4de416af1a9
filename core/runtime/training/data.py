"""The batches of `--data`: rows of an .npz, or what a user's generator yields."""

import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, did_you_mean
from ...formats.arrays import LOD_SUFFIX, Lod, lod_offsets, read_arrays, would_wrap
from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32, LOW
from ...ir.model import Program, Value

Batch = dict[str, Array | Lod]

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
        self.columns = {v.name: _tensor(origin, arrays, v, limits) for v in feeds}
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
            yield {v.name: _tensor(self.origin, given, v, self.limits) for v in self.feeds}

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


def _tensor(
    origin: str, arrays: Mapping[str, Any], feed: Value, limits: Mapping[str, int]
) -> Array | Lod:
    name = feed.name
    if name not in arrays:
        hint = did_you_mean(name, map(str, arrays))
        raise InputError(f"{origin} lacks the feed {name}.", f"{hint}Give an array for each feed.")
    try:
        array = np.asarray(arrays[name])
    except ValueError as error:
        raise InputError(f"{origin} holds no array under {name}.", "Pad its rows.") from error
    wanted = numpy_dtype(FP32 if feed.dtype in LOW else str(feed.dtype))
    shape = feed.shape or ()
    if array.ndim + 1 == len(shape) and shape[-1] == 1:
        array = array[..., None]
    fits = array.ndim == len(shape) or (not shape and array.size == 1)
    fits &= all(dim in (-1, held) for dim, held in zip(shape[1:], array.shape[1:], strict=False))
    if not fits or not np.can_cast(array.dtype, wanted, "same_kind"):
        raise InputError(
            f"{origin} holds {name} as {array.dtype} {list(array.shape)}, "
            f"but the program takes {feed.dtype} {list(shape)}.",
            "Give arrays of that type and shape, with one row for each sample.",
        )
    if name in limits and array.size and not 0 <= array.min() <= array.max() < limits[name]:
        cause = f"{origin} holds {name} from {array.min()} to {array.max()}"
        raise InputError(f"{cause}, for a table of {limits[name]:,} rows.", "Check the ids.")
    if would_wrap(array, wanted):
        cause = f"{origin} holds numbers in {name} that {wanted} cannot."
        raise InputError(cause, "Check the data, or build the program with a wider feed.")
    array = array.astype(wanted, copy=False)
    if name + LOD_SUFFIX in arrays:
        return Lod(array, (_offsets(origin, name, arrays[name + LOD_SUFFIX], len(array)),))
    return array


def _offsets(origin: str, name: str, given: Any, rows: int) -> tuple[int, ...]:
    if (offsets := lod_offsets(given, rows)) is None:
        cause = f"{origin} holds no valid offsets under {name}{LOD_SUFFIX}."
        raise InputError(cause, f"Give one level of integers that rise from 0 to {rows:,}.")
    return offsets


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
    offsets = column.offsets[0]
    pieces = [column.values[offsets[row] : offsets[row + 1]] for row in rows]
    return Lod(np.concatenate(pieces), ((0, *np.cumsum([len(p) for p in pieces]).tolist()),))
