"""A federation's running roles, of which any client but the last may drop out."""

import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Concatenate, NamedTuple, cast

from ....checkpoint.loading import Checkpoint
from ....checkpoint.parameter_files import mean_of_copies, with_fused
from ....checkpoint.pieces import KeyedEntry, PieceEntry
from ....data.position import Cursor, Reading
from ....errors import RunError
from ....files.output import sync
from ....formats.tensors import Array
from ....partition.federated.federated_split import FederatedSplit
from ....partition.plan import TRAINER
from ....tables.hash_shard import HashShard
from ....tables.sharded import ShardedTable
from ....tables.table import Tensors
from ...hosts.host import Answer, Arguments, Call, Handle, Host, Hosted, LostError, results
from ...job import Batches, StartingState, Step, Workload
from ...roles.role_state import RolePrograms
from ...roles.split_roles import Servers, server_makers
from ...roles.trainer import WorkerSetup
from ..strategy import Deployment
from .federated_client import AveragingServer, FederatedClient


class Unshared(NamedTuple):
    """Data that one side's command has to itself, and reads whole whatever its rank."""

    data: Batches

    def batches(self, rank: int = 0, trainers: int = 1, *, steps: int | None = None) -> Reading:
        return self.data.batches(steps=steps)


class ForgivingHost:
    """A host on which the loss of a client is noted, and stops nothing while others are left."""

    def __init__(self, host: Host, clients: Collection[str]) -> None:
        self._host, self._clients, self.turn_seconds = host, clients, host.turn_seconds
        # Why, by the client's name.
        self.lost: dict[str, str] = {}

    def forgive(self, error: LostError) -> None:
        """Raises it again for a server, and for the last client."""
        if error.role not in self._clients or {*self.lost, error.role} >= {*self._clients}:
            raise error
        if error.role and error.role not in self.lost:
            self.lost[error.role] = error.cause
            self.release(error.role)

    def start(self, makers: Mapping[str, Callable[[], Hosted]]) -> list[Handle[Hosted]]:
        return self._host.start(makers)

    def wait_until_ready(self) -> None:
        self._despite_losses(self._host.wait_until_ready)

    def first(self, calls: Sequence[Call[Answer]]) -> Call[Answer]:
        """A call to a client that was lost ends too, and its result raises."""
        return self._despite_losses(lambda: self._host.first(calls))

    def release(self, name: str) -> None:
        self._host.release(name)

    def stop(self) -> None:
        self._host.stop()

    def _despite_losses(self, wait: Callable[[], Answer]) -> Answer:
        while True:
            try:
                return wait()
            except LostError as error:
                self.forgive(error)


