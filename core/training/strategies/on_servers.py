"""Trainers that each run the whole model against servers, in sync mode and in async mode."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ...data.position import Cursor
from ...partition.plan import TRAINER
from ...partition.split import Split
from ..hosts.host import Answer, Call, Handle, ask_all
from ..job import Batches, StartingState, Step, Workload
from ..roles.client import AsyncClient, ServerClient, Traffic
from ..roles.role_state import RolePrograms
from ..roles.split_roles import Servers, SplitRoles, server_makers
from ..roles.trainer import Trainer, TurnResult, WorkerSetup, step_of_tasks
from .strategy import Deployment, IsStopping, Summary


class OnServers:
    """Starts the servers and the trainers. A mode adds its `run`."""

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
        self, turn: Callable[[Handle[Trainer]], Call[TurnResult[Answer]]], is_stopping: IsStopping
    ) -> Iterator[Answer]:
        """What the trainers do at their own pace, each in as many turns as it asks for."""
        running = {turn(trainer): trainer for trainer in self._trainers}
        while running:
            call = self._host.first(list(running))
            trainer, done = running.pop(call), call.result()
            if done.has_more and not is_stopping():
                running[turn(trainer)] = trainer
            yield from done.reports


class SyncStrategy(OnServers):
    """All trainers push the gradients of one step, and the servers apply their mean.

    Each step runs `tasks` in turn: by default, all the split's main programs.
    """

    def __init__(
        self,
        deployment: Deployment[Split],
        workload: Workload,
        start: StartingState,
        tasks: Sequence[int] = (),
    ) -> None:
        super().__init__(deployment, workload, start, _sync_trainer)
        self._tasks = tasks or range(len(deployment.split.plan.tasks))
        self._reached = workload.first

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        while self._reached != until and (steps := self._step()):
            self._reached += 1
            yield steps
            if is_stopping():
                break

    def _step(self) -> list[Step]:
        """One step of all the trainers that still have a batch."""
        by_rank: dict[int, list[Step]] = {}
        for task in self._tasks:
            takes_batch = task == self._tasks[0]
            answers = ask_all(self._host, self._trainers, Trainer.compute, task, takes_batch)
            steps = [step for step in answers if step]
            if steps and not any(step.bad_feed for step in steps):
                self._servers.update(task, [step.rank for step in steps])
            for step in steps:
                by_rank.setdefault(step.rank, []).append(step)
        return [step_of_tasks(steps) for steps in by_rank.values()]


def _sync_trainer(setup: WorkerSetup) -> Trainer:
    traffic = Traffic()
    return Trainer(setup, ServerClient(setup.plan, setup.servers, setup.rank, traffic), traffic)


def _async_trainer(setup: WorkerSetup) -> Trainer:
    traffic = Traffic()
    return Trainer(setup, AsyncClient(setup.plan, setup.servers, setup.rank, traffic), traffic)


class AsyncStrategy(OnServers):
    """Each trainer steps at its own pace, and the servers apply each push as it comes.

    Geo mode and the row cache step in the same way, with trainers of their own.
    """

    def __init__(
        self,
        deployment: Deployment[Split],
        workload: Workload,
        start: StartingState,
        make_trainer: Callable[[WorkerSetup], Trainer] = _async_trainer,
    ) -> None:
        super().__init__(deployment, workload, start, make_trainer)

    def run(self, until: int | None, is_stopping: IsStopping) -> Iterator[list[Step]]:
        seconds = self._host.turn_seconds
        steps = self._in_turns(
            lambda trainer: trainer.call(Trainer.run, until, seconds), is_stopping
        )
        return ([step] for step in steps)
