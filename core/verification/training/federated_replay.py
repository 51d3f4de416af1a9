"""Has the original repeat each client's step from that client's own state, and averages those."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import chain
from statistics import fmean
from typing import cast

import numpy as np

from ...data.batches import Batch
from ...formats.tensors import Array
from ...partition.placement import Placement, hash_tables_of
from ...passes.schedule import COUNTER
from ...tables.hash_shard import HashShard
from ...tables.sharded import ShardedTable
from ...tables.table import Tensors
from ...training.gradients import aligned
from ...training.hosts.host import Answer, Handle
from ...training.job import Step
from ...training.strategies.federated.federated_client import FederatedClient
from ...training.strategies.federated.federation import Federation
from .as_arrays import AsArrays
from .replay import ReadableRoles, Replay, Subject, TrainingTrial


class FederatedReplay(Replay):
    def __init__(
        self, subject: Subject, roles: ReadableRoles, trial: TrainingTrial, batches: Iterator[Batch]
    ) -> None:
        assert isinstance(roles, Federation)
        self._plan, self._clients = roles.plan, list(roles.clients().values())
        self._averaged = {parameter.name for parameter in self._plan.averaged}
        # What each client keeps from round to round.
        self._own: list[Tensors] = []
        super().__init__(subject, roles, trial, batches)

    @cached_property
    def _own_tables(self) -> list[AsArrays]:
        copies = hash_tables_of(self._plan.federation.local)
        return [
            self._tables.held_by(
                [ShardedTable(c, partial(_on_client, client, c.name)) for c in copies]
            )
            for client in self._clients
        ]

    def _kept(self, tables: list[Placement]) -> list[Placement]:
        copies = {copy.name: copy for copy in self._plan.federation.local}
        return [copies.get(table.name, table) for table in tables]

    def _read_state(self) -> Iterator[tuple[str, Array]]:
        self._own = [
            client.call(FederatedClient.kept_tensors).result()
            | {name: array for name, array in tables.state() if name not in self._averaged}
            for client, tables in zip(self._clients, self._own_tables, strict=True)
        ]
        return chain(super()._read_state(), self._own[0].items())

    def follow(self, number: int, steps: list[Step], batches: list[Batch]) -> None:
        shared = {n: deviation for n, deviation in self._counted.items() if n not in self._own[0]}
        state = dict(self._state)
        before = self._own
        ends = list[Tensors]()
        losses = []
        for step, batch, own in zip(map(self._tables.step, steps), batches, before, strict=True):
            end = state | own
            if not step.skipped:
                losses.append((self._repeat(number, step, batch, end), step.loss))
                end = {name: self._reference.get(name) for name in self._counted}
            ends.append(end)
            # The clients take turns, so each finds the remote tables as the last one left them.
            state |= {name: end[name] for name in shared.keys() - self._averaged}
        if losses:
            self.found.losses.append((fmean(a for a, _ in losses), fmean(b for _, b in losses)))
            samples = [0 if step.skipped else step.samples for step in steps]
            for name in shared.keys() & self._averaged:
                mean = np.average([end[name] for end in ends], axis=0, weights=samples)
                state[name] = np.asarray(mean, state[name].dtype)
        else:
            self.found.skipped += 1
        self._catch_up(shared, state.__getitem__)
        for old, end, new, tables in zip(before, ends, self._own, self._own_tables, strict=True):
            for name in self._counted.keys() & new.keys():
                judged = tables.judged.get(name, ...)
                self._counted[name].add_change(*(own[name][judged] for own in (old, end, new)))

    def _repeat(self, number: int, step: Step, batch: Batch, before: Tensors) -> float:
        """Returns the original's loss."""
        reference, found, rates = self._reference, self.found, self._rates
        if schedule := self._schedule:
            done = int(before[COUNTER].item())
            rates = {n: np.full_like(r, schedule.rate(r.item(), done)) for n, r in rates.items()}
        reference.load({n: array for n, array in before.items() if n in reference.stored} | rates)
        reference.session.seed(
            self._subject.job.seeding(0).step(number, step.rank, self._subject.task)
        )
        repeated = reference.step_with(self._tables.feeds(batch), step.gradients)
        for name in filter(step.gradients.__contains__, repeated.gradients):
            found.gradients[name].add(*aligned(repeated.gradients[name], step.gradients[name]))
        return repeated.loss


def _on_client(
    client: Handle[FederatedClient], table: str, server: int, action: Callable[[HashShard], Answer]
) -> Answer:
    return cast(Answer, client.call(FederatedClient.with_shard, table, action, True).result())
