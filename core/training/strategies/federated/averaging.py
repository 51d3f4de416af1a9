"""The roles of a federated split, stepped in rounds."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Concatenate, cast

from ....checkpoint.loading import Checkpoint
from ....checkpoint.parameter_files import mean_of_copies
from ....checkpoint.pieces import KeyedEntry, PieceEntry
from ....data.position import Mark
from ....errors import InputError, RunError, listed
from ....formats.tensors import Array
from ....partition.federated.federated_split import FederatedSplit
from ....partition.plan import TRAINER, server_role
from ....tables.hash_shard import HashStore
from ....tables.table import Tensors
from ...hosts.host import Answer, Arguments, Call, Handle, Host, Hosted, results
from ...job import Batches, LostError, Step, Workload
from ...options import TrainOptions
from ...result import Details
from ...roles.running import RayBackend
from ...roles.server import Server
from .averaging_server import AveragingServer
from .dropouts import ForgivingHost
from .federated_client import Client
from .rounds import Round, drawn


class FederatedBackend(RayBackend):
    """A step of the job is one step of each client of its round.

    To be verified, it has rounds of one step, in which all the clients take turns.
    """

    _split: FederatedSplit
    _servers: Sequence[Handle[AveragingServer]]
    _trainers: Sequence[Handle[Client]]

    def __init__(
        self, split: FederatedSplit, host: Host, options: TrainOptions, verified: int | None = None
    ) -> None:
        super().__init__(split, host, options.device, verified)
        self.plan = plan = split.plan
        self._options = options
        self._host = self._forgiving = ForgivingHost(host, self.trainers)
        self.private = plan.federation.private
        self.lockstep, self.round_steps = True, plan.k_steps if verified is None else 1
        self._size = options.clients_per_round or plan.federation.clients_per_round
        if verified is not None:
            self._size = plan.trainers
        self._plain = [p for p in self._plain if p.shards]
        self._cut = {name: p for name, p in self._cut.items() if p.shards}
        copies = {copy.name: copy for copy in plan.federation.local}
        self.hash_tables = [p if p.shards else copies[p.name] for p in self.hash_tables]
        if self._size > plan.trainers or (options.client or 0) >= plan.trainers:
            flag = "--clients-per-round" if self._size > plan.trainers else "--client"
            cause = f"{flag} is too large for the {plan.trainers} clients of this split."
            raise InputError(
                cause, "Clients are counted from 0, and --trainers gives their number."
            )
        self.notes, self.warnings = list[str](), list[str]()
        self._rounds = 0

    def start(
        self, workload: Workload, given: Mapping[str, Array], checkpoint: Checkpoint | None = None
    ) -> None:
        self._forgiving.lost.clear()
        self._round: Round | None = None
        # The clients whose data has ended, and those that have trained in this run.
        self._ended, self._active = set[int](), set[int]()
        count = len(self.trainers)
        self._marks = [workload.batches(rank, count).mark for rank in range(count)]
        self._kept = _client_files(checkpoint, count) if checkpoint else []
        super().start(workload, given, checkpoint)

    def _start_roles(
        self, workload: Workload
    ) -> tuple[Sequence[Handle[Server]], Sequence[Handle[Client]]]:
        servers = self._host.start(self._server_makers(workload, AveragingServer))
        keeps, plan = self._verified is not None, self._split.plan
        client = partial(Client, plan, self._files(TRAINER), workload, self._device, keeps)
        return servers, self._host.start(
            {n: partial(client, r) for r, n in enumerate(self.trainers)}
        )

    def run(self, until: int | None) -> Iterator[list[Step]]:
        length = self.round_steps or 1
        while self._done != until and (current := self._round or self._new_round()):
            self._round, end = current, self._done - self._done % length + length
            stop = end if until is None else min(end, until)
            steps = self._train(current, stop)
            if self._verified is None:
                yield from steps
            # `verify` is given its step once that has been averaged.
            held = list(steps)
            self._done = max(current.reached.values())
            if self._done == end or current.left >= current.reached.keys():
                self.settle()
            yield from held
            if self.is_stopping:
                break

    def _new_round(self) -> Round | None:
        order, clients = drawn(self._options.seed, self._done, len(self.trainers)), self.clients()
        candidates = [rank for rank in order if rank in clients and rank not in self._ended]
        return Round(self._done, candidates, self._size) if candidates else None

    def _train(self, current: Round, stop: int) -> Iterator[list[Step]]:
        running: dict[Call[tuple[list[Step], bool]], int] = {}

        def ask(rank: int) -> None:
            turn = current.reached[rank], stop, self._host.turn_seconds
            running[self._trainers[rank].call(Client.train, *turn)] = rank

        for rank in [rank for rank in current.reached if rank not in current.left]:
            ask(rank)
        while running:
            rank = running.pop(call := self._host.first(list(running)))
            try:
                steps, has_more = call.result()
            except LostError as lost:
                self._forgiving.forgive(lost)
                steps, has_more = [], False
            current.add(rank, steps)
            if not has_more and current.reached[rank] < stop:
                self._ended.add(rank)
                if (other := current.leave(rank)) is not None:
                    ask(other)
            elif has_more and not self.is_stopping:
                ask(rank)
            yield from current.finished_steps(running.values())

    def settle(self) -> None:
        """Ends the round, with the clients that are still there."""
        if self._round is None:
            return
        members, self._round = self._round.reached, None
        offers = self._ask({r: c for r, c in self.clients().items() if r in members}, Client.offer)
        for rank, offer in offers.items():
            self._marks[rank] = offer.mark
        if samples := {
            rank: offers[rank].samples for rank in sorted(offers) if offers[rank].samples
        }:
            self._all(self._servers, AveragingServer.average, samples)
            self._active.update(samples)
            self._rounds += 1

    def evaluate(self, data: Batches) -> Iterator[Step | Mark]:
        """On the last average. A client that has dropped out takes its share with it."""
        self._all(self._trainers, Client.begin_evaluation, data, self._own_tensors())
        pending, turn = self.clients(), self._host.turn_seconds
        while pending:
            answers = self._ask(pending, Client.evaluate, turn)
            pending = {rank: pending[rank] for rank, (_, has_more) in answers.items() if has_more}
            yield from (news for done, _ in answers.values() for news in done)

    def marks(self) -> list[Mark]:
        """As of each client's last round that was averaged."""
        return self._marks

    def _parameters(self) -> Iterator[tuple[str, Array]]:
        yield from super()._parameters()
        if self.private:
            yield from self._of_chosen(lambda c: c.call(Client.read, self.private)).items()
            self.client = self._chosen()

    def _own_tensors(self) -> Tensors:
        """The mean over the clients that have trained."""
        own = self._ask(self.clients(), Client.tensors)
        copies = [own[rank] for rank in sorted(own.keys() & self._active or own)]
        return {name: mean_of_copies([each[name] for each in copies]) for name in copies[0]}

    def with_store(self, table: str, server: int, action: Callable[[HashStore], Answer]) -> Answer:
        """Every client does that to its private table, and only the chosen one answers."""
        if table not in self.private:
            return super().with_store(table, server, action)
        others = {rank: c for rank, c in self.clients().items() if rank != self._chosen()}
        self._ask(others, Client.with_store, table, action, False)
        return cast(
            Answer, self._of_chosen(lambda c: c.call(Client.with_store, table, action, True))
        )

    def write_pieces(self, folder: Path) -> None:
        """A client that is not there keeps its part of the last checkpoint."""
        servers = enumerate(self._servers)
        calls = [s.call(Server.save, folder / f"{server_role(n)}.npz") for n, s in servers]
        paths = {rank: folder / f"{name}.npz" for rank, name in enumerate(self.trainers)}
        saves = {c.call(Client.save, paths[rank]): rank for rank, c in self.clients().items()}
        saved = {paths[rank] for rank in self._answers(saves)}
        results(self._host, calls)
        for path in set(paths.values()) - saved:
            path.with_suffix(".json").unlink(missing_ok=True)
        for earlier in (path for path in self._kept if folder / path.name not in saved):
            for file in (earlier, earlier.with_suffix(".json")):
                shutil.copyfile(file, folder / file.name)
        self._kept = sorted(saved | {folder / path.name for path in self._kept})

    def loss_scale(self) -> float | None:
        """Each client has its own: this is the first's."""
        name = self._plan.loss_scale
        return (
            float(self._all(self._trainers, Client.read, [name])[0][name].item()) if name else None
        )

    def details(self) -> Details:
        details = super().details()
        lost = {self.trainers.index(name): why for name, why in self._forgiving.lost.items()}
        self.warnings = [
            f"{why} The rounds went on without it, and its share of the data was left out"
            for why in lost.values()
        ]
        if self.client is not None:
            self.notes = [
                f"--save has the private {listed(self.private)} of client {self.client}; "
                "--client chooses another"
            ]
        details.update({"rounds": self._rounds, "dropped": sorted(lost), "client": self.client})
        return details

    def clients(self) -> dict[int, Handle[Client]]:
        """Those that are still there, by rank."""
        lost = self._forgiving.lost
        return {r: self._trainers[r] for r, name in enumerate(self.trainers) if name not in lost}

    def _chosen(self) -> int:
        return min(self.clients()) if self._options.client is None else self._options.client

    def _of_chosen(self, ask: Callable[[Handle[Client]], Call[Answer]]) -> Answer:
        while (rank := self._chosen()) in self.clients():
            for answer in self._answers({ask(self._trainers[rank]): rank}).values():
                return answer
        raise RunError(
            f"client {rank} has dropped out, so its private parameters cannot be read.",
            "Choose another with --client, or --resume from a checkpoint to bring it back.",
        )

    def _all(
        self,
        roles: Sequence[Handle[Hosted]],
        method: Callable[Concatenate[Hosted, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Answer]:
        """Of clients, the answers of those that are still there."""
        is_clients = roles is cast(object, self._trainers)
        there = {n: role for n, role in enumerate(roles) if not is_clients or n in self.clients()}
        return list(self._ask(there, method, *args, **kwargs).values())

    def _ask(
        self,
        roles: Mapping[int, Handle[Hosted]],
        method: Callable[Concatenate[Hosted, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> dict[int, Answer]:
        return self._answers({role.call(method, *args, **kwargs): n for n, role in roles.items()})

    def _answers(self, calls: dict[Call[Answer], int]) -> dict[int, Answer]:
        answers = {}
        while calls:
            number = calls.pop(call := self._host.first(list(calls)))
            try:
                answers[number] = call.result()
            except LostError as lost:
                self._forgiving.forgive(lost)
        return dict(sorted(answers.items()))


def _client_files(checkpoint: Checkpoint, clients: int) -> list[Path]:
    """Of this job's clients, and of earlier ones that have something private."""

    def is_wanted(entry: PieceEntry | KeyedEntry) -> bool:
        return entry.trainer is not None and (entry.private or entry.trainer < clients)

    return [
        path
        for path, contents in checkpoint.parts.items()
        if any(map(is_wanted, contents.pieces)) or any(map(is_wanted, contents.keyed))
    ]
