"""Which rows of each table a batch needs, and where among them each lookup finds its own."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..data.batches import Batch, needed_feeds
from ..formats.arrays import values_of
from ..formats.tensors import Array
from ..partition.plan import SplitPlan
from ..passes.lookups import fuse_lookups
from ..training.roles.role_state import Store
from .table import Tensors
from .tallies import Occurrences, tally_of


class Needs(NamedTuple):
    """`ids` are distinct and rise. `feeds` are what the main program reads, slots included."""

    ids: Tensors
    feeds: Batch
    tallies: Tensors


class _Slots(NamedTuple):
    """A feed of places, for one tensor of ids or for several side by side."""

    name: str
    ids: list[str]
    padding: int | None


class Lookups:
    """Those of one task. It fuses them in the store's main program, so make it before that runs."""

    def __init__(self, plan: SplitPlan, store: Store, number: int) -> None:
        self._task, self._session = plan.tasks[number], store.session
        self._program = store.program("ids", number) if self._task.computes_ids else None
        self._hashed = {p.name: p for p in plan.parameters if p.hashing}
        main, given = store.program("main", number), {e.slots: e for e in self._task.lookups}
        joined = fuse_lookups(main, given)
        self._read = {value.name for value in needed_feeds(main)}
        self._slots: dict[str, list[_Slots]] = defaultdict(list)
        for name, parts in ({name: [name] for name in given} | joined).items():
            if name in self._read:
                first, ids = given[parts[0]], [given[part].ids for part in parts]
                self._slots[first.table].append(_Slots(name, ids, first.padding))

    def needs(self, batch: Batch) -> Needs:
        found = batch
        if self._program:
            names = (name for name, _ in self._program.fetches())
            found = dict(zip(names, self._session.run(self._program, batch), strict=True))
        needs = Needs({}, {name: batch[name] for name in batch if name in self._read}, {})
        for table, feeds in self._slots.items():
            lookups = [_occurrences(slots, found) for slots in feeds]
            ids = [values_of(own.ids) for own in lookups]
            rows, places = distinct(np.concatenate([own.ravel() for own in ids], dtype=np.int64))
            needs.ids[table] = rows
            if hashed := self._hashed.get(table):
                needs.tallies[table] = tally_of(hashed, lookups, places, len(rows), batch)
            paddings, start = self._task.paddings(table), 0
            for slots, own in zip(feeds, ids, strict=True):
                own_places = places[start : start + own.size].reshape(own.shape) + len(paddings)
                if slots.padding is not None:
                    own_places[own == slots.padding] = paddings.index(slots.padding)
                needs.feeds[slots.name] = own_places.astype(own.dtype, copy=False)
                start += own.size
        return needs


def _occurrences(slots: _Slots, found: Batch) -> Occurrences:
    first, *others = parts = [found[name] for name in slots.ids]
    if not others:
        return Occurrences(first, slots.padding)
    arrays = list(map(values_of, parts))
    columns = [array.reshape(len(array), -1, 1) for array in arrays]
    return Occurrences(np.concatenate(columns, axis=1), slots.padding)


def distinct(ids: Array) -> tuple[Array, Array]:
    """As `np.unique` with its inverse. Sorting numbers is several times as fast as `argsort`."""
    bits = len(ids).bit_length()
    if not len(ids) or ids.view(np.uint64).max() >> np.uint64(63 - bits):
        return np.unique(ids, return_inverse=True)
    packed = np.sort(ids << bits | np.arange(len(ids)))
    rising = packed >> bits
    firsts = np.flatnonzero(np.append(True, rising[1:] != rising[:-1]))
    places = np.empty_like(ids)
    places[packed & (1 << bits) - 1] = np.arange(len(firsts)).repeat(
        np.diff(firsts, append=len(ids))
    )
    return rising.take(firsts), places