class Federation:
    """The model that it gives has the private parameters of `chosen`, or of the first client.

    `ranks` are those of the job's trainers, where it does not run all of the plan's.
    """

    def __init__(
        self,
        deployment: Deployment[FederatedSplit],
        workload: Workload,
        start: StartingState,
        chosen: int | None,
        ranks: Sequence[int] = (),
    ) -> None:
        split, names = deployment.split, deployment.job.trainers
        self._split, self._chosen = split, chosen
        self._names = dict(zip(ranks or range(len(names)), names, strict=True))
        self.plan = plan = split.plan
        self.host = host = ForgivingHost(deployment.host, names)
        servers = host.start(server_makers(split, workload, AveragingServer))
        self.servers = Servers(split, host, servers)
        setup = partial(
            WorkerSetup, RolePrograms.of(split.plan, split.programs_of(TRAINER)), workload, servers
        )
        makers = {n: partial(FederatedClient, plan, setup(r)) for r, n in self._names.items()}
        self.handles = dict(zip(self._names, host.start(makers), strict=True))
        on_servers = {table.name: table for table in self.servers.hash_tables}
        self.hash_tables = [
            on_servers.get(table.name)
            or ShardedTable(table, partial(self._with_private, table.name))
            for table in deployment.job.tensors.hash_tables
        ]
        # The clients that have trained in this run, and the client whose model was last read.
        self.active: set[int] = set()
        self._read_from: int | None = None
        host.wait_until_ready()
        self.ask(FederatedClient.load, self.servers.load(start))
        self._client_files: list[Path] = []
        if start.checkpoint:
            self.ask(FederatedClient.restore, start.checkpoint)
            self._client_files = _client_files(start.checkpoint, len(self._names))

    def clients(self) -> dict[int, Handle[FederatedClient]]:
        """Those that are still there, by rank."""
        return {r: self.handles[r] for r, name in self._names.items() if name not in self.host.lost}

    def ask(
        self,
        method: Callable[Concatenate[FederatedClient, Arguments], Answer],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> dict[int, Answer]:
        """The answers of all the clients that are still there, by rank."""
        return self.answers({r: c.call(method, *args, **kwargs) for r, c in self.clients().items()})

    def answers(self, calls: Mapping[int, Call[Answer]]) -> dict[int, Answer]:
        """Of those calls, by rank. A client that is lost meanwhile has none."""
        waiting, answers = {call: rank for rank, call in calls.items()}, {}
        while waiting:
            call = self.host.first(list(waiting))
            rank = waiting.pop(call)
            try:
                answers[rank] = call.result()
            except LostError as lost:
                self.host.forgive(lost)
        return dict(sorted(answers.items()))

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        """On the last average. A client that has dropped out takes its share with it."""
        self.ask(FederatedClient.begin_evaluation, data, self.statistics())
        pending, seconds = self.clients(), self.host.turn_seconds
        while pending:
            turns = self.answers(
                {r: c.call(FederatedClient.evaluate, seconds) for r, c in pending.items()}
            )
            pending = {rank: pending[rank] for rank, turn in turns.items() if turn.has_more}
            yield from (report for turn in turns.values() for report in turn.reports)

    def parameters(self) -> Iterator[tuple[str, Array]]:
        def found() -> Iterator[tuple[str, Array]]:
            yield from self.servers.parameters()
            yield from self.statistics().items()
            if private := self.plan.federation.private:
                yield from self._of_chosen(lambda c: c.call(FederatedClient.read, private)).items()
                self._read_from = self._chosen_rank()

        return with_fused(found(), self._split.startups())

    def statistics(self) -> Tensors:
        """The mean over the clients that have trained."""
        own = self.ask(FederatedClient.statistics)
        copies = [own[rank] for rank in sorted(own.keys() & self.active or own)]
        return {name: mean_of_copies([each[name] for each in copies]) for name in copies[0]}

    def state(self) -> Iterator[tuple[str, Array]]:
        """The servers' stored tensors, and the first client's statistics."""
        first, *_ = self.ask(FederatedClient.statistics).values()
        return chain(self.servers.state(), first.items())

    def save(self, folder: Path) -> None:
        """A client that is not there keeps its part of the last checkpoint."""
        calls = self.servers.begin_saving(folder)
        paths = {rank: folder / f"{name}.npz" for rank, name in self._names.items()}
        saves = {r: c.call(FederatedClient.save, paths[r]) for r, c in self.clients().items()}
        saved = {paths[rank] for rank in self.answers(saves)}
        results(self.host, calls)
        for path in set(paths.values()) - saved:
            path.with_suffix(".json").unlink(missing_ok=True)
        for earlier in (path for path in self._client_files if folder / path.name not in saved):
            for file in (earlier, earlier.with_suffix(".json")):
                sync(shutil.copyfile(file, folder / file.name))
        self._client_files = sorted(saved | {folder / path.name for path in self._client_files})

    def loss_scale(self) -> float | None:
        """Each client has its own: this is the first's."""
        if not (name := self.plan.loss_scale):
            return None
        first, *_ = self.ask(FederatedClient.read, [name]).values()
        return float(first[name].item())

    def client(self) -> int | None:
        return self._read_from

    def trained_clients(self) -> set[int]:
        return self.active

    def _with_private(
        self, table: str, server: int, action: Callable[[HashShard], Answer]
    ) -> Answer:
        """Every client does that to its own table, and only the chosen one answers."""
        others = {r: c for r, c in self.clients().items() if r != self._chosen_rank()}
        self.answers(
            {r: c.call(FederatedClient.with_shard, table, action, False) for r, c in others.items()}
        )
        answer = self._of_chosen(lambda c: c.call(FederatedClient.with_shard, table, action, True))
        return cast(Answer, answer)

    def _chosen_rank(self) -> int:
        return min(self.clients()) if self._chosen is None else self._chosen

    def _of_chosen(self, ask: Callable[[Handle[FederatedClient]], Call[Answer]]) -> Answer:
        while (rank := self._chosen_rank()) in self.clients():
            answers = self.answers({rank: ask(self.handles[rank])})
            if rank in answers:
                return answers[rank]
        raise RunError(
            f"client {rank} has dropped out, so its private parameters cannot be read.",
            "Choose another with --client, or --resume from a checkpoint to bring it back.",
        )


def _client_files(checkpoint: Checkpoint, clients: int) -> list[Path]:
    """Of this job's clients, and of earlier ones that have something private."""

    def is_wanted(entry: PieceEntry | KeyedEntry) -> bool:
        return entry.trainer is not None and (entry.private or entry.trainer < clients)

    return [
        path
        for path, contents in checkpoint.parts.items()
        if any(map(is_wanted, contents.pieces)) or any(map(is_wanted, contents.keyed))
    ]
