"""A trainer's side of the exchange: cuts pulls and pushes into shards, and joins the answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32
from ...partition.plan import SplitPlan
from ...tables.table import Route, Tensors, tables_of
from ..hosts.host import Handle
from .pushes import Push, narrowed_push, summed_norms
from .server import Request, Server


class ParameterClient(Protocol):
    """A trainer's way to the parameters: on the servers, or in a copy that stands in for them."""

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        """Those rows of each table, the task's dense parameters and the loss scale.

        It changes nothing: a hash table counts and admits keys when they are pushed.
        """

    def push(self, push: Push) -> None: ...

    def flush(self) -> None:
        """Waits until the servers have all that was pushed."""


@dataclass
class Traffic:
    """The bytes of tensors and ids that have travelled between a trainer and the servers."""

    pulled: int = 0
    pushed: int = 0


def bytes_of(arrays: Iterable[Array]) -> int:
    return sum(array.nbytes for array in arrays)


class ServerClient:
    """A push waits on the servers until they are told to apply it."""

    def __init__(
        self, plan: SplitPlan, servers: Sequence[Handle[Server]], rank: int, traffic: Traffic
    ) -> None:
        self._plan, self._servers, self._rank, self._traffic = plan, servers, rank, traffic
        self._tables = tables_of(plan.parameters)
        self._shards = {p.name: p.shards for p in plan.parameters}
        self._wires = {p.name: str(p.wire) for p in plan.parameters if p.wire}
        # What goes out with the next message to each server.
        self._outbox = [Request(rank) for _ in servers]
        self._last_routes: dict[str, tuple[Array, list[Route]]] = {}

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        dtypes = dict(self._plan.tasks[task].pulls)
        if scale := self._plan.loss_scale:
            dtypes[scale] = FP32
        return self.fetch(dtypes, ids)

    def push(self, push: Push) -> None:
        self._enqueue(push)
        self.flush()

    def flush(self) -> None:
        self._exchange()

    def fetch(
        self, dtypes: Mapping[str, str], ids: Mapping[str, Array], trains: bool = True
    ) -> Tensors:
        """Those tensors, and of a table the rows of its `ids`.

        One that is no parameter, such as the loss scale, is taken from server 0.
        """
        routes = {name: self._routes(name, own) for name, own in ids.items()}
        homes = {n: [s.server for s in self._shards.get(n, ())] or [0] for n in dtypes}
        for request in self._outbox:
            request.trains = trains
        for name, dtype in dtypes.items():
            wire = self._wires.get(name, dtype) if trains else dtype
            for server in homes[name]:
                self._outbox[server].dtypes[name] = wire
            for route in routes.get(name, ()):
                self._outbox[route.server].rows[name] = route.rows
        answers, pulled = self._exchange(), {}
        for name, dtype in dtypes.items():
            if name in ids:
                pulled[name] = self._tables[name].zeros(len(ids[name]), dtype)
                for route in routes[name]:
                    pulled[name][route.places] = answers[route.server][name]
            else:
                parts = [answers[server][name] for server in homes[name]]
                whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
                pulled[name] = whole.astype(numpy_dtype(dtype), copy=False)
        self._traffic.pulled += sum(bytes_of(answer.values()) for answer in answers)
        self._traffic.pulled += bytes_of(route.rows for own in routes.values() for route in own)
        return pulled

    def _enqueue(self, push: Push) -> None:
        """Every server gets a part, if only an empty one, so that all count the same updates."""
        push = narrowed_push(push, self._wires)
        parts = [push.only(()) for _ in self._servers]
        for name, ids in push.ids.items():
            for server, places, rows in self._routes(name, ids):
                parts[server].ids[name] = rows
                if name in push.gradients:
                    parts[server].gradients[name] = push.gradients[name].take(places, axis=0)
                if name in push.tallies:
                    parts[server].tallies[name] = push.tallies[name].take(places, axis=0)
        for name, gradient in push.gradients.items():
            if name in push.ids:
                continue
            is_whole = len(self._shards[name]) == 1
            for shard in self._shards[name]:
                parts[shard.server].gradients[name] = gradient if is_whole else gradient[shard.rows]
        for request, part in zip(self._outbox, parts, strict=True):
            request.push = part
            for tensors in (part.gradients, part.ids, part.tallies):
                self._traffic.pushed += bytes_of(tensors.values())

    def _routes(self, table: str, ids: Array) -> list[Route]:
        """A push is mostly of the very ids that were pulled last, so their routes are kept."""
        if table not in self._last_routes or self._last_routes[table][0] is not ids:
            self._last_routes[table] = ids, self._tables[table].routes(ids)
        return self._last_routes[table][1]

    def _exchange(self) -> list[Tensors]:
        requests, self._outbox = self._outbox, [Request(self._rank) for _ in self._servers]
        calls = [
            None if request.is_empty else server.call(Server.serve, request)
            for server, request in zip(self._servers, requests, strict=True)
        ]
        return [call.result() if call else {} for call in calls]


class AsyncClient(ServerClient):
    """A push is applied on arrival. It travels with the next pull, which halves the messages."""

    def push(self, push: Push) -> None:
        self.push_part(push, {})

    def push_part(self, push: Push, other_norms: Tensors) -> Tensors:
        """Pushes some of a step's gradients, given the norms of the rest. Returns those of all."""
        self._enqueue(push)
        norms = other_norms
        if self._plan.tasks[push.task].norms:
            for request in self._outbox:
                request.measures = True
            norms = summed_norms([other_norms, *self._exchange()])
        for request in self._outbox:
            request.norms = norms
        return norms

    def push_delta(self, push: Push) -> None:
        """Has the servers add how far a trainer's own copy has moved, which no norm clips."""
        self._enqueue(push)
        for request in self._outbox:
            request.norms = {}
        self.flush()
