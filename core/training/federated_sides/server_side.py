"""A federation's server as its own command: it draws each round's clients, and learns their sum.

A client that is lost, or that sends what it should not, is dropped. It may join again between
two rounds.
"""

import secrets
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, TypeVar, cast

import numpy as np

from ...checkpoint.records import StepRecord
from ...data.position import Cursor
from ...errors import InputError, RunError
from ...formats.tensors import Array
from ...partition.federated.federated_split import FederatedSplit
from ...partition.plan import TRAINER
from ...progress import Progress
from ...report.units import counted
from ...tables.table import Tensors
from ..hosts.certificates import Credentials
from ..hosts.greeting import Message
from ..hosts.host import Direct, Handle, OneProcess, ask_all
from ..hosts.tls_connections import Connection, Listener, PeerLostError, ProtocolError, violation
from ..job import Batches, StartingState, Step, Workload
from ..result import Details
from ..roles.client import ServerClient, Traffic
from ..roles.pushes import Push
from ..roles.role_state import RolePrograms
from ..roles.split_roles import Servers, SplitRoles, server_makers
from ..roles.trainer import Trainer, WorkerSetup
from ..strategies.federated.averaging import Participation, drawn, round_end
from ..strategies.federated.federated_client import AveragingServer
from ..strategies.federated.federation import Unshared
from ..strategies.strategy import IsStopping, Summary
from .round_messages import (
    SERVER,
    Average,
    Begin,
    Declined,
    Keys,
    Masked,
    Ready,
    Revealed,
    Roster,
    RoundsHello,
    Sealed,
    SharedSettings,
    SharedTensors,
    Survivors,
    client_name,
    greet,
)
from .secure_sum import MaskedSum, PublicKeys

_Message = TypeVar("_Message")

_POLL_SECONDS = 0.2


