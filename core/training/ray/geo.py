"""Geo mode: a trainer updates a copy of its own, and now and then pushes how far that moved."""

from collections.abc import Mapping

import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...partition.plan import Placement, SplitPlan
from .links import AsyncLink
from .server import Push, Server, Tensors
from .store import Store


class _RowCache:
    """The rows of a table that were used since the last merge: as pulled, and as they are now."""

    def __init__(self, table: Placement) -> None:
        self.slots: dict[int, int] = {}
        self.pulled = np.empty((0, table.shape[1]), numpy_dtype(table.dtype))
        self.current = self.pulled.copy()

    def find(self, ids: Array) -> Array:
        """Each id's slot, or -1."""
        return np.array([self.slots.get(row, -1) for row in ids.tolist()], np.int64)

    def add(self, ids: Array, values: Array) -> None:
        start, stop = len(self.slots), len(self.slots) + len(ids)
        if stop > len(self.pulled):
            room = ((0, 2 * stop - len(self.pulled)), (0, 0))
            self.pulled, self.current = np.pad(self.pulled, room), np.pad(self.current, room)
        self.pulled[start:stop] = self.current[start:stop] = values
        self.slots.update(zip(ids.tolist(), range(start, stop), strict=True))

    def moved(self) -> tuple[Array, Array]:
        count = len(self.slots)
        return np.fromiter(self.slots, np.int64, count), self.current[:count] - self.pulled[:count]


class GeoLink:
    """The local copy is a server of the trainer's own, whose tables hold just the batch's rows."""

    def __init__(self, cluster: SplitPlan, remote: AsyncLink, store: Store) -> None:
        self.traffic = remote.traffic
        self._cluster, self._remote, self._session = cluster, remote, store.session
        self._local = Server(cluster, store)
        self._placed = {parameter.name: parameter for parameter in cluster.parameters}
        self._trained = {name for task in cluster.tasks for name in task.pushes}
        self._dense: Tensors = {}
        self._caches: dict[str, _RowCache] = {}
        self._slots: Tensors = {}

    def pull(self, task: int, ids: Mapping[str, Array]) -> Tensors:
        pulls = self._cluster.tasks[task].pulls
        for name in ids.keys() - self._caches.keys():
            self._caches[name] = _RowCache(self._placed[name])
        unseen = {name: rows[self._caches[name].find(rows) < 0] for name, rows in ids.items()}
        unseen = {name: rows for name, rows in unseen.items() if len(rows)}
        dense = [name for name in pulls if name not in ids and name not in self._dense]
        dtypes = {name: self._placed[name].dtype for name in (*dense, *unseen)}
        fetched = self._remote.fetch(dtypes, unseen)
        for name in dense:
            self._dense[name] = fetched[name]
            self._session.set(name, fetched[name])
        for name, rows in unseen.items():
            self._caches[name].add(rows, fetched[name])
        self._slots = {name: self._caches[name].find(rows) for name, rows in ids.items()}
        for name, slots in self._slots.items():
            self._session.set(name, self._caches[name].current[slots])
        scale = self._cluster.loss_scale
        return self._local.pull({**pulls, scale: "float32"} if scale else pulls, {})

    def push(self, push: Push) -> None:
        rows = {name: np.arange(len(ids)) for name, ids in push.rows.items()}
        self._local.receive(0, push._replace(rows=rows))
        has_norms = self._cluster.tasks[push.task].norms
        self._local.apply([0], self._local.measure([0]) if has_norms else {})
        for name in rows:
            self._caches[name].current[self._slots[name]] = self._session.view(name)

    def flush(self) -> None:
        """Adds its share of the movement to the servers' weights, and forgets the local copy."""
        if not (self._dense or self._caches):
            return
        deltas, rows = {}, {}
        for name, parameter in self._placed.items():
            if name in self._trained and parameter.sparse:
                rows[name], deltas[name] = self._caches.get(name, _RowCache(parameter)).moved()
            elif name in self._trained:
                deltas[name] = np.zeros(parameter.shape, parameter.dtype)
                if name in self._dense:
                    deltas[name] = self._session.view(name) - self._dense[name]
        self._remote.push(Push(0, deltas, rows, scale=self._cluster.trainers))
        self._remote.flush()
        self._dense, self._caches = {}, {}
