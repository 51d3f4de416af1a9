"""A federation's client as its own command: it trains when it is drawn, and masks its update.

It keeps a copy of the servers in its own process, which each average renews. So the rows that it
pulls, its evaluations and its checkpoints never reach the network.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, cast

import numpy as np

from ...checkpoint.records import StepRecord
from ...data.feeds import Feeds
from ...data.position import Cursor, Position, Reading
from ...data.sources import BatchSource
from ...errors import InputError
from ...execution.stopping import stop_request
from ...formats.tensors import Array
from ...progress import Progress
from ...report.units import counted
from ..hosts.certificates import Credentials
from ..hosts.greeting import Message
from ..hosts.tls_connections import Connection, dial, violation
from ..job import Batches, StartingState, Step
from ..result import Details
from ..strategies.federated.averaging import round_end
from ..strategies.federated.federated_client import FederatedClient
from ..strategies.federated.federation import Federation, Unshared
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
    SharedTensors,
    Survivors,
    Update,
    client_name,
    greet,
)
from .secure_sum import MaskingClient

_Message = TypeVar("_Message", bound=Message)
_Answer = TypeVar("_Answer")


class ServerConnection:
    """It dials when it is first needed. It is also the job's `CheckpointPeers`."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        hello: RoundsHello,
        timeout: float,
        progress: Progress,
    ) -> None:
        self._address, self._credentials, self.hello = address, credentials, hello
        self._timeout, self._progress = timeout, progress
        self.connection: Connection | None = None
        self._first_step, self.session = 0, ""
        # The step of the checkpoint that this client goes on from.
        self.resumed_step = 0

    def first_step(self) -> int:
        """Where the job stood when this client joined it."""
        if self.connection is None:
            with self._progress.task("Waiting for the server") as advance:
                self.connection = dial(
                    SERVER,
                    self._address,
                    self._credentials,
                    self._timeout,
                    lambda reason: advance(0, status=reason),
                )
                # The server answers between two rounds, however long one takes.
                theirs = greet(self.connection, client_name(self.hello.client), self.hello, None)
            self._first_step, self.session = theirs.step, f"{theirs.job}-{theirs.client}"
        return self._first_step

    def latest_in_common(self, records: Sequence[StepRecord]) -> StepRecord:
        """Its last checkpoint that is not ahead of the server's or, failing that, its first."""
        if not records:
            remedy = "Check --checkpoint and --resume-from. Without --resume it joins as a new one."
            raise InputError("this client has no such checkpoint to go on from.", remedy)
        step = self.first_step()
        own = [record for record in records if record.session == self.session]
        if not own:
            raise InputError(
                f"--checkpoint is not of {client_name(self.hello.client)} in the server's job.",
                "Give the server --resume too, and each side its own folder. For a new job, give "
                "this one to --init, and name a new --checkpoint.",
            )
        chosen = next((record for record in reversed(own) if record.step <= step), own[0])
        self.resumed_step = chosen.step
        return chosen

    def wait_until_all_have_saved(self, step: int) -> None:
        """The server has saved a round before it tells of its end."""

    def close(self) -> None:
        if self.connection:
            self.connection.close()


class RepeatedBatches:
    """A client's data, over and over. Each step has its batch, so that a resumed job agrees."""

    def __init__(self, data: BatchSource) -> None:
        self._data = data.resumed(Position())
        # The number of the next batch, and how many there are once that is known.
        self._next, self._count = 0, 0
        self._batches: Iterator[Feeds] = self._data.batches()

    def of_steps(self, first: int, end: int) -> Reading:
        return Reading(Cursor(), ((batch, Cursor()) for batch in map(self._of, range(first, end))))

    def _of(self, step: int) -> Feeds | None:
        number = step % self._count if self._count else step
        if number < self._next:
            self._next, self._batches = 0, self._data.batches()
        for batch in self._batches:
            self._next += 1
            if self._next > number:
                return batch
        self._count = self._next
        return self._of(step) if self._count else None


class _RoundOverError(Exception):
    """The server has sent the average: this client has no further part in the round."""

    def __init__(self, average: Average) -> None:
        self.average = average