class ClientConnections:
    """The clients that are there, by rank. It is also the job's `CheckpointPeers`."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        conversion: str,
        settings: SharedSettings,
        timeout: float,
    ) -> None:
        self._address, self._credentials = address, credentials
        self._conversion, self.settings, self.timeout = conversion, settings, timeout
        self.ranks = {client_name(rank): rank for rank in range(len(credentials.peers))}
        self._listener: Listener | None = None
        self.present: dict[int, Connection] = {}
        # Those that have not been sent an average yet, and why each was last dropped or refused.
        self.new: set[int] = set()
        self.dropped: dict[int, InputError | RunError] = {}
        self.session = secrets.token_hex(16)

    def latest_in_common(self, records: Sequence[StepRecord]) -> StepRecord:
        """The server's own last checkpoint: no client may hold the job back."""
        if not records:
            remedy = "Check --checkpoint and --resume-from, or start every side without --resume."
            raise InputError("the server has no such checkpoint to go on from.", remedy)
        self.session = records[-1].session or self.session
        return records[-1]

    def wait_until_all_have_saved(self, step: int) -> None:
        """The clients hear of a round's end only after the server has saved it."""

    def admit(self, step: int, wanted: int, progress: Progress) -> None:
        """Greets those that have dialled, and waits up to the timeout until `wanted` are there."""
        if self._listener is None:
            self._listener = Listener(self._address, self._credentials, self.timeout)
        while connection := self._listener.accept(0):
            self._greet(connection, step)
        if len(self.present) >= wanted:
            return
        deadline = time.monotonic() + self.timeout
        with progress.task("Waiting for clients") as advance:
            while len(self.present) < wanted and time.monotonic() < deadline:
                advance(0, status=f"{len(self.present)} of {len(self.ranks)}")
                if connection := self._listener.accept(_POLL_SECONDS):
                    self._greet(connection, step)

    def require(self, fewest: int) -> None:
        if len(self.present) >= fewest:
            return
        absent = [rank for rank in self.ranks.values() if rank not in self.present]
        cause = (
            f"a sum needs {fewest} clients, and after {self.timeout:g} s the server has "
            f"{len(self.present)}. {' '.join(map(self.why_absent, absent[:5]))}"
        )
        if refusals := [e for r in absent if isinstance(e := self.dropped.get(r), InputError)]:
            raise InputError(cause, refusals[0].remedy)
        remedy = "Start all sides within --timeout. With --resume they go on from the checkpoint."
        raise PeerLostError(cause, remedy)

    def why_absent(self, rank: int) -> str:
        if rank not in self.dropped:
            return f"{client_name(rank)} has not connected with its certificate."
        return self.dropped[rank].cause

    def send(self, messages: Mapping[int, Message]) -> None:
        for rank, message in messages.items():
            self.present[rank].send(message)

    def gather(
        self,
        ranks: Collection[int],
        kind: type[_Message],
        most_bytes: int,
        check: Callable[[int, _Message], None] = lambda rank, message: None,
        may_be_busy: bool = False,
    ) -> Iterator[tuple[int, _Message]]:
        """The next message of each that is not dropped instead. `check` raises ValueError.

        One that `may_be_busy` is waited for as long as its machine answers.
        """
        seconds = None if may_be_busy else self.timeout
        for rank in list(ranks):
            connection = self.present[rank]
            try:
                message = connection.receive(kind, most_bytes, seconds)
                check(rank, message)
            except ValueError as what:
                self._drop(connection, violation(connection.peer, str(what)))
            except (PeerLostError, ProtocolError) as error:
                self._drop(connection, error)
            else:
                yield rank, message

    def close(self) -> None:
        for connection in self.present.values():
            connection.close()
        if self._listener:
            self._listener.close()

    def _greet(self, connection: Connection, step: int) -> None:
        rank = self.ranks[connection.peer]
        own = RoundsHello(self._conversion, self.settings, rank, self.session, step)
        try:
            greet(connection, SERVER, own, self.timeout)
        except (InputError, PeerLostError, ProtocolError) as error:
            self._drop(connection, error)
        else:
            self.present[rank] = connection
            self.new.add(rank)

    def _drop(self, connection: Connection, why: InputError | RunError) -> None:
        rank = self.ranks[connection.peer]
        self.dropped[rank] = why
        self.present.pop(rank, None)
        connection.close()


def secure_sum(
    clients: ClientConnections, roster: Mapping[int, PublicKeys], shared: SharedTensors
) -> tuple[Array, list[int]] | None:
    """The sum of the updates, and whose they are. None if too few clients stay to the end."""
    total = MaskedSum(roster, clients.settings.min_clients, shared.length)

    def check_sealed(rank: int, message: Sealed) -> None:
        if message.shares.keys() != roster.keys() - {rank}:
            raise ValueError("shares for other clients than the round has")

    def check_revealed(rank: int, message: Revealed) -> None:
        if message.shares.keys() != sealed.keys():
            raise ValueError("shares of other clients than the round has")

    if len(roster) < total.needed:
        return None
    clients.send(dict.fromkeys(roster, Roster(dict(roster))))
    sealed = dict(clients.gather(roster, Sealed, shared.small_bytes, check_sealed))
    if len(sealed) < total.needed:
        return None
    for rank in sealed:
        shares = {other: sealed[other].shares[rank] for other in sealed if other != rank}
        clients.send({rank: Sealed(shares)})
    for _ in clients.gather(
        sealed, Masked, shared.masked_bytes, lambda r, m: total.add(r, m.words)
    ):
        pass
    if len(total.survivors) < total.needed:
        return None
    clients.send(dict.fromkeys(total.survivors, Survivors(total.survivors)))
    revealed = dict(clients.gather(total.survivors, Revealed, shared.small_bytes, check_revealed))
    if len(revealed) < total.needed:
        return None
    values = total.unmasked({rank: message.shares for rank, message in revealed.items()})
    return None if values is None else (values, total.survivors)


