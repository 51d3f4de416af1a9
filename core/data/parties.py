"""`--data NAME=DATA`: each party has its own columns of the same rows, in files of its own."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise

from ..errors import InputError, did_you_mean
from ..formats.arrays import values_of
from ..options.train import ReadingOptions
from .batches import generator_of
from .data_files import find_data_files
from .feeds import Feeds
from .generators import Generator
from .migration import party_positions
from .position import Cursor, Position, Tracked
from .schema import Schema, keys_in
from .slot_map import SlotMap
from .sources import BatchSource, Files, without_files

_PREFIX = "party-"


def misaligned(how: str) -> InputError:
    return InputError(
        f"the parties' rows do not line up: {how}.",
        "Give every party the same samples, in the same order.",
    )


def id_digest(batch: Feeds, column: str) -> bytes:
    return hashlib.sha256(values_of(keys_in(batch, column)).astype("int64").tobytes()).digest()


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
        schema = replace(whole, feeds=own, order=order)
        return schema.with_key(key) if key else schema

    def slots(self, party: str, entries: Sequence[str]) -> tuple[str, ...]:
        """`--slots` without the other parties' feeds."""
        own, whole = self.of(party), self.schema
        others = {*whole.names} - {*own.names}
        slots = SlotMap(entries, replace(whole, order=[*whole.order, *own.names]))
        pairs = [*slots.pairs, *(("", feed) for feed in sorted(slots.may_lack))]
        kept = ((slot, feed) for slot, feed in pairs if (feed or slot) not in others)
        return tuple(f"{slot}={feed}" if feed else slot for slot, feed in kept)


class PartyData(BatchSource):
    """The parties take the same rows at each step, so the first one's cursor is that of all."""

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
        functions = {party: generator_of(places[party]) for party in columns.feeds}
        if any(functions.values()) and not all(functions.values()):
            party = next(party for party, function in functions.items() if function)
            cause = f"{party} has a function for its data, and another party has files."
            raise InputError(cause, "Give files to all, or a function to each.")
        if columns.id_column is None and not _are_the_same(list(places.values())):
            raise InputError(
                "the parties have separate data, and nothing shows that its rows line up.",
                "Name a column that all of them have, such as a sample's id, with --id-column.",
            )
        self.sources: dict[str, BatchSource] = {}
        for party, function in functions.items():
            own = replace(options, slots=columns.slots(party, options.slots))
            settings = columns.of(party), batch_size, own
            source = Generator(function, *settings) if function else Files(places[party], *settings)
            self.sources[party] = source
            self.warnings += [f"{party}: {warning}" for warning in source.warnings]
        self._check_counts()
        self._give_one_order()

    @property
    def _first(self) -> BatchSource:
        return next(iter(self.sources.values()))

    @property
    def _files(self) -> dict[str, Files]:
        return {party: own for party, own in self.sources.items() if isinstance(own, Files)}

    def _check_counts(self) -> None:
        for (first, a), (second, b) in pairwise(self._files.items()):
            if a.rows != b.rows:
                raise misaligned(f"{first} has {a.rows:,}, and {second} {b.rows:,}")

    def _give_one_order(self) -> None:
        """The rows' order must not depend on what a party's files hold, or how they are cut."""
        files = self._files.values()
        sample_bytes = sum(own.sample_bytes for own in files)
        is_fixed = any(own.batching.is_fixed for own in files)
        for own in files:
            own.sample_bytes, own.whole_schema = sample_bytes, self.schema
            own.batching = replace(own.batching, is_fixed=is_fixed, always_in_turn=True)

    def tracked(self, rank: int, trainers: int, ends: bool) -> Tracked:
        """The first party's batches. Each party reads its own of the `sources`."""
        return self._first.tracked(rank, trainers, ends)

    def steps_left(self, trainers: int) -> int | None:
        return self._first.steps_left(trainers)

    def held_out(self) -> "PartyData":
        data = copy(self)
        data.sources = {party: source.held_out() for party, source in self.sources.items()}
        return data

    def position(self, cursors: Sequence[Cursor]) -> Position:
        parts = {party: source.position(cursors) for party, source in self.sources.items()}
        return replace(self.start, parts=parts)

    def resumed(self, position: Position) -> "PartyData":
        position = party_positions(position.old, list(self.sources)) if position.old else position
        data = copy(self)
        data.start, data.sources = without_files(position, self.options), {}
        for party, source in self.sources.items():
            leader = data._first if data.sources else None
            if isinstance(source, Generator) and isinstance(leader, Generator):
                data.sources[party] = source.following(leader)
            else:
                data.sources[party] = source.resumed(position.parts.get(party, Position()))
        for (first, a), (second, b) in pairwise(data._files.items()):
            if epochs_ahead(a) != epochs_ahead(b):
                raise InputError(
                    f"the checkpoint has used other rows of {first}'s files than of {second}'s.",
                    "Give every party the files of the same days.",
                )
        data.notes = data._first.notes
        return data


def _are_the_same(places: Sequence[Sequence[str]]) -> bool:
    """Whether all the parties read the very same files."""
    if generator_of(places[0]):
        return all(own == places[0] for own in places)
    return len({tuple(path.resolve() for path in find_data_files(own)) for own in places}) == 1


def epochs_ahead(files: Files) -> list[tuple[int, list[int]]]:
    """The number and the samples of each epoch, up to the first of those that are all alike."""
    schedule = files.schedule(1)
    epochs = map(schedule.epoch, range(len(schedule.uneven) + 1))
    return [(epoch.number, epoch.counts_left()) for epoch in epochs]
