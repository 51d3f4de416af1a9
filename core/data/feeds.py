"""A user's arrays, checked against the feeds of a program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import InputError, did_you_mean
from ..formats.arrays import (
    Lod,
    array_files,
    lod_offsets,
    read_arrays,
    values_of,
    would_wrap,
)
from ..formats.tensors import Array, numpy_dtype
from ..ir.model import Value
from ..recording.feed_arrays import lod_key
from ..recording.writer import MANIFEST_NAME

Feeds = dict[str, Array | Lod]

_FEEDS_SHOWN = 8


def expected_feeds(feeds: Sequence[Value]) -> str:
    """A sentence that lists the feeds."""

    def describe(feed: Value) -> str:
        lod = f" with offsets in {_lod_names(feed)}" if feed.lod_level else ""
        return f"{feed.name}: {feed.dtype} {list(feed.shape or ())}{lod}"

    more = f"; and {len(feeds) - _FEEDS_SHOWN} more" if feeds[_FEEDS_SHOWN:] else ""
    return f"The model expects {'; '.join(map(describe, feeds[:_FEEDS_SHOWN])) or 'no feed'}{more}."


def read_feeds(path: Path, feeds: Sequence[Value]) -> Feeds:
    """The arrays of an .npz, in the dtypes of `feeds`."""
    arrays = read_arrays(path)
    if path.with_name(MANIFEST_NAME).is_file():
        feeds = [_as_recorded(feed, arrays) for feed in feeds]
    known = [feed.name for feed in feeds]
    offsets = {key for feed in feeds for key in _lod_keys(feed, arrays)}
    if strangers := sorted(arrays.keys() - {*known, *offsets}):
        cause = f"{path} holds {strangers[0]!r}, which is not a feed."
        raise InputError(cause, did_you_mean(strangers[0], known) + expected_feeds(feeds))
    if empty := [name for name in known if name in arrays and not arrays[name].size]:
        raise InputError(f"{path} holds no values for {empty[0]}.", expected_feeds(feeds))
    return checked_feeds(str(path), arrays, feeds)


def _as_recorded(feed: Value, arrays: Mapping[str, Array]) -> Value:
    """The Predictor holds no one to what a feed declares, and PaddleOCR relies on that."""
    shape = arrays[feed.name].shape if feed.name in arrays else feed.shape
    return replace(feed, shape=shape, lod_level=0)


def checked_feeds(origin: str, arrays: Mapping[str, Array], feeds: Sequence[Value]) -> Feeds:
    """The arrays that `feeds` name, in their dtypes and with their offsets."""
    if missing := [feed.name for feed in feeds if feed.name not in arrays]:
        hint = did_you_mean(missing[0], arrays.keys() - {feed.name for feed in feeds})
        raise InputError(f"{origin} lacks the feed {missing[0]}.", hint + expected_feeds(feeds))
    try:
        return {feed.name: _feed(feed, arrays) for feed in feeds}
    except ValueError as problem:
        raise InputError(f"{origin} {problem}.", expected_feeds(feeds)) from None


def checked_files(inputs: Path | None, feeds: Sequence[Value]) -> list[Path]:
    """The files that `--inputs` names. A bad one is told at once, and without Paddle."""
    if others := [feed.name for feed in feeds if feed.dtype is None]:
        cause = f"the feed {others[0]} takes text, and ampify can run a model only on numbers."
        raise InputError(cause, "Convert it without --inputs, and compare the two in your program.")
    files = array_files(inputs) if inputs else []
    for file in files:
        read_feeds(file, feeds)
    return files


def feed_shapes(feeds: Feeds) -> dict[str, list[int]]:
    return {name: list(values_of(tensor).shape) for name, tensor in feeds.items()}


def fits(shape: Sequence[int], feed: Value) -> bool:
    declared = feed.shape or ()
    pairs = zip(declared, shape, strict=False)
    return len(shape) == len(declared) and all(want in (-1, have) for want, have in pairs)


def _feed(feed: Value, arrays: Mapping[str, Array]) -> Array | Lod:
    array = arrays[feed.name]
    # Programs from before Paddle 2.5 declare a scalar as [1], and some leave the shape out.
    if feed.shape == (1,) and array.shape == ():
        array = array.reshape(1)
    if not fits(array.shape, feed) and (feed.shape or array.size != 1):
        raise ValueError(f"holds {feed.name} with the shape {list(array.shape)}")
    array = _in_dtype(array, feed)
    keys = _lod_keys(feed, arrays)
    if len(keys) < feed.lod_level:
        raise ValueError(f"lacks the offsets {_lod_names(feed)}")
    return Lod(array, _offsets(keys, arrays, len(array))) if keys else array


def _in_dtype(array: Array, feed: Value) -> Array:
    dtype = numpy_dtype(str(feed.dtype))
    is_integer = array.dtype.kind in "iu" and dtype.kind in "iu"
    if not (array.dtype == dtype or is_integer or (feed.is_float and array.dtype.kind == "f")):
        raise ValueError(f"holds {feed.name} as {array.dtype}")
    if would_wrap(array, dtype):
        raise ValueError(f"holds numbers in {feed.name} that {dtype} cannot")
    with np.errstate(over="ignore"):
        return array.astype(dtype, copy=False)


def _lod_keys(feed: Value, arrays: Mapping[str, Array]) -> list[str]:
    keys: list[str] = []
    while (key := lod_key(feed.name, len(keys))) in arrays and feed.shape:
        keys.append(key)
    return keys


def _lod_names(feed: Value) -> str:
    return " and ".join(lod_key(feed.name, level) for level in range(feed.lod_level))


def _offsets(
    keys: list[str], arrays: Mapping[str, Array], rows: int
) -> tuple[tuple[int, ...], ...]:
    levels: list[tuple[int, ...]] = []
    for key in reversed(keys):
        if (level := lod_offsets(arrays[key], rows)) is None:
            raise ValueError(f"must hold in {key} whole numbers that rise from 0 to {rows}")
        levels.insert(0, level)
        rows = len(level) - 1
    return tuple(levels)
