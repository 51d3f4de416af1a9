"""Finds the feeds that `--feature` names, and fits each one's transform to its tables."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from msgspec import structs

from ..errors import InputError, did_you_mean
from ..ir.model import Program, Value
from ..options.parsers import expanded_range
from ..options.transforms import Bucket, Hash, Log1p, Transform, parse_feature
from ..partition.embeddings import lookups_of
from .feeds import expected_feeds
from .program_needs import labels_of, needed_feeds, sources_of

_ID_DTYPES = ("int64", "int32")


@dataclass
class _Usage:
    """What the programs do with one feed."""

    feed: Value
    is_label: bool = False
    # The height of each table that it looks up, or None for a hash table.
    heights: list[int | None] = field(default_factory=list)
    paddings: set[int] = field(default_factory=set)

    @property
    def rows(self) -> int | None:
        return min(filter(None, self.heights), default=None)


def fitted_transforms(
    entries: Sequence[str], programs: Sequence[Program], hash_tables: Container[str]
) -> dict[str, Transform]:
    """A glob takes only the feeds that suit its transform, and that no entry names outright."""
    usages = _usages(programs, hash_tables)
    named: dict[str, Transform] = {}
    matched: dict[str, Transform] = {}
    for entry in entries:
        words, transform = parse_feature(entry)
        for word in words:
            for name in [word] if word in usages else expanded_range(word, "--feature"):
                chosen = named if name in usages else matched
                for feed in _feeds_for(name, transform, usages):
                    if chosen.setdefault(feed, transform) != transform:
                        raise InputError(f"--feature gives {feed} two transforms.", "Choose one.")
    given = matched | named
    return {name: _fitted(given[name], usage) for name, usage in usages.items() if name in given}


def _usages(programs: Sequence[Program], hash_tables: Container[str]) -> dict[str, _Usage]:
    usages = {feed.name: _Usage(feed) for program in programs for feed in needed_feeds(program)}
    for program in programs:
        for name in labels_of(program).keys() & usages.keys():
            usages[name].is_label = True
        for table, lookups in lookups_of(program).items():
            for op in lookups:
                height = None if table in hash_tables else (op.inputs["weight"][0].shape or (0,))[0]
                for name in usages.keys() & set(sources_of(op.inputs["x"][0])):
                    usages[name].heights.append(height)
                    if (padding := op.attrs.get("padding_idx", -1)) >= 0:
                        usages[name].paddings.add(padding)
    return usages


def _feeds_for(name: str, transform: Transform, usages: dict[str, _Usage]) -> list[str]:
    found = [name] if name in usages else [feed for feed in usages if fnmatchcase(feed, name)]
    if not found:
        feeds = [usage.feed for usage in usages.values()]
        remedy = did_you_mean(name, usages) + expected_feeds(feeds)
        raise InputError(f"--feature {name} matches no feed that the program reads.", remedy)
    suited = [feed for feed in found if not _obstacle(transform, usages[feed])]
    if name not in usages:
        suited = [feed for feed in suited if not usages[feed].is_label]
    if not suited:
        obstacle = _obstacle(transform, usages[found[0]]) or "is a label, which no glob takes"
        raise InputError(
            f"--feature does not apply: {found[0]} {obstacle}.",
            "hash is for feeds of ids, log1p for feeds of floats, and bucket for either.",
        )
    return suited


def _obstacle(transform: Transform, usage: _Usage) -> str | None:
    dtypes = {Hash: _ID_DTYPES, Log1p: ("float32", "float64"), Bucket: (*_ID_DTYPES, "float32")}
    if usage.feed.dtype not in dtypes[type(transform)]:
        return f"is {usage.feed.dtype}"
    return "is a label" if usage.is_label and isinstance(transform, Hash) else None


def _fitted(transform: Transform, usage: _Usage) -> Transform:
    if isinstance(transform, Log1p):
        return transform
    name, rows = usage.feed.name, usage.rows
    if len(usage.paddings) > 1:
        cause = f"--feature does not apply: the tables of {name} have different padding ids."
        raise InputError(cause, "Give them the same padding_idx.")
    padding = min(usage.paddings, default=None)
    if isinstance(transform, Hash):
        if transform.keep and not _is_short_list(usage.feed):
            cause = f"keep={transform.keep} is for a feed of several ids, and of a fixed number."
            raise InputError(cause, f"Leave it out for {name}, which is not one.")
        return Hash(transform.salt or name, _hashed_rows(transform, usage), padding, transform.keep)
    count = len(transform.boundaries) + 1
    needed = count + (padding is not None and padding < count)
    if rows and rows < needed:
        cause = f"the buckets of {name} need {needed:,} rows, and its table has {rows:,}."
        raise InputError(cause, "Give fewer boundaries, or build a taller table.")
    return structs.replace(transform, padding=padding)


def _is_short_list(feed: Value) -> bool:
    sizes = (feed.shape or ())[1:]
    return not feed.lod_level and -1 not in sizes and math.prod(sizes) > 1


def _hashed_rows(transform: Hash, usage: _Usage) -> int | None:
    name = usage.feed.name
    if not (usage.heights or transform.rows):
        raise InputError(
            f"no table is looked up by {name} as it is, so its number of ids is not evident.",
            f"Give that number, as in --feature {name}=hash:rows=1000.",
        )
    most = usage.rows or (2**31 if usage.feed.dtype == "int32" else None)
    rows = transform.rows or most
    if most and rows and not 2 <= rows <= most:
        cause = f"{name} cannot be hashed into {rows:,} rows, and its table has {most:,}."
        raise InputError(cause, "Hash into 2 rows or more, and no more than the table has.")
    return rows
