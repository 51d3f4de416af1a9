"""A client's copy of the model: trained by its own optimizer, and renewed for each round."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ....formats.tensors import Array
from ....ir.dtypes import FP32
from ....partition.federated.federated_plan import FederatedPlan
from ....partition.plan import Placement
from ....tables.stores import HashStores
from ....tables.table import Push, RowCache, Table, Tensors
from ...hosts.host import Handle
from ...roles.client import AsyncClient, SyncClient
from ...roles.role_state import Store
from ...roles.server import Server

_Entry = TypeVar("_Entry")


class LocalCopy:
    """It is a server of the client's own, for all but the remote tables."""

    def __init__(
        self,
        plan: FederatedPlan,
        store: Store,
        hashed: HashStores,
        servers: Sequence[Handle[Server]],
        rank: int,
    ) -> None:
        self._plan, self._session, self._hashed = plan, store.session, hashed
        self.server = Server(plan.of_client(), store, hashed)
        self._copies = {copy.name: copy for copy in plan.federation.local}
        self._trained = {name for task in plan.tasks for name in task.pushes}
        self._averaged = [p for p in plan.averaged if any(p.name in t.pulls for t in plan.tasks)]
        self._remote = {table.name for table in plan.remote}
        self.each_step = AsyncClient(plan.of_remote_tables(), servers, rank)
        self.each_round = SyncClient(plan, servers, rank)
        # The averaged parameters as they were pulled: of a hash table, the rows that were.
        self._pulled: Tensors = {}
        self._caches: dict[str, RowCache] = {}
        self._has_frozen = False

    def begin_round(self) -> None:
        for parameter in self._averaged:
            name = parameter.name
            if parameter.hashing:
                self._caches[name] = RowCache(Table(parameter))
                # An update of all the rows goes on moving those of earlier rounds.
                if not self._hashed[name].hashing.is_by_row:
                    self._renew(name, self._hashed[name].keys())
        wanted = [p for p in self._averaged if p.name in self._trained or not self._has_frozen]
        dtypes = {p.name: p.dtype for p in wanted if not p.hashing}
        ids = {p.name: np.arange(p.shape[0]) for p in wanted if p.sparse and not p.hashing}
        self._session.update(pulled := self.each_round.fetch(dtypes, ids))
        self._pulled = {name: array for name, array in pulled.items() if name in self._trained}
        self._has_frozen = True

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        pulls, scale = self._plan.tasks[task].pulls, self._plan.loss_scale
        rows = {n: Table(self._copies[n]).checked(ids[n]) for n in ids if n in self._copies}
        for name in filter(self._caches.__contains__, rows):
            self._renew(name, self._caches[name].missing(rows[name]))
        own = _among(pulls, self._copies) | ({scale: FP32} if scale else {})
        remote = self.each_step.fetch(_among(pulls, self._remote), _among(ids, self._remote))
        return self.server.pull(own, rows) | remote

    def push(self, push: Push) -> None:
        for name, tally in _among(push.tallies, self._caches).items():
            self._caches[name].count(self._caches[name].find(push.ids[name]), tally)
        self.server.receive(0, _part(push, self._copies))
        norms = self.server.measure([0]) if self._plan.tasks[push.task].norms else {}
        if self._remote:
            counters = {name: self._session.get(name) for name in self._plan.federation.counters}
            remote = _part(push, self._remote)._replace(counters=counters)
            norms = self.each_step.push_beside(remote, norms)
        self.server.apply([0], norms)

    def flush(self) -> None:
        self.each_step.flush()

    def offer(self) -> None:
        """Leaves on the servers how far the round has moved each averaged parameter."""
        push = Push({}, {}, tallies={})
        for parameter in self._averaged:
            self._add_movement(push, parameter)
        self.flush()
        self.each_round.push(push)
        self._pulled, self._caches = {}, {}

    def _add_movement(self, push: Push, parameter: Placement) -> None:
        name = parameter.name
        if parameter.hashing:
            cache = self._caches[name]
            push.ids[name], push.tallies[name] = cache.ids(), cache.tally()
            if name in self._trained:
                rows = self._hashed[name].read(push.ids[name])
                push.gradients[name] = rows - cache.state[: len(rows)]
        elif name in self._trained:
            moved = self._session.view(name) - self._pulled[name]
            if parameter.sparse:
                push.ids[name] = np.flatnonzero(moved.any(axis=1))
                moved = moved[push.ids[name]]
            push.gradients[name] = np.asarray(moved)

    def _renew(self, table: str, keys: Array) -> None:
        """Takes those rows from the servers. Their optimizer's state stays the client's own."""
        if len(keys):
            store = self._hashed[table]
            rows = self.each_round.fetch({table: store.table.dtype}, {table: keys})[table]
            store.load(keys, store.read_rows(keys) | {table: rows})
            self._caches[table].add(keys, rows, state=rows)


class Personalised(SyncClient):
    """Reads the servers' model, with one client's private parameters in it."""

    def __init__(
        self, plan: FederatedPlan, servers: Sequence[Handle[Server]], rank: int, own: Server
    ) -> None:
        super().__init__(plan, servers, rank)
        self._own, self._private = own, plan.federation.private

    def fetch(
        self,
        dtypes: Mapping[str, str],
        ids: Mapping[str, Array],
        scale: str | None = None,
        trains: bool = True,
    ) -> Tensors:
        shared = dtypes.keys() - self._private
        rows = {name: self._tables[name].checked(ids[name]) for name in ids.keys() - shared}
        own = self._own.pull(_among(dtypes, self._private), rows, trains)
        return super().fetch(_among(dtypes, shared), _among(ids, shared), scale, trains) | own


def _among(entries: Mapping[str, _Entry], names: Collection[str]) -> dict[str, _Entry]:
    return {name: entry for name, entry in entries.items() if name in names}


def _part(push: Push, names: Collection[str]) -> Push:
    return push._replace(
        gradients=_among(push.gradients, names),
        ids=_among(push.ids, names),
        tallies=_among(push.tallies, names),
    )
