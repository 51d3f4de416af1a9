"""Sync mode: all trainers push the gradients of one step, and the servers apply their mean."""

from collections.abc import Iterator, Sequence

from ...partition.split import Split
from ..hosts.host import ask_all
from ..job import StartingState, Step, Workload
from ..roles.client import ServerClient, Traffic
from ..roles.trainer import Trainer, WorkerSetup, joined
from .strategy import Deployment, IsStopping, OnServers


class SyncStrategy(OnServers):
    """Each step runs `tasks` in turn: by default, all the split's main programs."""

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
        return [joined(steps) for steps in by_rank.values()]


def _sync_trainer(setup: WorkerSetup) -> Trainer:
    traffic = Traffic()
    return Trainer(setup, ServerClient(setup.plan, setup.servers, setup.rank, traffic), traffic)
