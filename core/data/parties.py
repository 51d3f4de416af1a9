"""`--data NAME=DATA`: each party has its own columns of the same rows, in files of its own."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

from ..errors import InputError, did_you_mean
from ..formats.arrays import values_of
from ..ir.model import Cell, Value
from .batches import is_generator
from .data_files import find_data_files
from .feeds import Feeds
from .position import Mark, Position
from .reading_options import ReadingOptions
from .schema import Schema, parse_slots
from .sources import Arrays, BatchSource, Files, Generator, Marked, is_one_npz, shuffle_buffer

_PREFIX = "party-"


def misaligned(how: str) -> InputError:
    return InputError(
        f"the parties' rows do not line up: {how}.",
        "Give every party the same samples, in the same order.",
    )


def id_digest(batch: Feeds, column: str) -> bytes:
    return hashlib.sha256(values_of(batch[column]).astype("int64").tobytes()).digest()


def data_by_party(entries: Sequence[str], parties: Sequence[str]) -> dict[str, list[str]] | None:
    """None if no entry names a party. A plain entry goes with the one before it, as the shell
    leaves `a=` only on the first of several files."""
    known = {party.removeprefix(_PREFIX): party for party in parties} | {p: p for p in parties}
    found: dict[str, list[str]] = {}
    party = None
    for entry in entries:
        name, sign, place = entry.partition("=")
        if sign and name in known and not os.path.lexists(entry):
            found.setdefault(party := known[name], []).append(place)
        elif sign and os.sep not in name and os.path.lexists(place) and not os.path.lexists(entry):
            remedy = f"{did_you_mean(name, known)}The parties are {', '.join(parties)}."
            raise InputError(f"{entry} names no party.", remedy)
        elif party:
            found[party].append(entry)
    if found and sum(map(len, found.values())) < len(entries):
        raise InputError(f"{entries[0]} is for no party.", "Write it as NAME=DATA, like the rest.")
    if lacking := [party for party in parties if found and party not in found]:
        name = lacking[0].removeprefix(_PREFIX)
        raise InputError(f"{lacking[0]} has no data.", f"Give it some with {name}=DATA.")
    return found or None


@dataclass(frozen=True)
class PartyColumns:
    """`feeds` are each party's, the first party's first."""

    schema: Schema
    feeds: Mapping[str, Sequence[str]]
    id_column: str | None

    def of(self, party: str) -> Schema:
        whole, key = self.schema, self.id_column
        own = [feed for feed in whole.feeds if feed.name in self.feeds[party]]
        order = [name for name in whole.order if name in self.feeds[party]]
        if key is None or key in self.feeds[party]:
            return replace(whole, feeds=own, order=order)
        limits = {name: limit for name, limit in whole.limits.items() if name != key}
        feeds = [*own, Value(Cell(key), "int64", (-1, 1))]
        return Schema(feeds, limits, {*whole.labels, key}, key=key)

    def slots(self, party: str, entries: Sequence[str]) -> tuple[str, ...]:
        """`--slots` without the other parties' feeds."""
        own, whole = self.of(party), self.schema
        others = {*whole.names} - {*own.names}
        pairs = parse_slots(entries, replace(whole, order=[*whole.order, *own.names]))
        kept = ((slot, feed) for slot, feed in pairs if (feed or slot) not in others)
        return tuple(f"{slot}={feed}" if feed else slot for slot, feed in kept)


class PartyData(BatchSource):
    """The parties take the same rows at each step, so the first one's position is that of all."""

    def __init__(
        self,
        places: Mapping[str, Sequence[str]],
        columns: PartyColumns,
        batch_size: int,
        options: ReadingOptions,
    ) -> None:
        super().__init__(columns.schema, batch_size, options)
        if options.max_bad_lines:
            cause = "--max-bad-lines would drop a row from one party's files, and not the others'."
            raise InputError(cause, "Take the bad rows out of every party's files.")
        generators = [party for party in columns.feeds if is_generator(places[party])]
        if 0 < len(generators) < len(places):
            cause = f"{generators[0]} has a function for its data, and another party has files."
            raise InputError(cause, "Give files to all, or a function to each.")
        files = {p: find_data_files(places[p]) for p in columns.feeds if not generators}
        in_memory = all(is_one_npz(places[party], own, options) for party, own in files.items())
        self.sources: dict[str, BatchSource] = {}
        counts: dict[str, list[int]] = {}
        for party in columns.feeds:
            own = replace(options, slots=columns.slots(party, options.slots))
            settings = columns.of(party), batch_size, own
            if generators:
                self.sources[party] = Generator(places[party][0], *settings)
                continue
            source = self.sources[party] = (Arrays if in_memory else Files)(files[party], *settings)
            counts[party] = source.counts()
            if isinstance(source, Files):
                source.buffer = shuffle_buffer(columns.schema)
        _check_counts(counts, options.shuffle)
        self.warnings = [f"{p}: {text}" for p, own in self.sources.items() for text in own.warnings]

    @property
    def _first(self) -> BatchSource:
        return next(iter(self.sources.values()))

    @property
    def identity(self) -> str:
        return " ".join(source.identity for source in self.sources.values())

    def steps(self, asked: int | None, trainers: int = 1) -> int | None:
        return self._first.steps(asked, trainers)

    def position(self, marks: Sequence[Mark]) -> Position:
        return replace(self._first.position(marks), identity=self.identity)

    def resumed(self, position: Position) -> BatchSource:
        if position.identity != self.identity:
            return self
        data = copy(self)
        data.sources = {
            party: source.resumed(replace(position, identity=source.identity))
            for party, source in self.sources.items()
        }
        return data

    def _marked(self, position: Position, rank: int, start: int, stop: int | None) -> Marked:
        raise NotImplementedError("each party reads its own of the sources")


def _check_counts(counts: Mapping[str, list[int]], shuffles: bool) -> None:
    for (first, expected), (party, own) in zip(
        counts.items(), list(counts.items())[1:], strict=False
    ):
        if sum(own) != sum(expected):
            raise misaligned(f"{first} has {sum(expected):,}, and {party} {sum(own):,}")
        if shuffles and own != expected:
            raise InputError(
                f"--shuffle mixes files, and those of {first} and {party} hold different rows.",
                "Cut every party's data into files at the same rows, or leave the option out.",
            )
