"""Arrays under the names of the feeds, with a sample in each row."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, did_you_mean, listed
from ...formats.arrays import Lod, read_arrays, values_of
from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32, LOW
from ...ir.model import Cell, Value
from ...recording.feed_arrays import LOD_SUFFIX, lod_key
from ..feeds import Feeds, checked_feeds
from ..ranges import Ranges
from ..samples import FeedColumn, Samples
from ..schema import Schema, kept_key, unhashed_key
from ..slot_map import SlotMap
from . import BLOCK_BYTES, PROBED_ROWS, Block, DataFile, Faults, hashing_advice

_IDS = (
    "Check the ids. Convert with --hash-tables if they are hashed keys, or with --feature if raw."
)
# What NaN becomes in a label that the program takes as an integer.
_NO_LABEL = np.int32(-(2**31))


class NpzFile(DataFile):
    """Is read whole: each time that it is needed, or only once if it `is_kept`."""

    def __init__(self, path: Path, slots: SlotMap, batch_size: int, is_kept: bool) -> None:
        self.path, self._slots, self._batch_size = path, slots, batch_size
        samples, self.rows = self._read()
        self._kept = samples if is_kept else None
        self.size = sum(column.values.nbytes for column in samples.columns.values())
        self.segments, self.is_seekable = np.zeros(1, np.int64), is_kept
        self.whole_feeds = set(samples.whole)
        probed = takewhile(lambda row: row < self.rows, PROBED_ROWS)
        self.probes = tuple(_checksum(samples.slice(row, row + 1)) for row in probed)

    def blocks(self, rows: Ranges) -> Iterator[Block]:
        samples, count = (self._kept, self.rows) if self._kept else self._read()
        if count != self.rows:
            raise self.changed()
        step = BLOCK_BYTES * count // (self.size + 1) + 1
        for first in range(0, len(rows), step):
            numbers = rows.at(Ranges.of([(first, min(first + step, len(rows)))])).numbers()
            own = samples.take(numbers)
            faults = _label_faults(own, self._slots.schema)
            yield Block(numbers, own, faults.located(self.path, "row", numbers + 1))

    def _read(self) -> tuple[Samples, int]:
        """The file's samples, and their number."""
        schema = self._slots.schema
        arrays = self._renamed(read_arrays(self.path, admits_text=True))
        tensors = _checked_rows(str(self.path), arrays, schema)
        feeds = [feed for feed in schema.feeds if feed.name in tensors]
        whole = {v.name: tensors[v.name] for v in feeds if self._is_whole(tensors[v.name], v)}
        columns = {
            name: FeedColumn.of(tensor) for name, tensor in tensors.items() if name not in whole
        }
        lengths = {len(column) for column in columns.values()}
        if len(lengths) > 1 or 0 in lengths:
            counts = ", ".join(f"{name} has {len(column):,}" for name, column in columns.items())
            remedy = "Give every feed the same number of rows, and at least one."
            raise InputError(f"{self.path} has no whole rows: {counts}.", remedy)
        return Samples(columns, whole), next(iter(lengths), self._batch_size)

    def _renamed(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Under the names of the feeds. Several arrays for one feed stand side by side."""
        by_slot, found = self._slots.by_slot, dict(arrays)
        if self._slots.may_lack:
            raise InputError("--slots =FEED is not for an .npz.", "Save an array for every feed.")
        for key, array in arrays.items():
            slot, suffix, level = key.partition(LOD_SUFFIX)
            if slot in by_slot:
                found[by_slot[slot] + suffix + level] = array
        for feed, own in self._slots.merged.items():
            if lacking := [slot for slot in own if slot not in arrays]:
                raise self._slots.no_part(self.path, lacking[0])
            try:
                found[feed] = np.column_stack([arrays[slot] for slot in own])
            except ValueError as error:
                cause = f"{self.path} has arrays of different shapes for {feed}."
                raise InputError(cause, "Give each a row for every sample.") from error
        return found

    def _is_whole(self, tensor: Array | Lod, feed: Value) -> bool:
        """Whether this is no column of samples but one tensor for every step, such as a rate."""
        if isinstance(tensor, Lod):
            return False
        return not feed.shape or (tensor.shape == feed.shape and feed.shape[0] != self._batch_size)


def _checksum(samples: Samples) -> int:
    return zlib.crc32(b"".join(column.values.tobytes() for column in samples.columns.values()))


def _label_faults(samples: Samples, schema: Schema) -> Faults:
    faults = Faults()
    for name in sorted(schema.labels.keys() & samples.columns.keys()):
        column, label = samples.columns[name], schema.labels[name]
        places = np.argwhere(~label.takes(column.values) | (column.values == _NO_LABEL))
        rows = places[:, 0]
        for offsets in reversed(column.levels):
            rows = np.searchsorted(offsets, rows, "right") - 1
        causes = [_label_cause(name, column.values[tuple(place)], schema) for place in places]
        faults.add(rows, causes.__getitem__)
    return faults


def _label_cause(name: str, value: float, schema: Schema) -> str:
    if np.isnan(value) or value == _NO_LABEL:
        return f"it has no value for {name}"
    return f"{name} has {value:g}, {schema.labels[name].problem()}"


def checked_batch(origin: str, given: Mapping[str, Any], schema: Schema) -> Feeds:
    """A generator's. One with NaN is left to the trainer, which skips it."""
    feeds = _checked_rows(origin, given, schema)
    for name in sorted(schema.labels.keys() & feeds.keys()):
        values = values_of(feeds[name])
        if len(wrong := values[~schema.labels[name].takes(values) & np.isfinite(values)]):
            cause = f"in a batch of {origin}, {_label_cause(name, wrong[0], schema)}."
            raise InputError(cause, "Change the labels, or leave such samples out.")
    return feeds


def _checked_rows(origin: str, given: Mapping[str, Any], schema: Schema) -> Feeds:
    """Any number of rows for each feed."""
    arrays = {str(key): held for key, held in given.items()}
    lacking = schema.optional.keys() - arrays.keys()
    wanted = {feed.name: _column_of(feed) for feed in schema.feeds if feed.name not in lacking}
    kept = {kept_key(name): _kept(origin, arrays, name) for name in schema.kept}
    for name in arrays.keys() & schema.keys:
        ids = np.asarray(arrays[name])
        ids = ids.astype(str) if ids.dtype.hasobject else ids
        if ids.dtype.kind in "SU":
            from .values import keys_of  # needs pyarrow

            ids = keys_of(ids)
        if schema.hashing(name):
            kept[unhashed_key(name)] = _array(origin, ids, Value(Cell(name), "int64"), False)
        else:
            arrays[name] = ids
    for feed in schema.feeds:
        if schema.hashing(feed.name) and feed.name in arrays:
            arrays |= _hashed(origin, arrays, feed, schema)
    for name in wanted.keys() & arrays.keys():
        arrays[name] = _array(origin, arrays[name], wanted[name], name in schema.labels)
    columns, limits = checked_feeds(origin, arrays, list(wanted.values())), schema.limits
    for name in sorted(limits.keys() & columns.keys()):
        ids = values_of(columns[name])
        if ids.size and not 0 <= ids.min() <= ids.max() < limits[name]:
            cause = f"{origin} holds {name} from {ids.min()} to {ids.max()}"
            raise InputError(f"{cause}, for a table of {limits[name]:,} rows.", _IDS)
    return columns | kept


def _hashed(
    origin: str, arrays: Mapping[str, Any], feed: Value, schema: Schema
) -> dict[str, Array]:
    """Its ids, and their offsets if those are new.

    An array that has the feed's shape is hashed value by value. Otherwise each sample has a cell
    or a list, as in a file of columns.
    """
    from .columns import arrow_cells, values_in
    from .values import column_of

    name, held, faults = feed.name, arrays[feed.name], Faults()
    is_array = isinstance(held, np.ndarray) and held.ndim > 0
    is_cells = not is_array or (held.dtype.kind in "OSU" and held.size == len(held))
    if is_cells and lod_key(name, 0) not in arrays:
        field, shape = schema.field_of(feed), None
        cells = arrow_cells(name, held.ravel() if is_array else held)
    else:
        field = schema.field_of(replace(feed, shape=(-1,), lod_level=0))
        held = held if is_array else np.asarray(held, object)
        cells, shape = arrow_cells(name, held.ravel()), held.shape
        _check_padding(origin, held, feed, schema)
    if not (part := values_in(field, cells)):
        raise InputError(f"{origin} holds {cells.type} under {name}.", "Give numbers or text.")
    column = column_of(field, [part], faults)
    if faults:
        raise InputError(f"in {origin}, {faults[min(faults)]}.", "Mend it.")
    if shape is not None:
        return {name: column.values.reshape(shape)}
    tensor = column.tensor()
    offsets = {lod_key(name, 0): column.levels[0]} if isinstance(tensor, Lod) else {}
    return {name: values_of(tensor), **offsets}


def _check_padding(origin: str, held: Array, feed: Value, schema: Schema) -> None:
    """Any number is an id to be hashed, so none can stand for the end of a sequence."""
    hashing = schema.hashing(feed.name)
    is_padded = (feed.shape or ())[1:2] == (-1,) and held.ndim > 1 and held.dtype.kind in "iu"
    if hashing and is_padded and (held[:, -1:] == (padding := hashing.padding or 0)).any():
        raise InputError(
            f"in {origin}, a row of {feed.name} ends in {padding}, which could be padding or an id "
            "to be hashed.",
            "Give it as text that is padded with '', or from a generator as lists of any length.",
        )


def _kept(origin: str, arrays: Mapping[str, Any], name: str) -> Array:
    if name not in arrays:
        remedy = f"{did_you_mean(name, arrays)}It has {listed(list(arrays))}."
        raise InputError(f"{origin} has no {name} for --keep.", remedy)
    array = np.asarray(arrays[name])
    if not array.ndim or array.size != len(array):
        cause = f"{origin} holds {name} with the shape {list(array.shape)}."
        raise InputError(cause, "Give --keep arrays with one value for each sample.")
    return array.ravel()


def _column_of(feed: Value) -> Value:
    """Offsets are optional: many programs declare a LoD level that none of their ops reads."""
    shape = (-1, *feed.shape[1:]) if feed.shape else feed.shape
    return replace(feed, dtype=FP32 if feed.dtype in LOW else feed.dtype, shape=shape, lod_level=0)


def _array(origin: str, held: Any, feed: Value, is_label: bool) -> Array:
    """Admits what people write for labels: lists, a flat column, flags, 1 for 1.0 or back."""
    try:
        array = np.asarray(held)
    except ValueError as error:
        raise InputError(f"{origin} holds no array under {feed.name}.", "Pad its rows.") from error
    if array.dtype.kind in "SU":
        raise InputError(
            f"{origin} holds text under {feed.name}.",
            f"Save numbers or, {hashing_advice(feed.name)}.",
        )
    if feed.shape and feed.shape[array.ndim :] == (1,):
        array = array[..., None]
    if array.dtype.kind in ("biu" if feed.is_float else "b"):
        array = array.astype(numpy_dtype(str(feed.dtype)))
    if array.dtype.kind == "f" and not feed.is_float:
        # Past its mantissa, a float may be a key that has lost its last digits.
        is_exact = (array == np.floor(array)) & (abs(array) <= 2 ** np.finfo(array.dtype).nmant)
        if (is_exact | (np.isnan(array) & is_label)).all():
            whole = np.where(is_exact, array, 0).astype(np.int64)
            array = np.where(is_exact, whole, _NO_LABEL)
    if array.dtype == np.uint64 and feed.dtype == "int64":
        array = array.view(np.int64)  # keys from 2^63 up wrap around, as they do in text
    return array
