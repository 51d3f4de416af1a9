"""Hash tables beside a program that runs its own optimizer, with no server between."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...data.batches import Batch, needed_feeds
from ...execution.session import Session
from ...formats.arrays import values_of
from ...formats.tensors import Array
from ...ir.dataflow import upstream
from ...ir.edit import feeds_as_inputs, remove_ops
from ...ir.model import Program
from ...partition.embeddings import LOOKUP_GRADIENTS, Embedding
from ...partition.plan import TRAINER, Lookup, Placement
from ...partition.servers.trainer_program import read_slots
from ...passes.counters import spare_counters
from ...passes.rates import last_values
from ...tables.stores import HashStores, StoreSettings
from ...tables.tallies import Occurrences, tally_of


class _Found(NamedTuple):
    """The batch with its slots, and each table's keys in the order of those."""

    feeds: Batch
    keys: dict[str, Array]
    tallies: dict[str, Array]


class LocalTables:
    """Rewrites both programs in place: for a step, each hash table is just the batch's rows."""

    def __init__(
        self,
        main: Program,
        startup: Program | None,
        tables: Sequence[Placement],
    ) -> None:
        self.placements = tables
        # The tensors that are lent to the program, and are not its own.
        self.tensors = {name for table in tables for name in (table.name, *table.state)}
        self.stores = HashStores((), 0, "", StoreSettings())
        self.lookups: dict[str, list[Lookup]] = {table.name: [] for table in tables}
        if not tables:
            return
        feeds_as_inputs(main)
        found = {name: _embedding(main, name) for name in self.lookups}
        spare_counters(main, {name: table.lookups for name, table in found.items()})
        lookups = read_slots(main, found)
        self._ids, self._read = lookups.program, {feed.name for feed in needed_feeds(main)}
        for lookup in lookups.entries:
            self.lookups[lookup.table].append(lookup)
        if startup:
            made = last_values(startup)
            others = upstream(value for name, value in made.items() if name not in self.tensors)
            remove_ops(startup, upstream(made[n] for n in self.tensors if n in made) - others)

    def start(self, settings: StoreSettings) -> None:
        self.stores = HashStores(self.placements, 0, TRAINER, settings)

    @contextmanager
    def training(self, session: Session, batch: Batch) -> Iterator[tuple[Batch, dict[str, Array]]]:
        """The feeds for one step, and the keys of the rows, which are kept once it has run."""
        feeds, keys, tallies = self.look_up(session, batch)
        lent = self.stores.lend(session, keys)
        yield feeds, lent
        self.stores.take_back(session, lent, tallies)

    def evaluating(self, session: Session, batch: Batch) -> Batch:
        """The feeds for a forward pass, which changes nothing."""
        feeds, keys, _ = self.look_up(session, batch)
        for name, own in keys.items():
            session.set(name, self.stores[name].read(own, trains=False))
        return feeds

    def look_up(self, session: Session, batch: Batch) -> _Found:
        if not self.placements:
            return _Found(batch, {}, {})
        ids, found = batch, _Found({n: batch[n] for n in batch if n in self._read}, {}, {})
        if self._ids:
            names = (name for name, _ in self._ids.fetches())
            ids = dict(zip(names, session.run(self._ids, batch), strict=True))
        for table in self.placements:
            lookups = self.lookups[table.name]
            given = [Occurrences(ids[lookup.ids], lookup.padding) for lookup in lookups]
            arrays = [values_of(own.ids) for own in given]
            paddings = sorted({own.padding for own in given if own.padding is not None})
            keys, places = _distinct(np.array(paddings, np.int64), arrays)
            found.keys[table.name] = keys
            found.tallies[table.name] = tally_of(table, given, places, len(keys), batch)
            parts = np.split(places, np.cumsum([own.size for own in arrays])[:-1])
            for lookup, own, part in zip(lookups, arrays, parts, strict=True):
                found.feeds[lookup.slots] = part.reshape(own.shape).astype(own.dtype, copy=False)
        return found


def _embedding(program: Program, name: str) -> Embedding:
    value = program.persistables()[name]
    own = [op for op in program.body.ops if op.input("weight") is value]
    lookups = [op for op in own if op.kind == "embedding"]
    return Embedding(value, lookups, [op for op in own if op.kind in LOOKUP_GRADIENTS], None)


def _distinct(first: Array, ids: Sequence[Array]) -> tuple[Array, Array]:
    """The keys, beginning with `first`, and the place of each id among them."""
    joined = np.concatenate([first, *(own.ravel() for own in ids)], dtype=np.int64)
    keys, places = np.unique(joined, return_inverse=True)
    if not len(first):
        return keys, places
    leading = places[: len(first)]
    order = np.append(leading, np.delete(np.arange(len(keys)), leading))
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order))
    return keys[order], ranks[places[len(first) :]]
