"""Async mode: each trainer steps at its own pace, and the servers apply each push as it comes."""

from collections.abc import Callable, Iterator

from ...partition.split import Split
from ..job import StartingState, Step, Workload
from ..roles.client import AsyncClient, Traffic
from ..roles.trainer import Trainer, WorkerSetup
from .strategy import Deployment, IsStopping, OnServers


def _async_trainer(setup: WorkerSetup) -> Trainer:
    traffic = Traffic()
    return Trainer(setup, AsyncClient(setup.plan, setup.servers, setup.rank, traffic), traffic)


class AsyncStrategy(OnServers):
    """Geo mode and the row cache step in the same way, with trainers of their own."""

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
