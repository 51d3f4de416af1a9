"""Geo mode: a trainer updates a copy of its own, and now and then pushes how far that moved."""

from collections.abc import Mapping

import numpy as np

from ...formats.tensors import Array
from ...ir.dtypes import FP32
from ...partition.plan import SplitPlan
from ...tables.table import Push, RowCache, Tensors, tables_of
from ..roles.client import SyncClient
from ..roles.role_state import Store
from ..roles.server import Server


class GeoClient:
    """The local copy is a server of the trainer's own, whose tables hold just the batch's rows."""

    def __init__(self, plan: SplitPlan, remote: SyncClient, store: Store) -> None:
        self._plan, self._remote, self._session = plan, remote, store.session
        self._local = Server(plan, store)
        self._placed = {parameter.name: parameter for parameter in plan.parameters}
        self._trained = {name for task in plan.tasks for name in task.pushes}
        self._slots: Tensors = {}
        self._forget()

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        pulls, self._is_used = self._plan.tasks[task].pulls, True
        unseen = {name: self._caches[name].missing(own) for name, own in ids.items()}
        unseen = {name: own for name, own in unseen.items() if len(own)}
        dense = [name for name in pulls if name not in ids and name not in self._dense]
        dtypes = {name: self._placed[name].dtype for name in (*dense, *unseen)}
        fetched = self._remote.fetch(dtypes, unseen)
        for name in dense:
            self._dense[name] = fetched[name]
            self._session.set(name, fetched[name])
        for name, own in unseen.items():
            self._caches[name].add(own, fetched[name], state=fetched[name])
        self._slots = {name: self._caches[name].find(own) for name, own in ids.items()}
        for name, slots in self._slots.items():
            self._session.set(name, self._caches[name].rows[slots])
        scale = self._plan.loss_scale
        return self._local.pull({**pulls, scale: FP32} if scale else pulls, {})

    def push(self, push: Push) -> None:
        for name, tally in push.tallies.items():
            self._caches[name].count(self._slots[name], tally)
        rows = {n: np.arange(len(ids)) for n, ids in push.ids.items() if n in push.gradients}
        self._local.receive(0, push._replace(ids=rows))
        has_norms = self._plan.tasks[push.task].norms
        self._local.apply([0], self._local.measure([0]) if has_norms else {})
        for name in rows:
            self._caches[name].rows[self._slots[name]] = self._session.view(name)

    def flush(self) -> None:
        """Adds its share of the movement to the servers' weights, and forgets the local copy."""
        if not self._is_used:
            return
        deltas, ids = {}, {}
        for name in filter(self._trained.__contains__, self._placed):
            if cache := self._caches.get(name):
                ids[name] = cache.ids()
                deltas[name] = cache.rows - cache.state
            elif name in self._dense:
                deltas[name] = self._session.view(name) - self._dense[name]
            else:
                deltas[name] = np.zeros(self._placed[name].shape, self._placed[name].dtype)
        hashed = {n: cache for n, cache in self._caches.items() if self._placed[n].hashing}
        ids |= {name: cache.ids() for name, cache in hashed.items()}
        tallies = {name: cache.tally() for name, cache in hashed.items()}
        self._remote.push(Push(deltas, ids, scale=self._plan.trainers, tallies=tallies))
        self._remote.flush()
        self._forget()

    def _forget(self) -> None:
        # The dense parameters as they were pulled. A cached row's state is likewise.
        self._dense: Tensors = {}
        self._caches = {name: RowCache(table) for name, table in tables_of(self._plan).items()}
        self._is_used = False