class _Evaluator(Trainer):
    """The server's one trainer, which never trains: it keeps the statistics, and scores."""

    def __init__(self, setup: WorkerSetup, private: Collection[str]) -> None:
        traffic = Traffic()
        super().__init__(setup, ServerClient(setup.plan, setup.servers, 0, traffic), traffic)
        # What it has under these names are starting values, which must not pass for trained ones.
        self._state.stored = {n: v for n, v in self._state.stored.items() if n not in private}


class _ServerRoles(SplitRoles):
    def worker_tensors(self) -> Tensors:
        return {name: copies[0] for name, copies in self._copies().items()}

    def loss_scale(self) -> None:
        """Each client has its own, and keeps it to itself."""


class SecureAveraging:
    """The server's strategy. However many servers the plan has, all run in this process."""

    def __init__(
        self,
        split: FederatedSplit,
        shared: SharedTensors,
        clients: ClientConnections,
        participation: Participation,
        workload: Workload,
        start: StartingState,
        progress: Progress,
    ) -> None:
        self._plan, self._shared, self._clients = split.plan, shared, clients
        self._participation, self._progress, self._host = participation, progress, OneProcess()
        handles = self._host.start(server_makers(split, workload, AveragingServer))
        programs = RolePrograms.of(split.plan, split.programs_of(TRAINER))
        setup = WorkerSetup(programs, workload, handles, 0)
        self._evaluator = _Evaluator(setup, split.plan.federation.private)
        self._servers = Servers(split, self._host, handles)
        workers = {"statistics": Direct(self._evaluator)}
        self.roles = _ServerRoles(split, self._host, self._servers, workers, start)
        self._step, self._rounds, self._abandoned = workload.first, 0, 0
        self._fewest = clients.settings.min_clients
        self._out_of_data: set[int] = set()
        # Whose updates the last round has summed, and whether too few clients have data left.
        self._summed: Collection[int] = ()
        self._has_ended = False
        clients.admit(self._step, len(clients.ranks), progress)
        clients.require(self._fewest)

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        clients = self._clients
        while self._step != until and not (self._has_ended or is_stopping()):
            clients.admit(self._step, self._fewest, self._progress)
            clients.require(self._fewest)
            self.announce("running")
            dict(clients.gather(clients.present, Ready, self._shared.small_bytes, may_be_busy=True))
            yield from self._round(round_end(self._step, self._plan.k_steps or 1, until))

    def announce(self, status: Literal["running", "finished", "stopped"]) -> None:
        """Sends every client the shared tensors, which ends its round."""
        clients, shared = self._clients, self._shared
        held = dict(self._servers.parameters()) | self._evaluator.tensors()
        for rank in clients.present:
            names = shared.in_average(is_first=rank in clients.new)
            tensors = {name: shared.fitted(name, held[name]) for name in names}
            clients.send({rank: Average(self._step, tensors, rank in self._summed, status)})
        # One that comes back may have gone back in its data.
        self._out_of_data -= clients.new
        clients.new, self._summed = set(), ()

    def settle(self) -> None:
        """A run ends between two rounds."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        self._evaluator.begin_evaluation(Unshared(data), self._evaluator.tensors())
        has_more = True
        while has_more:
            turn = self._evaluator.evaluate(0)
            yield from turn.reports
            has_more = turn.has_more

    def cursors(self) -> list[Cursor]:
        return [Cursor()]

    def summary(self) -> Summary:
        clients = self._clients
        absent = set(clients.ranks.values()) - clients.present.keys()
        dropped = sorted(absent | clients.dropped.keys())
        warnings = [
            f"{clients.why_absent(rank)} The rounds went on without it"
            + ("" if rank in absent else ", until it came back")
            for rank in dropped
        ]
        if self._abandoned:
            warnings.append(
                f"in {counted(self._abandoned, 'round')} too few clients had an update and stayed "
                "to the end, so the shared model did not change"
            )
        if left := self._has_ended and sorted(clients.present.keys() - self._out_of_data):
            warnings.append(
                f"{', '.join(map(client_name, left))} had data left, but a sum needs "
                f"{self._fewest} clients; without --epochs the others read theirs again"
            )
        details = Details(mode="federated", rounds=self._rounds, dropped=dropped)
        return Summary(details, warnings=warnings)

    def _round(self, end: int) -> Iterator[list[Step]]:
        """Each of its steps has the round's mean loss, since only that is known here."""
        roster, trained = self._train_clients()
        if trained < self._fewest:
            # Clients that were only lost may come back.
            self._has_ended = self._fewest <= len(self._clients.present)
            return
        steps, self._step = end - self._step, end
        if (summed := secure_sum(self._clients, roster, self._shared)) is None:
            self._abandoned += 1
            yield from ([] for _ in range(steps))
            return
        total, self._summed = summed
        update = self._shared.mean(total, len(self._summed))
        self._apply(update.movement)
        self._rounds += 1
        for number in range(steps):
            yield [Step(0, update.loss, samples=0 if number else update.samples)]

    def _train_clients(self) -> tuple[dict[int, PublicKeys], int]:
        """The keys of those that have an update, and how many have trained.

        While any has data left, those whose data has ended fill the sum up to its least size.
        """
        clients, (seed, size, _) = self._clients, self._participation
        order = drawn(seed, self._step, len(clients.ranks))
        roster: dict[int, PublicKeys] = {}
        able = clients.present.keys() - self._out_of_data
        trained = 0
        if len(clients.present) >= self._fewest:
            trained = self._ask_to_train([r for r in order if r in able], size, Begin(), roster)
        if 0 < trained < self._fewest:
            ended = [r for r in order if r in self._out_of_data and r in clients.present]
            lacking = self._fewest - trained
            trained += self._ask_to_train(ended, lacking, Begin(repeats=True), roster)
        return roster, trained

    def _ask_to_train(
        self, spare: list[int], size: int, begin: Begin, roster: dict[int, PublicKeys]
    ) -> int:
        """Returns how many have trained, and adds those that have an update to the `roster`.

        One that has no data left, or is lost meanwhile, is replaced by the next that was drawn.
        """
        clients, trained = self._clients, 0
        while trained < size and spare:
            asked, spare = spare[: size - trained], spare[size - trained :]
            clients.send(dict.fromkeys(asked, begin))
            kind, limit = cast(type[Keys | Declined], Keys | Declined), self._shared.small_bytes
            for rank, answer in clients.gather(asked, kind, limit, _check_keys, may_be_busy=True):
                if isinstance(answer, Keys):
                    roster[rank] = answer.keys
                if isinstance(answer, Keys) or answer.has_data:
                    trained += 1
                else:
                    self._out_of_data.add(rank)
        return trained

    def _apply(self, movement: Tensors) -> None:
        moved = {name: movement[name] for name in self._shared.parameters}
        tables = (p for p in self._plan.averaged if p.sparse and p.name in moved)
        push = Push(
            moved, {table.name: np.arange(table.shape[0], dtype=np.int64) for table in tables}
        )
        ServerClient(self._plan, self._servers.handles, 0, Traffic()).push(push)
        servers = cast(Sequence[Handle[AveragingServer]], self._servers.handles)
        ask_all(self._host, servers, AveragingServer.average, {0: 1})
        held = self._evaluator.tensors()
        self._evaluator.load(
            {
                name: np.asarray(held[name] + movement[name].reshape(held[name].shape))
                for name in self._shared.statistics
            }
        )


def _check_keys(rank: int, answer: Keys | Declined) -> None:
    """Else every other client would fail on them."""
    try:
        if isinstance(answer, Keys):
            answer.keys.check()
    except ValueError:
        raise ValueError("a public key that is none") from None
