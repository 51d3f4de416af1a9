"""From a batch's ids to slots: a program holds only the rows that its batch needs.

Each lookup is fed slots in place of ids, and a slot is the place of an id among those rows. A
table's padding ids take the first slots, since the program's `padding_idx` cannot change.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..data.batches import Batch, needed_feeds
from ..execution.session import Session
from ..formats.arrays import values_of
from ..formats.tensors import Array
from ..ir.model import Program
from ..partition.plan import Lookup
from .table import Table, Tensors
from .tallies import Occurrences


class Needs(NamedTuple):
    """What one run of a program needs for a batch."""

    # For each table, the distinct ids in the order of their slots.
    ids: Tensors
    # What the program reads, slots included.
    feeds: Batch
    tallies: Tensors
    # For each table, the slots of the padding ids that the batch does not hold.
    unused: dict[str, list[int]]

    def used(self, tensors: Mapping[str, Array]) -> Tensors:
        """Without the rows of `unused`, which a lazy optimizer must not be given."""
        return {
            name: np.delete(rows, self.unused[name], axis=0) if self.unused.get(name) else rows
            for name, rows in tensors.items()
        }


class _SlotFeed(NamedTuple):
    """A feed of slots, for one tensor of ids or for several side by side."""

    name: str
    ids: list[str]
    padding: int | None


class Lookups:
    """Those of one program.

    `ids_program` computes the ids that are no feeds. `joined` names the feeds of slots that
    `fuse_lookups` has put side by side.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        main: Program,
        lookups: Sequence[Lookup],
        ids_program: Program | None,
        joined: Mapping[str, list[str]],
    ) -> None:
        self._tables, self._ids_program = tables, ids_program
        self._read = {value.name for value in needed_feeds(main)}
        self._feeds: dict[str, list[_SlotFeed]] = defaultdict(list)
        by_slots = {lookup.slots: lookup for lookup in lookups}
        for name, parts in {**{name: [name] for name in by_slots}, **joined}.items():
            if name in self._read:
                first, ids = by_slots[parts[0]], [by_slots[part].ids for part in parts]
                self._feeds[first.table].append(_SlotFeed(name, ids, first.padding))
        self._paddings = {
            table: sorted(
                {k.padding for k in lookups if k.table == table and k.padding is not None}
            )
            for table in self._feeds
        }

    def slot_feeds(self, table: str) -> list[str]:
        return [feed.name for feed in self._feeds[table]]

    def needs(self, session: Session, batch: Batch) -> Needs:
        found = batch
        if program := self._ids_program:
            names = (name for name, _ in program.fetches())
            found = dict(zip(names, session.run(program, batch), strict=True))
        needs = Needs({}, {name: batch[name] for name in batch if name in self._read}, {}, {})
        for table, feeds in self._feeds.items():
            lookups, paddings = [_occurrences(feed, found) for feed in feeds], self._paddings[table]
            arrays = [values_of(lookup.ids) for lookup in lookups]
            ids, slots = _assign_slots(paddings, arrays)
            needs.ids[table] = ids
            needs.unused[table] = [n for n in range(len(paddings)) if not (slots == n).any()]
            if (tally := self._tables[table].tally(lookups, slots, len(ids), batch)) is not None:
                needs.tallies[table] = tally
            start = 0
            for feed, array in zip(feeds, arrays, strict=True):
                own = slots[start : start + array.size].reshape(array.shape)
                needs.feeds[feed.name] = own.astype(array.dtype, copy=False)
                start += array.size
        return needs


def _occurrences(feed: _SlotFeed, found: Batch) -> Occurrences:
    parts = [found[name] for name in feed.ids]
    if len(parts) == 1:
        return Occurrences(parts[0], feed.padding)
    columns = [array.reshape(len(array), -1, 1) for array in map(values_of, parts)]
    return Occurrences(np.concatenate(columns, axis=1), feed.padding)


def _assign_slots(paddings: list[int], arrays: Sequence[Array]) -> tuple[Array, Array]:
    """The distinct ids, with the paddings first and the others rising, and each id's slot."""
    first = np.array(paddings, np.int64)
    ids, slots = distinct(np.concatenate([first, *(a.ravel() for a in arrays)], dtype=np.int64))
    if not paddings:
        return ids, slots
    leading = slots[: len(first)]
    order = np.append(leading, np.delete(np.arange(len(ids)), leading))
    moved = np.empty_like(order)
    moved[order] = np.arange(len(order))
    return ids[order], moved[slots[len(first) :]]


def distinct(ids: Array) -> tuple[Array, Array]:
    """As `np.unique` with its inverse.

    Sorting numbers is several times as fast as `argsort`, so each id carries its position in its
    low bits, where there is room.
    """
    bits = len(ids).bit_length()
    if not len(ids) or ids.view(np.uint64).max() >> np.uint64(63 - bits):
        return np.unique(ids, return_inverse=True)
    packed = np.sort(ids << bits | np.arange(len(ids), dtype=np.int64))
    rising, positions = packed >> bits, packed & ((1 << bits) - 1)
    firsts = np.flatnonzero(np.append(True, rising[1:] != rising[:-1]))
    inverse = np.empty_like(ids)
    inverse[positions] = np.arange(len(firsts)).repeat(np.diff(firsts, append=len(ids)))
    return rising.take(firsts), inverse
