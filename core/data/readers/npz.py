"""Arrays under the names of the feeds, with a sample in each row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...formats.arrays import Lod, read_arrays, values_of
from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32, LOW
from ...ir.model import Value
from ...recording.feed_arrays import LOD_SUFFIX
from ..feeds import Feeds, checked_feeds
from ..samples import FeedColumn, Samples
from ..schema import Schema, feeds_by_slot
from . import Faults, SampleBlock

_IDS = "Check the ids, or convert with --hash-tables if they are hashed keys."


class NpzReader:
    """Holds one whole file at a time."""

    warnings = ()

    def __init__(self, schema: Schema, slots: Sequence[str], batch_size: int) -> None:
        self._schema, self._batch_size = schema, batch_size
        self._by_slot = feeds_by_slot(slots, schema)

    def read(self, path: Path) -> tuple[Samples, int]:
        """The file's samples, and their number."""
        arrays = read_arrays(path)
        for key, array in list(arrays.items()):
            slot, suffix, level = key.partition(LOD_SUFFIX)
            if self._by_slot.get(slot, slot) != slot:
                arrays[self._by_slot[slot] + suffix + level] = array
        tensors = checked_rows(str(path), arrays, self._schema)
        feeds = [feed for feed in self._schema.feeds if feed.name in tensors]
        whole = {v.name: tensors[v.name] for v in feeds if self._is_whole(tensors[v.name], v)}
        columns = {
            name: FeedColumn.of(tensor) for name, tensor in tensors.items() if name not in whole
        }
        lengths = {len(column) for column in columns.values()}
        if len(lengths) > 1 or 0 in lengths:
            counts = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
            remedy = "Give every feed the same number of rows, and at least one."
            raise InputError(f"{path} has no whole rows: {counts}.", remedy)
        return Samples(columns, whole), next(iter(lengths), self._batch_size)

    def blocks(self, path: Path, size: int) -> Iterator[SampleBlock]:
        samples, count = self.read(path)
        nbytes = sum(column.values.nbytes for column in samples.columns.values())
        step = size * count // (nbytes + 1) + 1
        for first in range(0, count, step):
            numbers = np.arange(first, min(first + step, count)) + 1
            yield SampleBlock(path, "row", numbers, partial(_taken, samples, first))

    def _is_whole(self, tensor: Array | Lod, feed: Value) -> bool:
        """Whether this is no column of samples but one tensor for every step, such as a rate."""
        if isinstance(tensor, Lod):
            return False
        return not feed.shape or (tensor.shape == feed.shape and feed.shape[0] != self._batch_size)


def _taken(samples: Samples, first: int, rows: Array, faults: Faults) -> Samples:
    return samples.take(first + rows)


def checked_rows(origin: str, given: Mapping[str, Any], schema: Schema) -> Feeds:
    """Any number of rows for each feed."""
    arrays = {str(key): held for key, held in given.items()}
    lacking = schema.optional.keys() - arrays.keys()
    wanted = {feed.name: _column_of(feed) for feed in schema.feeds if feed.name not in lacking}
    arrays |= {n: _array(origin, arrays[n], feed) for n, feed in wanted.items() if n in arrays}
    columns, limits = checked_feeds(origin, arrays, list(wanted.values())), schema.limits
    for name in sorted(limits.keys() & columns.keys()):
        ids = values_of(columns[name])
        if ids.size and not 0 <= ids.min() <= ids.max() < limits[name]:
            cause = f"{origin} holds {name} from {ids.min()} to {ids.max()}"
            raise InputError(f"{cause}, for a table of {limits[name]:,} rows.", _IDS)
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
    if array.dtype == np.uint64 and feed.dtype == "int64":
        array = array.view(np.int64)  # keys from 2^63 up wrap around, as they do in text
    return array
