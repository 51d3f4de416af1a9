"""Federated averaging: in each round some clients train for k steps, and the servers average them.

A step of the job is one step of each client of its round.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from ....data.position import Cursor
from ....errors import InputError, listed
from ....partition.federated.federated_split import FederatedSplit
from ....partition.placement import hash_tables_of
from ...hosts.host import Call, Handle, LostError, ask_all
from ...job import Batches, Job, StartingState, Step, Workload, describe_split
from ...roles.split_roles import stats_details
from ...roles.trainer import TurnResult
from ..strategy import Deployment, IsStopping, Summary
from .federated_client import AveragingServer, FederatedClient
from .federation import Federation


class Participation(NamedTuple):
    """Who is drawn for a round, and whose private parameters are saved: by default the first's."""

    seed: int
    clients_per_round: int
    saved_client: int | None = None

    def checked(self, clients: int) -> "Participation":
        if self.clients_per_round > clients or (self.saved_client or 0) >= clients:
            flag = "--clients-per-round" if self.clients_per_round > clients else "--client"
            cause = f"{flag} is too large for the {clients} clients of this split."
            raise InputError(
                cause, "Clients are counted from 0, and --trainers gives their number."
            )
        return self


def describe_federation(split: FederatedSplit, device: str) -> Job:
    job, plan = describe_split(split, device), split.plan
    # A private table has no shards on the servers, so the clients' copy describes it.
    copies = {copy.name: copy for copy in plan.federation.local}
    tables = [p if p.shards else copies[p.name] for p in hash_tables_of(plan.parameters)]
    tensors = replace(job.tensors, hash_tables=tables, private=plan.federation.private)
    return replace(job, tensors=tensors, lockstep=True, round_steps=plan.k_steps)


def drawn(seed: int, step: int, clients: int) -> list[int]:
    """All the clients, in the order in which the round that begins after `step` asks them."""
    return [int(rank) for rank in np.random.default_rng((seed, step)).permutation(clients)]


def round_end(step: int, length: int, last: int | None) -> int:
    """Of the round that `step` begins or lies in, for a job that stops at `last`."""
    end = step - step % length + length
    return end if last is None else min(end, last)


class Round:
    """A client that leaves before its first step is replaced by the next that was drawn."""

    def __init__(self, step: int, candidates: list[int], size: int) -> None:
        self._first, self._spare = step, candidates[size:]
        # The step that each member has reached.
        self.reached = dict.fromkeys(sorted(candidates[:size]), step)
        self.left: set[int] = set()
        self._steps: dict[int, list[Step]] = defaultdict(list)

    def add(self, rank: int, steps: list[Step]) -> None:
        for step in steps:
            self.reached[rank] += 1
            self._steps[self.reached[rank]].append(step)

    def leave(self, rank: int) -> int | None:
        """Returns the client that takes its place, if one does."""
        self.left.add(rank)
        if self.reached[rank] > self._first or not self._spare:
            return None
        other = self._spare.pop(0)
        self.reached[other] = self._first
        return other

    def finished_steps(self, running: Collection[int]) -> Iterator[list[Step]]:
        """Hands out each step once, when none of the `running` clients can add to it."""
        slowest = min((self.reached[rank] for rank in running), default=float("inf"))
        for number in sorted(number for number in self._steps if number <= slowest):
            yield sorted(self._steps.pop(number), key=lambda step: step.rank)


class FederatedAveraging:
    def __init__(
        self,
        deployment: Deployment[FederatedSplit],
        workload: Workload,
        start: StartingState,
        participation: Participation,
    ) -> None:
        self._job, self._participation = deployment.job, participation
        self.roles = Federation(deployment, workload, start, participation.saved_client)
        self._host, count = self.roles.host, len(self._job.trainers)
        self._reached, self._rounds = workload.first, 0
        self._round: Round | None = None
        self._out_of_data: set[int] = set()
        self._cursors = [workload.batches(rank, count).cursor for rank in range(count)]

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        length = self._job.round_steps or 1
        while self._reached != until and (current := self._round or self._new_round()):
            self._round, end = current, round_end(self._reached, length, None)
            yield from self._train(current, round_end(self._reached, length, until), is_stopping)
            self._reached = max(current.reached.values())
            if self._reached == end or current.left >= current.reached.keys():
                self.settle()
            if is_stopping():
                break

    def settle(self) -> None:
        """Ends the round, with the clients that are still there."""
        if self._round is None:
            return
        members = {r: c for r, c in self.roles.clients().items() if r in self._round.reached}
        self._round = None
        ends = self.roles.answers(
            {r: c.call(FederatedClient.end_round) for r, c in members.items()}
        )
        for rank, end in ends.items():
            self._cursors[rank] = end.cursor
        if samples := {rank: end.samples for rank, end in ends.items() if end.samples}:
            servers = cast(Sequence[Handle[AveragingServer]], self.roles.servers.handles)
            ask_all(self._host, servers, AveragingServer.average, samples)
            self.roles.active.update(samples)
            self._rounds += 1

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        return self.roles.evaluate(data)

    def cursors(self) -> list[Cursor]:
        """As of each client's last round that was averaged."""
        return self._cursors

    def summary(self) -> Summary:
        details = stats_details("federated", list(self.roles.ask(FederatedClient.stats).values()))
        lost, client = self._host.lost, self.roles.client()
        dropped = sorted(map(self._job.trainers.index, lost))
        details.update({"rounds": self._rounds, "dropped": dropped, "client": client})
        warnings = [
            f"{why} The rounds went on without it, and its share of the data was left out"
            for why in lost.values()
        ]
        if client is None:
            return Summary(details, warnings=warnings)
        private = listed(self._job.tensors.private)
        note = f"--save has the private {private} of client {client}; --client chooses another"
        return Summary(details, [note], warnings)

    def _new_round(self) -> Round | None:
        seed, size, _ = self._participation
        able = self.roles.clients().keys() - self._out_of_data
        candidates = [r for r in drawn(seed, self._reached, len(self._job.trainers)) if r in able]
        return Round(self._reached, candidates, size) if candidates else None

    def _train(self, current: Round, stop: int, is_stopping: IsStopping) -> Iterator[list[Step]]:
        running: dict[Call[TurnResult[Step]], int] = {}

        def give_turn(rank: int) -> None:
            client, seconds = self.roles.handles[rank], self._host.turn_seconds
            running[client.call(FederatedClient.train, current.reached[rank], stop, seconds)] = rank

        for rank in [rank for rank in current.reached if rank not in current.left]:
            give_turn(rank)
        while running:
            call = self._host.first(list(running))
            rank = running.pop(call)
            try:
                turn = call.result()
            except LostError as lost:
                self._host.forgive(lost)
                turn = TurnResult([], has_more=False)
            current.add(rank, turn.reports)
            if not turn.has_more and current.reached[rank] < stop:
                self._out_of_data.add(rank)
                if (other := current.leave(rank)) is not None:
                    give_turn(other)
            elif turn.has_more and not is_stopping():
                give_turn(rank)
            yield from current.finished_steps(running.values())
