"""A trainer's side of the exchange: cuts pulls and pushes into shards, and joins the answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...formats.tensors import Array, numpy_dtype
from ...ir.dtypes import FP32
from ...partition.plan import Placement, SplitPlan
from .hosting import Role
from .server import Push, Tensors

Message = list[tuple[Any, ...]]


@dataclass
class Traffic:
    """The bytes of tensors and row numbers that one trainer has moved."""

    pulled: int = 0
    pushed: int = 0


def summed(parts: Sequence[Tensors]) -> Tensors:
    totals: Tensors = {}
    for name, part in (item for answer in parts for item in answer.items()):
        totals[name] = totals[name] + part if name in totals else part
    return totals


class Link:
    """For sync mode: a push waits on the servers until they are told to apply it."""

    def __init__(self, cluster: SplitPlan, servers: Sequence[Role], rank: int) -> None:
        self.traffic = Traffic()
        self._cluster, self._servers, self._rank = cluster, servers, rank
        self._placed = {parameter.name: parameter for parameter in cluster.parameters}
        # What goes out with the next message to each server.
        self._outbox: list[Message] = [[] for _ in servers]

    def pull(self, task: int, ids: Mapping[str, Array]) -> Tensors:
        """The task's dense parameters, those rows of its tables, and the loss scale."""
        return self.fetch(self._cluster.tasks[task].pulls, ids, self._cluster.loss_scale)

    def push(self, push: Push) -> None:
        self._post(push)
        self.flush()

    def flush(self) -> None:
        """Waits until the servers have all that was pushed."""
        self._exchange()

    def fetch(
        self, dtypes: Mapping[str, str], ids: Mapping[str, Array], scale: str | None = None
    ) -> Tensors:
        wanted: list[tuple[dict[str, str], Tensors]] = [({}, {}) for _ in self._servers]
        places = {name: _places(self._placed[name], ids[name]) for name in ids}
        for name, dtype in dtypes.items():
            shards = self._placed[name].shards
            for position, shard in enumerate(shards):
                wanted[shard.server][0][name] = dtype
                if name in ids:
                    wanted[shard.server][1][name] = ids[name][places[name][position]] // len(shards)
        if scale:
            wanted[0][0][scale] = FP32
        for message, request in zip(self._outbox, wanted, strict=True):
            message += [("pull", *request)] if request[0] else []
        answers = self._exchange()
        pulled = {scale: answers[0][scale]} if scale else {}
        for name, dtype in dtypes.items():
            parameter = self._placed[name]
            parts = [answers[shard.server][name] for shard in parameter.shards]
            if name in ids:
                pulled[name] = np.empty((len(ids[name]), parameter.shape[1]), numpy_dtype(dtype))
                for place, part in zip(places[name], parts, strict=True):
                    pulled[name][place] = part
            else:
                pulled[name] = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self.traffic.pulled += sum(array.nbytes for array in (*pulled.values(), *ids.values()))
        return pulled

    def _post(self, push: Push) -> None:
        """Every server gets a part, if only an empty one, so that all count the same updates."""
        parts = [push._replace(gradients={}, rows={}) for _ in self._servers]
        for name, gradient in push.gradients.items():
            parameter = self._placed[name]
            shards = parameter.shards
            if name in push.rows:
                ids = push.rows[name]
                for shard, place in zip(shards, _places(parameter, ids), strict=True):
                    parts[shard.server].gradients[name] = gradient.take(place, axis=0)
                    parts[shard.server].rows[name] = ids[place] // len(shards)
            else:
                for shard in shards:
                    part = gradient[shard.rows] if len(shards) > 1 else gradient
                    parts[shard.server].gradients[name] = part
        self.traffic.pushed += sum(
            a.nbytes for a in (*push.gradients.values(), *push.rows.values())
        )
        for message, own in zip(self._outbox, parts, strict=True):
            message.append(("receive", self._rank, own))

    def _exchange(self) -> list[Any]:
        messages, self._outbox = self._outbox, [[] for _ in self._servers]
        pairs = zip(self._servers, messages, strict=True)
        calls = [server.call("serve", *message) if message else None for server, message in pairs]
        return [call and call.result() for call in calls]


class AsyncLink(Link):
    """A push is applied on arrival. It travels with the next pull, which halves the messages."""

    def push(self, push: Push) -> None:
        self._post(push)
        norms: Tensors = {}
        if self._cluster.mode != "geo" and self._cluster.tasks[push.task].norms:
            for message in self._outbox:
                message.append(("measure", [self._rank]))
            norms = summed(self._exchange())
        for message in self._outbox:
            message.append(("apply", [self._rank], norms))


def _places(table: Placement, ids: Array) -> list[Array]:
    """Where in `ids` each shard's rows are."""
    homes = ids % len(table.shards)
    return [np.flatnonzero(homes == position) for position in range(len(table.shards))]
