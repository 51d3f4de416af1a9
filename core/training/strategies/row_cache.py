"""`--cache-rows`: a trainer keeps the rows in use with their optimizer state, and updates them.

The servers go on counting steps for those tables, on pushes of no rows.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...partition.plan import SplitPlan
from ...tables.lookups import Needs
from ...tables.table import Push, RowCache, Tensors
from ..hosts.host import Call, Handle
from ..roles.client import AsyncClient, message_bytes
from ..roles.role_state import Store
from ..roles.server import Server
from .lookahead import Lookahead

# A row's worth is the number of steps that used it, halved this often.
_USES, _HALF_LIFE = "@uses", 256
_CHANGED = "@changed"
# Shares of the cache. Evicting rebuilds its index, and an early row takes a useful one's place.
_LEAST_EVICTED, _MOST_EARLY = 1 / 16, 1 / 4


class CacheClient(AsyncClient):
    """Rows come and go just after a pull, when the servers have made as many updates as it has."""

    def __init__(
        self,
        plan: SplitPlan,
        servers: Sequence[Handle[Server]],
        rank: int,
        store: Store,
        ahead: Lookahead,
    ) -> None:
        super().__init__(plan, servers, rank)
        assert plan.cache
        self._limits, self._ahead = plan.cache, ahead
        self._session, self._local = store.session, Server(plan, store)
        # The rate and the counters, which each step takes from server 0.
        self._numbers = {name: str(value.dtype) for name, value in store.stored.items()}
        self._arriving: list[tuple[str, Array, Call[Tensors]]] = []
        self._leaving: list[Call[None]] = []
        self._slots: Tensors = {}
        self.needed_rows = self.fetched_rows = 0
        self._forget()

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        pulls, caches = self._plan.tasks[task].pulls, self._limits.tables
        self._outbox[0].dtypes |= self._numbers
        pulled = self.fetch(
            {name: dtype for name, dtype in pulls.items() if name not in caches},
            {name: own for name, own in ids.items() if name not in caches},
            self._plan.loss_scale,
        )
        window = self._ahead.needs()
        if staleness := self._limits.staleness:
            if self._ahead.taken >= self._first + staleness:
                self._write_back()
                self._forget(self._ahead.taken)
            window = window[: self._first + staleness - self._ahead.taken]
        self._prepare(window)
        self._slots = {name: self._caches[name].find(ids[name]) for name in caches if name in ids}
        for name, slots in self._slots.items():
            cache = self._caches[name]
            pulled[name] = cache.rows[slots].astype(numpy_dtype(pulls[name]), copy=False)
            cache[_USES][slots] += 1
            if not self._ahead.taken % _HALF_LIFE:
                cache[_USES][:] /= 2
            self.needed_rows += len(slots)
        return pulled

    def push(self, push: Push) -> None:
        self._receive()
        for name, slots in self._slots.items():
            self._caches[name][_CHANGED][slots] |= name in push.ids
            if name in push.tallies:
                self._caches[name].count(slots, push.tallies[name])
        gradients = {name: push.gradients[name] for name in self._slots if name in push.gradients}
        lent, rows = self._lend(gradients, push.task)
        self._local.receive(0, push._replace(gradients=gradients, ids=rows, tallies={}))
        measures = lent and self._plan.tasks[push.task].norms
        gradients, ids, tallies = (
            {name: own[:0] if name in self._slots else own for name, own in tensors.items()}
            for tensors in (push.gradients, push.ids, push.tallies)
        )
        rest = push._replace(gradients=gradients, ids=ids, tallies=tallies)
        norms = self.push_beside(rest, self._local.measure([0]) if measures else {})
        if lent:
            self._local.apply([0], norms)
        for name, slots in lent.items():
            self._caches[name][_CHANGED][slots] = True
            for tensor, column in self._columns(name).items():
                column[slots] = self._session.view(tensor)[: len(slots)]

    def flush(self) -> None:
        super().flush()
        self._write_back()
        if self._limits.staleness:
            self._forget(self._ahead.taken + 1)

    def _exchange(self) -> list[Tensors]:
        answers = super()._exchange()
        self._session.update({n: own for n, own in answers[0].items() if n in self._numbers})
        return answers

    def _lend(self, gradients: Tensors, task: int) -> tuple[Tensors, Tensors]:
        """Gives the update its rows. Returns their slots, and where the pushed ones are in them."""
        lent, rows = {}, {}
        for name in gradients:
            slots = self._slots[name]
            if name in self._plan.tasks[task].by_row:
                lent[name], rows[name] = slots, np.arange(len(slots))
            else:
                lent[name], rows[name] = np.arange(len(self._caches[name].rows)), slots
            for tensor, column in self._columns(name).items():
                own = column.take(lent[name], axis=0)
                self._session.set(tensor, own if len(own) else np.pad(own, ((0, 1), (0, 0))))
        return lent, rows

    def _prepare(self, window: list[list[Needs]]) -> None:
        """Has this step's rows at hand, and those of the next steps on their way."""
        self._receive()
        caches, most = self._caches, self._limits.rows
        wanted = self._ids(window[0])
        is_late = _count(self._missing(wanted)) > 0
        is_short = any(_count(self._missing(self._ids(needs))) for needs in window[1:2])
        if not (is_late or is_short or self._held() > most):
            return
        for needs in window[1:]:
            more = {name: np.union1d(wanted[name], own) for name, own in self._ids(needs).items()}
            if _count(more) > most or _count(self._missing(more)) > _MOST_EARLY * most:
                break
            wanted = more
        missing = self._missing(wanted)
        if (excess := self._held() + _count(missing) - most) > 0:
            self._evict(max(excess, int(_LEAST_EVICTED * most)), wanted)
        for name in caches:
            self._order(name, missing[name])
        if is_late:
            self._receive()

    def _ids(self, tasks: list[Needs]) -> Tensors:
        found: Tensors = {name: np.zeros(0, np.int64) for name in self._caches}
        for name, own in (item for needs in tasks for item in needs.ids.items()):
            if name in found:
                found[name] = np.union1d(found[name], own) if len(found[name]) else own
        return found

    def _missing(self, ids: Tensors) -> Tensors:
        return {name: self._caches[name].missing(own) for name, own in ids.items()}

    def _held(self) -> int:
        return sum(len(cache.rows) for cache in self._caches.values())

    def _order(self, name: str, ids: Array) -> None:
        for server, places, rows in self._tables[name].routes(ids):
            if len(rows):
                call = self._servers[server].call(Server.read_rows, name, rows)
                self._arriving.append((name, ids[places], call))
                self.pulled_bytes += rows.nbytes
        self.fetched_rows += len(ids)

    def _receive(self) -> None:
        while self._leaving:
            self._leaving.pop().result()
        while self._arriving:
            name, ids, call = self._arriving.pop(0)
            tensors = call.result()
            self.pulled_bytes += message_bytes([tensors])
            state = {tensor: own for tensor, own in tensors.items() if tensor != name}
            # With other trainers, what goes back is how far a row has moved from this copy.
            pulled = tensors[name] if self._limits.staleness else None
            self._caches[name].add(ids, tensors[name], pulled, state)

    def _evict(self, count: int, kept: Tensors) -> None:
        worths = []
        for name, cache in self._caches.items():
            worths.append(worth := cache[_USES].copy())
            worth[(slots := cache.find(kept[name]))[slots >= 0]] = np.inf
        joined, start = np.concatenate(worths), 0
        going = np.argsort(joined, kind="stable")[:count]
        going = going[np.isfinite(joined[going])]
        for name, worth in zip(self._caches, worths, strict=True):
            if len(slots := going[(going >= start) & (going < start + len(worth))] - start):
                self._give_back(name, slots)
                self._caches[name].remove(slots)
            start += len(worth)

    def _write_back(self) -> None:
        self._receive()
        for name, cache in self._caches.items():
            self._give_back(name, np.arange(len(cache.rows)))
        self._receive()

    def _give_back(self, name: str, slots: Array) -> None:
        cache, table, adds = self._caches[name], self._tables[name], bool(self._limits.staleness)
        slots = slots[cache[_CHANGED][slots]]
        for server, places, rows in table.routes(cache.ids()[slots]):
            if not len(own := slots[places]):
                continue
            tensors = {tensor: column[own] for tensor, column in self._columns(name).items()}
            if adds:
                tensors[name] -= cache.state[own]
            tally = cache.tally()[own] if table.placement.hashing else None
            call = self._servers[server].call(Server.write_rows, name, rows, tensors, tally, adds)
            self._leaving.append(call)
            self.pushed_bytes += message_bytes([tensors]) + rows.nbytes
            if tally is not None:
                self.pushed_bytes += tally.nbytes
                cache.tally()[own] = 0
        cache[_CHANGED][slots] = False

    def _columns(self, name: str) -> Tensors:
        cache, state = self._caches[name], self._tables[name].placement.state
        return {name: cache.rows, **{tensor: cache[tensor] for tensor in state}}

    def _forget(self, first: int = 1) -> None:
        """`first` is the number of the first batch that the new rows will serve."""
        self._first, self._caches = first, dict[str, RowCache]()
        for name in self._limits.tables:
            table = self._tables[name]
            blank = dict.fromkeys(table.placement.state, table.zeros(0))
            marks: Tensors = {_USES: np.zeros(0, np.float32), _CHANGED: np.zeros(0, bool)}
            self._caches[name] = RowCache(table, blank | marks)


def _count(ids: Tensors) -> int:
    return sum(map(len, ids.values()))
