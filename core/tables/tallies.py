"""How often a batch holds each key, and with how many shows and clicks.

A tally has a row for each key. Where a show is just an occurrence, it has only the first column.
"""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..data.schema import OptionalFeed
from ..errors import InputError
from ..formats.arrays import Lod, values_of
from ..formats.tensors import Array
from ..ir.dtypes import FP32
from ..ir.model import Cell, Value
from ..partition.hashed.spec import Hashing, Source
from ..partition.placement import Placement, hashings_of

_PLAIN = Source(1.0), Source(0.0)


class Occurrences(NamedTuple):
    """What one lookup is given."""

    ids: Array | Lod
    padding: int | None


def tally_of(
    table: str,
    hashing: Hashing,
    lookups: Sequence[Occurrences],
    places: Array,
    count: int,
    batch: Mapping[str, Array | Lod],
) -> Array:
    """`places` says which of `count` keys each id is, lookup after lookup. Padding counts as 0."""
    sizes, counted = [values_of(own.ids).size for own in lookups], None
    if any(own.padding is not None for own in lookups):
        counted = np.ones(len(places))
        for own, stop, size in zip(lookups, np.cumsum(sizes), sizes, strict=True):
            if own.padding is not None:
                counted[stop - size : stop] = values_of(own.ids).ravel() != own.padding
    columns: list[Array] = [np.bincount(places, counted, count)]
    samples = None
    for source in _sources(hashing):
        if source.feed is None or source.feed not in batch:
            columns.append(columns[0] * source.default)
            continue
        numbers = _numbers(table, source, values_of(batch[source.feed]))
        if samples is None:
            samples = np.concatenate([_samples(table, o.ids, len(numbers), batch) for o in lookups])
        weights = numbers.take(samples) * (1 if counted is None else counted)
        columns.append(np.bincount(places, weights, count))
    return np.stack(columns, axis=1).astype(np.float32)


def tally_width(hashing: Hashing) -> int:
    return 1 + len(_sources(hashing))


def with_sources(feeds: Sequence[Value], tables: Sequence[Placement]) -> list[Value]:
    """Also those feeds of shows and clicks that only an entry names."""
    found = {feed.name: feed for feed in feeds}
    for source in chain.from_iterable(map(_sources, hashings_of(tables).values())):
        if source.feed and source.feed not in found and not source.column:
            cell = Cell(source.feed)
            found[cell.name] = OptionalFeed(cell, FP32, (-1, 1), default=source.default)
    return list(found.values())


def counts_shows_clicks(tally: Array) -> tuple[Array, Array, Array]:
    counts = tally[:, 0]
    if tally.shape[1] == 1:
        return counts, counts, np.zeros_like(counts)
    return counts, tally[:, 1], tally[:, 2]


def _sources(hashing: Hashing) -> tuple[Source, ...]:
    sources = hashing.show, hashing.click
    return () if sources == _PLAIN else sources


def _numbers(table: str, source: Source, fed: Array) -> Array:
    columns = np.atleast_1d(fed).reshape(len(np.atleast_1d(fed)), -1)
    if source.column >= columns.shape[1]:
        cause = f"{source.feed} has no column {source.column} for the shows or clicks of {table}."
        raise InputError(cause, "Check the shape of that feed in --data.")
    return np.nan_to_num(columns[:, source.column].astype(np.float64), posinf=0, neginf=0)


def _samples(table: str, ids: Array | Lod, count: int, batch: Mapping[str, Array | Lod]) -> Array:
    """The sample, of `count`, to which each id belongs."""
    values = values_of(ids)
    # Ids that the program computed have lost their offsets, which are those of their feed.
    ragged = [ids] if isinstance(ids, Lod) or len(values) == count else batch.values()
    for like in ragged:
        if isinstance(like, Lod) and len(like.values) == len(values):
            edges = np.asarray(like.offsets[0])
            for level in like.offsets[1:]:
                edges = np.asarray(level)[edges]
            if len(edges) - 1 == count:
                width = values.size // max(len(values), 1)
                return np.repeat(np.arange(count), np.diff(edges) * width)
    if not count or values.size % count:
        raise InputError(
            f"a batch has {count:,} shows or clicks, which do not fit the keys of {table}.",
            "Give one show and one click for each sample.",
        )
    return np.repeat(np.arange(count), values.size // count)
