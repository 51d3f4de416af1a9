"""`--cache-rows`: a trainer keeps the rows in use with their optimizer state, and updates them.

It reads some batches ahead, so that the rows of the next steps are on their way while it works.
The servers go on counting steps for the cached tables, on pushes of no rows.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np

from ...data.batches import Batch
from ...data.position import Cursor, Reading
from ...errors import AmpifyError
from ...formats.arrays import Lod
from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32
from ...partition.plan import LOCAL
from ...partition.split import Split
from ...tables.lookups import Needs
from ...tables.replica import Replica
from ...tables.table import Tensors, tables_of
from ..hosts.host import Call, Handle, ask_all
from ..job import StartingState, Workload
from ..roles.client import AsyncClient, Traffic, bytes_of
from ..roles.pushes import Push
from ..roles.server import Server
from ..roles.trainer import Trainer, WorkerSetup
from ..roles.updater import Updater
from .on_servers import AsyncStrategy
from .strategy import Deployment, Summary

_STEPS_AHEAD = 8
# The rows that were used least are evicted, and each count of uses is halved this often.
_HALF_LIFE = 256
# Shares of the cache. Evicting rebuilds its index, and an early row takes a useful one's place.
_LEAST_EVICTED, _MOST_EARLY = 1 / 16, 1 / 4


class CacheStrategy(AsyncStrategy):
    """Also for a lone trainer in sync mode, since it tells the servers itself when to update."""

    def __init__(
        self, deployment: Deployment[Split], workload: Workload, start: StartingState
    ) -> None:
        super().__init__(deployment, workload, start, CachingTrainer)

    def summary(self) -> Summary:
        trainers = cast(list[Handle[CachingTrainer]], self._trainers)
        needed, fetched = np.sum(ask_all(self._host, trainers, CachingTrainer.rows_moved), axis=0)
        details = self.roles.details()
        details["cache_hit_rate"] = float(max(1 - fetched / needed, 0)) if needed else 0.0
        return Summary(details)


class CachingTrainer(Trainer):
    def __init__(self, setup: WorkerSetup) -> None:
        traffic = Traffic()
        self._cache = RowCache(setup, traffic)
        super().__init__(setup, self._cache, traffic)
        self._batches = self._ahead = Lookahead(self._batches, self._needs_of_all_tasks)

    def rows_moved(self) -> tuple[int, int]:
        """How many rows of the cached tables its steps needed, and how many it fetched."""
        return self._cache.needed_rows, self._cache.fetched_rows

    def _needs(self, task: int, batch: Batch) -> Needs:
        window = self._ahead.window()
        self._cache.expect(self._ahead.taken, window)
        return window[0][task]

    def _needs_of_all_tasks(self, batch: Batch) -> list[Needs]:
        return [lookups.needs(self._state.session, batch) for lookups in self._lookups]


class _ReadBatch(NamedTuple):
    batch: Batch
    cursor: Cursor
    needs: list[Needs]


class Lookahead(Reading):
    """Reads early. Its cursor, and a fault in the data, still come with the batch that is due."""

    def __init__(self, batches: Reading, needs_of: Callable[[Batch], list[Needs]]) -> None:
        super().__init__(batches.cursor, self._handed_out())
        self._batches, self._needs_of = batches, needs_of
        self._window: deque[_ReadBatch] = deque()
        self.taken = 0

    def window(self) -> list[list[Needs]]:
        """Each task's needs for the batch that was handed out last, and for those that follow."""
        return [read.needs for read in self._window]

    def _handed_out(self) -> Iterator[tuple[Batch | None, Cursor]]:
        fault = None
        try:
            for batch in self._batches:
                own = _copied(batch)  # a generator may fill the same arrays again
                self._window.append(_ReadBatch(own, self._batches.cursor, self._needs_of(own)))
                yield from self._down_to(_STEPS_AHEAD)
        except AmpifyError as error:
            fault = error
        yield from self._down_to(0)
        if fault:
            raise fault
        yield None, self._batches.cursor

    def _down_to(self, count: int) -> Iterator[tuple[Batch, Cursor]]:
        while len(self._window) > count:
            self.taken += 1
            yield self._window[0].batch, self._window[0].cursor
            self._window.popleft()


