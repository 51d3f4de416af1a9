"""A trainer's side of the exchange: cuts pulls and pushes into shards, and joins the answers."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32
from ...partition.plan import SplitPlan
from ...tables.table import Push, Route, Tensors, tables_of
from ..hosts.host import Handle
from .pushes import narrowed_push
from .server import Request, Server


def summed(parts: Sequence[Tensors]) -> Tensors:
    totals: Tensors = {}
    for name, part in (item for answer in parts for item in answer.items()):
        totals[name] = totals[name] + part if name in totals else part
    return totals


def message_bytes(messages: Iterable[Tensors]) -> int:
    return sum(array.nbytes for tensors in messages for array in tensors.values())


class SyncClient:
    """A push waits on the servers until they are told to apply it."""

    def __init__(self, plan: SplitPlan, servers: Sequence[Handle[Server]], rank: int) -> None:
        # Of tensors and ids.
        self.pulled_bytes = self.pushed_bytes = 0
        self._plan, self._servers, self._rank = plan, servers, rank
        self._tables, self._shards = tables_of(plan), {p.name: p.shards for p in plan.parameters}
        self._wires = {p.name: str(p.wire) for p in plan.parameters if p.wire}
        # What goes out with the next message to each server.
        self._outbox = [Request(rank) for _ in servers]
        self._routed: dict[str, tuple[Array, list[Route]]] = {}

    def pull(self, ids: Mapping[str, Array], task: int = 0) -> Tensors:
        """Also the task's dense parameters, and the loss scale."""
        return self.fetch(self._plan.tasks[task].pulls, ids, self._plan.loss_scale)

    def push(self, push: Push) -> None:
        self._post(push)
        self.flush()

    def flush(self) -> None:
        self._exchange()

    def fetch(
        self,
        dtypes: Mapping[str, str],
        ids: Mapping[str, Array],
        scale: str | None = None,
        trains: bool = True,
    ) -> Tensors:
        for request in self._outbox:
            request.trains = trains
        routes = {name: self._routes(name, own) for name, own in ids.items()}
        wires = self._wires if trains else {}
        for name, dtype in dtypes.items():
            for shard in self._shards[name]:
                self._outbox[shard.server].dtypes[name] = wires.get(name, dtype)
            for route in routes.get(name, ()):
                self._outbox[route.server].rows[name] = route.rows
        if scale:
            self._outbox[0].dtypes[scale] = FP32
        answers = self._exchange()
        pulled = {scale: answers[0][scale]} if scale else {}
        for name, dtype in dtypes.items():
            if name in ids:
                pulled[name] = self._tables[name].zeros(len(ids[name]), dtype)
                for route in routes[name]:
                    pulled[name][route.places] = answers[route.server][name]
            else:
                parts = [answers[shard.server][name] for shard in self._shards[name]]
                whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
                pulled[name] = whole.astype(numpy_dtype(dtype), copy=False)
        self.pulled_bytes += message_bytes(answers) + sum(
            r.rows.nbytes for own in routes.values() for r in own
        )
        return pulled

    def _post(self, push: Push) -> None:
        """Every server gets a part, if only an empty one, so that all count the same updates."""
        push = narrowed_push(push, self._wires)
        parts = [push._replace(gradients={}, ids={}, tallies={}) for _ in self._servers]
        for name, ids in push.ids.items():
            for server, places, rows in self._routes(name, ids):
                own = parts[server]
                own.ids[name] = rows
                for whole, cut in ((push.gradients, own.gradients), (push.tallies, own.tallies)):
                    if name in whole:
                        cut[name] = whole[name].take(places, axis=0)
        for name, gradient in push.gradients.items():
            if name not in push.ids:
                for shard in (shards := self._shards[name]):
                    part = gradient[shard.rows] if len(shards) > 1 else gradient
                    parts[shard.server].gradients[name] = part
        self.pushed_bytes += message_bytes(
            t for own in parts for t in (own.gradients, own.ids, own.tallies)
        )
        for request, own in zip(self._outbox, parts, strict=True):
            request.push = own

    def _routes(self, table: str, ids: Array) -> list[Route]:
        """A push is of the ids that were pulled last."""
        if table not in self._routed or self._routed[table][0] is not ids:
            self._routed[table] = ids, self._tables[table].routes(ids)
        return self._routed[table][1]

    def _exchange(self) -> list[Tensors]:
        requests, self._outbox = self._outbox, [Request(self._rank) for _ in self._servers]
        pairs = zip(self._servers, requests, strict=True)
        calls = [None if r.is_empty else server.call(Server.serve, r) for server, r in pairs]
        return [call.result() if call else {} for call in calls]


class AsyncClient(SyncClient):
    """A push is applied on arrival. It travels with the next pull, which halves the messages."""

    def push(self, push: Push) -> None:
        self.push_beside(push, {})

    def push_beside(self, push: Push, norms: Tensors) -> Tensors:
        """`norms` are the parts of the gradients that are not pushed. Returns the whole ones."""
        self._post(push)
        if self._plan.mode != "geo" and self._plan.tasks[push.task].norms:
            for request in self._outbox:
                request.measures = True
            norms = summed([norms, *self._exchange()])
        for request in self._outbox:
            request.norms = norms
        return norms