class MaskedRounds:
    """`roles` are the copy of the servers, and this one client."""

    def __init__(
        self,
        roles: Federation,
        shared: SharedTensors,
        server: ServerConnection,
        last: int | None,
        repeated: RepeatedBatches | None,
    ) -> None:
        assert server.connection
        self.roles, self._shared, self._server, self._last = roles, shared, server, last
        self._connection, self._rank = server.connection, server.hello.client
        self._step, self._cursor = server.first_step(), Cursor()
        # The rounds that have its update, and the samples of those that lack it.
        self._rounds = self._lost_samples = 0
        self._repeated, self._repeated_steps = repeated, 0
        average = self._connection.receive(Average, shared.average_bytes(is_first=True))
        self._take(average, [self._step], is_first=True)

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        """The steps of a round come at its end, when it is known whether the job counts them."""
        while self._step != until and self.status == "running" and not is_stopping():
            first, end = self._step, round_end(self._step, self.roles.plan.k_steps or 1, self._last)
            steps, average = self._round(end)
            self._take(average, [first, end])
            samples = sum(step.samples for step in steps if not step.skipped)
            self._rounds += average.has_yours
            self._lost_samples += 0 if average.has_yours else samples
            if self._step == end:
                self._cursor = self._ask(FederatedClient.cursor)
                yield from ([step._replace(rank=0)] for step in steps)
                yield from ([] for _ in range(end - first - len(steps)))
        if self.status == "stopped":
            stop_request.make()

    def settle(self) -> None:
        """A run ends between two rounds."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        return self.roles.evaluate(Unshared(data))

    def cursors(self) -> list[Cursor]:
        """As of its last round whose steps were counted."""
        return [self._cursor]

    def summary(self) -> Summary:
        name, warnings = client_name(self._rank), []
        joined, resumed = self._server.first_step(), self._server.resumed_step
        if joined != resumed:
            state = f"of its checkpoint of step {resumed:,}" if resumed else "of a new client"
            warnings.append(
                f"{name} joined after step {joined:,}, with the private parameters, the optimizer "
                f"and the place in the data {state}"
            )
        if self._lost_samples:
            warnings.append(
                f"{counted(self._lost_samples, 'sample')} did not reach the shared model: too few "
                "other clients were left to hide their update"
            )
        details = Details(mode="federated", rounds=self._rounds, client=self._rank)
        notes = []
        if self._repeated_steps:
            notes.append(
                f"{name} read its data again for {counted(self._repeated_steps, 'step')}, so that "
                "the rest of another client's could be summed"
            )
        return Summary(details, notes, warnings)

    def _round(self, end: int) -> tuple[list[Step], Average]:
        steps: list[Step] = []
        try:
            begin = self._exchange(Ready(), Begin)
            update = self._train(end, steps, begin.repeats)
            if not (steps or begin.repeats):
                begin = self._exchange(Declined(has_data=False), Begin)
                update = self._train(end, steps, begin.repeats)
            last: Revealed | Declined
            if update:
                last = self._send_masked(self._shared.packed(update))
            else:
                last = Declined(has_data=bool(steps))
            self._connection.send(last)
            return steps, self._connection.receive(Average, self._shared.average_bytes(False))
        except _RoundOverError as over:
            return steps, over.average

    def _train(self, end: int, steps: list[Step], repeats: bool) -> Update | None:
        """Adds the round's steps to `steps`. None if none of them has made an update."""
        before = self._ask(FederatedClient.statistics)
        if repeats and self._repeated:
            batches = self._repeated.of_steps(self._step, end)
            turns = self.roles.ask(FederatedClient.train_on, batches, self._step, end)
            self._repeated_steps += len(turns[self._rank].reports)
        else:
            turns = self.roles.ask(FederatedClient.train, self._step, end, math.inf)
        steps += turns[self._rank].reports
        movement = self._ask(FederatedClient.take_movement)
        updates = [step for step in steps if not step.skipped]
        if not (samples := sum(step.samples for step in updates)):
            return None
        self.roles.active.add(self._rank)
        after = self._ask(FederatedClient.statistics)
        for name in self._shared.statistics:
            movement[name] = _difference(after[name], before[name])
        return Update(movement, samples, sum(s.loss * s.samples for s in updates) / samples)

    def _send_masked(self, values: Array) -> Revealed:
        """Goes through the secure sum, and returns the message that completes it."""
        masking = MaskingClient(self._rank, self._server.hello.settings.min_clients)
        try:
            roster = self._exchange(Keys(masking.keys), Roster)
            sealed = self._exchange(Sealed(masking.sealed_shares(roster.keys)), Sealed)
            survivors = self._exchange(Masked(masking.masked(values, sealed.shares)), Survivors)
            return Revealed(masking.revealed_shares(survivors.clients))
        except ValueError as what:
            raise violation(SERVER, str(what)) from None

    def _exchange(self, message: Message, kind: type[_Message]) -> _Message:
        self._connection.send(message)
        either = cast(type[_Message | Average], kind | Average)
        answer = self._connection.receive(either, self._shared.average_bytes(is_first=False))
        if isinstance(answer, Average):
            raise _RoundOverError(answer)
        return answer

    def _take(self, average: Average, steps: Sequence[int], is_first: bool = False) -> None:
        """Makes it this side's copy. It must be of one of those `steps`."""
        try:
            self._shared.check_average(average.tensors, is_first)
        except ValueError as what:
            raise violation(SERVER, str(what)) from None
        if average.step not in steps:
            raise violation(SERVER, "an average out of turn")
        statistics = self.roles.servers.load(StartingState(average.tensors))
        self.roles.ask(FederatedClient.load, {n: own.copy() for n, own in statistics.items()})
        self._step, self.status = average.step, average.status

    def _ask(self, method: Callable[[FederatedClient], _Answer]) -> _Answer:
        return self.roles.ask(method)[self._rank]


def _difference(after: Array, before: Array) -> Array:
    """A constant has not moved, even where it is infinite."""
    with np.errstate(invalid="ignore"):
        return np.where(after == before, 0, after.astype(np.float64) - before)
