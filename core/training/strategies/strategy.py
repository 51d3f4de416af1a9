"""The interface through which the driver steps a job, and what the modes on servers share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, Protocol, TypeVar

from ...data.position import Cursor
from ...partition.plan import TRAINER
from ...partition.split import Split
from ..hosts.host import Answer, Call, Handle, Host, ask_all
from ..job import Batches, Job, StartingState, Step, Workload
from ..result import Details
from ..roles.role_state import RolePrograms
from ..roles.running import Roles, Servers, SplitRoles, server_makers
from ..roles.trainer import Trainer, Turn, WorkerSetup

_Split = TypeVar("_Split", bound=Split, covariant=True)
# Whether the job has been asked to end as soon as a checkpoint can be written.
IsStopping = Callable[[], bool]


@dataclass(frozen=True)
class Summary:
    """What a strategy adds to the result."""

    details: Details = field(default_factory=lambda: Details())
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


class Strategy(Protocol):
    """Making one starts its roles."""

    @property
    def roles(self) -> Roles: ...

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        """The steps of each update, until every trainer has reached `until` or its data's end.

        An update without steps is one that the job has made without this command's trainers.
        """

    def settle(self) -> None:
        """Merges what trainers keep to themselves between runs, before it is written anywhere."""

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        """Between runs, scores each batch of `data` in test mode, and changes nothing.

        Each trainer ends with its cursor.
        """

    def cursors(self) -> Sequence[Cursor]:
        """How far each trainer has read, after `run`."""

    def summary(self) -> Summary: ...


@dataclass(frozen=True)
class Deployment(Generic[_Split]):
    """A split, and the host on which its roles are to run."""

    job: Job
    split: _Split
    host: Host


class OnServers:
    """Trainers that each run the whole model against the servers. A mode adds its `run`."""

    def __init__(
        self,
        deployment: Deployment[Split],
        workload: Workload,
        start: StartingState,
        make_trainer: Callable[[WorkerSetup], Trainer],
    ) -> None:
        split, host, names = deployment.split, deployment.host, deployment.job.trainers
        self._host = host
        self._servers = Servers(split, host, host.start(server_makers(split, workload)))
        setup = partial(
            WorkerSetup,
            RolePrograms.of(split.plan, split.programs_of(TRAINER)),
            workload,
            self._servers.handles,
        )
        makers = {name: partial(make_trainer, setup(rank)) for rank, name in enumerate(names)}
        self._trainers = host.start(makers)
        workers = dict(zip(names, self._trainers, strict=True))
        self.roles = SplitRoles(split, host, self._servers, workers, start)

    def settle(self) -> None:
        ask_all(self._host, self._trainers, Trainer.flush)

    def evaluate(self, data: Batches) -> Iterator[Step | Cursor]:
        own, seconds = self.roles.worker_tensors(), self._host.turn_seconds
        ask_all(self._host, self._trainers, Trainer.begin_evaluation, data, own)
        return self._in_turns(
            lambda trainer: trainer.call(Trainer.evaluate, seconds), lambda: False
        )

    def cursors(self) -> list[Cursor]:
        return ask_all(self._host, self._trainers, Trainer.cursor)

    def summary(self) -> Summary:
        return Summary(self.roles.details())

    def _in_turns(
        self, turn: Callable[[Handle[Trainer]], Call[Turn[Answer]]], is_stopping: IsStopping
    ) -> Iterator[Answer]:
        """What the trainers do at their own pace, each in as many turns as it asks for."""
        running = {turn(trainer): trainer for trainer in self._trainers}
        while running:
            call = self._host.first(list(running))
            trainer, done = running.pop(call), call.result()
            if done.has_more and not is_stopping():
                running[turn(trainer)] = trainer
            yield from done.reports