class RowCache:
    """A `ParameterClient` with a replica of each cached table.

    Rows come and go just after a pull, when the servers have made as many updates as it has.
    """

    def __init__(self, setup: WorkerSetup, traffic: Traffic) -> None:
        plan = setup.plan
        assert plan.cache
        self._plan, self._limits, self._traffic = plan, plan.cache, traffic
        self._servers = setup.servers
        self._client = AsyncClient(plan, setup.servers, setup.rank, traffic)
        self._local = setup.local_state()
        self._updater = Updater(plan, self._local, LOCAL)
        # The learning rate and the update's counters, which each step takes from server 0.
        self._numbers = {name: str(value.dtype) for name, value in self._local.stored.items()}
        self._arriving: list[tuple[str, Array, Call[Tensors]]] = []
        self._leaving: list[Call[None]] = []
        self._batch_number, self._window = 0, list[list[Needs]]()
        self.needed_rows = self.fetched_rows = 0
        self._empty(first_batch=1)

    def expect(self, batch_number: int, window: list[list[Needs]]) -> None:
        """The next pull is for that batch. `window` has its needs, and those of the next."""
        self._batch_number, self._window = batch_number, window

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        pulls, cached = self._plan.tasks[task].pulls, self._limits.tables
        dtypes = {name: dtype for name, dtype in pulls.items() if name not in cached}
        if scale := self._plan.loss_scale:
            dtypes[scale] = FP32
        uncached_ids = {name: own for name, own in ids.items() if name not in cached}
        fetched = self._client.fetch(self._numbers | dtypes, uncached_ids)
        self._local.load(fetched)
        self._prepare(self._usable_window())
        pulled = {name: fetched[name] for name in dtypes}
        for name in ids.keys() & cached:
            rows = self._replicas[name].pull(ids[name])
            pulled[name] = rows.astype(numpy_dtype(pulls[name]), copy=False)
            self.needed_rows += len(rows)
            if self._batch_number % _HALF_LIFE == 0:
                self._replicas[name].halve_uses()
        return pulled

    def push(self, push: Push) -> None:
        self._receive()
        own = push.only(self._replicas)
        gradients, ids, tallies = (
            {name: rows[:0] if name in self._replicas else rows for name, rows in tensors.items()}
            for tensors in (push.gradients, push.ids, push.tallies)
        )
        rest = push._replace(gradients=gradients, ids=ids, tallies=tallies)
        norms = self._client.push_part(rest, self._updater.measure([own]))
        self._updater.apply([own], norms)

    def flush(self) -> None:
        self._client.flush()
        self._write_back()
        if self._limits.staleness:
            self._empty(self._batch_number + 1)

    def _usable_window(self) -> list[list[Needs]]:
        """With other trainers, all rows go back after `staleness` steps, and none is read early."""
        if not (staleness := self._limits.staleness):
            return self._window
        if self._batch_number >= self._first_batch + staleness:
            self._write_back()
            self._empty(self._batch_number)
        return self._window[: self._first_batch + staleness - self._batch_number]

    def _prepare(self, window: list[list[Needs]]) -> None:
        """Has this step's rows at hand, and those of the next steps on their way."""
        self._receive()
        capacity, wanted = self._limits.rows, self._ids(window[0])
        lacks_now = _count(self._missing(wanted)) > 0
        lacks_next = len(window) > 1 and _count(self._missing(self._ids(window[1]))) > 0
        if not (lacks_now or lacks_next or self._held() > capacity):
            return
        for needs in window[1:]:
            more = {name: np.union1d(wanted[name], own) for name, own in self._ids(needs).items()}
            if _count(more) > capacity or _count(self._missing(more)) > _MOST_EARLY * capacity:
                break
            wanted = more
        missing = self._missing(wanted)
        if (excess := self._held() + _count(missing) - capacity) > 0:
            self._evict(max(excess, int(_LEAST_EVICTED * capacity)), spared=wanted)
        for name, ids in missing.items():
            self._request(name, ids)
        if lacks_now:
            self._receive()

    def _ids(self, tasks: list[Needs]) -> Tensors:
        """The ids that one batch needs of each cached table."""
        found: Tensors = {name: np.zeros(0, np.int64) for name in self._replicas}
        for name, own in (item for needs in tasks for item in needs.ids.items()):
            if name in found:
                found[name] = np.union1d(found[name], own) if len(found[name]) else own
        return found

    def _missing(self, ids: Tensors) -> Tensors:
        return {name: self._replicas[name].missing(own) for name, own in ids.items()}

    def _held(self) -> int:
        return sum(map(len, self._replicas.values()))

    def _request(self, name: str, ids: Array) -> None:
        for server, places, rows in self._replicas[name].table.routes(ids):
            if len(rows):
                call = self._servers[server].call(Server.read_rows, name, rows)
                self._arriving.append((name, ids[places], call))
                self._traffic.pulled += rows.nbytes
        self.fetched_rows += len(ids)

    def _receive(self) -> None:
        """Waits for the rows that are on their way, in either direction."""
        while self._leaving:
            self._leaving.pop().result()
        while self._arriving:
            name, ids, call = self._arriving.pop(0)
            tensors = call.result()
            self._traffic.pulled += bytes_of(tensors.values())
            self._replicas[name].add(ids, tensors)

    def _evict(self, count: int, spared: Tensors) -> None:
        """The least used rows of all the tables together."""
        uses = [replica.uses(spared[name]) for name, replica in self._replicas.items()]
        joined = np.concatenate(uses)
        least = np.argsort(joined, kind="stable")[:count]
        least, start = least[np.isfinite(joined[least])], 0
        for replica, own in zip(self._replicas.values(), uses, strict=True):
            ids = replica.ids()[least[(least >= start) & (least < start + len(own))] - start]
            if len(ids):
                self._give_back(replica, ids)
                replica.remove(ids)
            start += len(own)

    def _write_back(self) -> None:
        self._receive()
        for replica in self._replicas.values():
            self._give_back(replica, None)
        self._receive()

    def _give_back(self, replica: Replica, ids: Array | None) -> None:
        changes, name = replica.take_changes(ids), replica.table.name
        is_delta = bool(self._limits.staleness)
        for server, places, rows in replica.table.routes(changes.ids):
            if len(rows):
                tensors = {tensor: values[places] for tensor, values in changes.tensors.items()}
                tally = None if changes.tally is None else changes.tally[places]
                call = self._servers[server].call(
                    Server.write_rows, name, rows, tensors, tally, is_delta
                )
                self._leaving.append(call)
                self._traffic.pushed += bytes_of([rows, *tensors.values()])
                if tally is not None:
                    self._traffic.pushed += tally.nbytes

    def _empty(self, first_batch: int) -> None:
        """`first_batch` is the number of the first that the new rows will serve."""
        tables = tables_of(self._plan.parameters)
        gives_deltas = bool(self._limits.staleness)
        self._first_batch = first_batch
        self._replicas = {
            name: Replica(tables[name], tables[name].placement.state, gives_deltas)
            for name in self._limits.tables
        }
        self._local.shards.update(self._replicas)


def _count(ids: Tensors) -> int:
    return sum(map(len, ids.values()))


def _copied(batch: Batch) -> Batch:
    return {
        name: own._replace(values=own.values.copy()) if isinstance(own, Lod) else own.copy()
        for name, own in batch.items()
    }
